"""Finds the first and the last call on each of a JIT's temporaries.

tinygrad's planner knows those calls, but passes on only views into one arena. To a pager all of that would look live. So this
compares the calls before and after it, and a graph later finds its calls by their arguments.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tinygrad.device import Device, MultiBuffer
from tinygrad.engine.realize import get_call_arg_uops
from tinygrad.uop.ops import Ops, UOp

from .memory import ArenaSpec


class Lifetimes(NamedTuple):
    """The positions of the arguments that hold nothing before a call, and nothing after it."""

    born: frozenset[int] = frozenset()
    dead: frozenset[int] = frozenset()


# For each arena, by the keys of a call's arguments. The arguments themselves would keep the arena alive.
_calls: WeakKeyDictionary[UOp, dict[tuple[bytes, ...], Lifetimes]] = WeakKeyDictionary()


def _buffers_in(call: UOp) -> Iterator[UOp]:
    return (uop for arg in get_call_arg_uops(call) for uop in arg.toposort() if uop.op is Ops.BUFFER)


def _key(call: UOp) -> tuple[bytes, ...]:
    return tuple(arg.key for arg in get_call_arg_uops(call))


def lifetimes_at(call: UOp) -> Lifetimes:
    tables = (_calls[buffer] for buffer in _buffers_in(call) if buffer in _calls)
    return next(tables, {}).get(_key(call), Lifetimes())


def _spills(arena: UOp) -> bool:
    names = arena.device if isinstance(arena.device, tuple) else (str(arena.device),)
    return all(name.split(":")[0] == "VADDR" and Device[name].vaddr.spills for name in names)  # type: ignore[attr-defined]


def record_lifetimes(before: UOp, after: UOp) -> None:
    """Takes the calls before and after the planner."""
    uses: dict[UOp, list[int]] = {}
    for number, call in enumerate(before.src):
        for buffer in _buffers_in(call):
            uses.setdefault(buffer, []).append(number)
    arenas = {buffer for call in after.src for buffer in _buffers_in(call) if buffer not in uses and _spills(buffer)}
    if not arenas:
        return
    table: dict[tuple[bytes, ...], Lifetimes] = {}
    for number, (old, new) in enumerate(zip(before.src, after.src, strict=True)):
        pairs = enumerate(zip(get_call_arg_uops(old), get_call_arg_uops(new), strict=True))
        planned = {position: uses[buffer] for position, (buffer, view) in pairs if buffer in uses and view is not buffer}
        born = frozenset(position for position, calls in planned.items() if calls[0] == number and number not in calls[1:2])
        dead = frozenset(position for position, calls in planned.items() if calls[-1] == number)
        # Calls with the same arguments cannot be told apart, so they get only what holds for all.
        other = table.get(_key(new), Lifetimes(born, dead))
        table[_key(new)] = Lifetimes(born & other.born, dead & other.dead)
    for arena in arenas:
        _calls[arena] = table
        for lane in arena.buffer.bufs if isinstance(arena.buffer, MultiBuffer) else [arena.buffer]:
            lane.options = ArenaSpec()
