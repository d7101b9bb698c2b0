"""Keeps a JIT right where its calls use views.

tinygrad 0.14's JIT does not see the buffer behind a view. It would keep the captured call's input for all later ones, and
reuse or prune a temporary that a view still needs. `CL` has no views, and so a program that is right there must stay right here.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tinygrad.engine import jit, realize
from tinygrad.engine.jit import _prepare_jit_inputs
from tinygrad.engine.realize import get_call_arg_uops
from tinygrad.nn.state import get_parameters
from tinygrad.schedule.memory import _collect_bufs, memory_plan_rewrite
from tinygrad.tensor import Tensor
from tinygrad.uop.ops import Ops, UOp

from .lifetimes import record_lifetimes

_VIEWS = (Ops.SHRINK, Ops.BITCAST, Ops.RESHAPE, Ops.MSELECT)


def storage_of(arg: UOp, kind: Ops) -> Iterator[UOp]:
    """The buffers, or the JIT's inputs, that an argument is or is a view of."""
    if arg.op is kind:
        yield arg
    for source in arg.src if arg.op is Ops.MSTACK else arg.src[:1] if arg.op in _VIEWS else ():
        yield from storage_of(source, kind)


def resolve(b: UOp, inputs: tuple[UOp, ...]) -> UOp:
    """An argument with this run's inputs in the place of the JIT's parameters."""
    if b.op is Ops.PARAM:
        given: UOp = inputs[b.arg.slot]
        return given
    if b.op is Ops.MSTACK:
        return b.replace(src=tuple(resolve(source, inputs) for source in b.src))
    return b.replace(src=(resolve(b.src[0], inputs), *b.src[1:])) if b.op in _VIEWS else b


def _copy_views(tensors: list[Tensor]) -> bool:
    """Gives each realized tensor that is still a view a buffer of its own, as it has on `CL`. Returns whether there was one."""
    views = [it for it in tensors if it.uop.base.op is Ops.CONTIGUOUS and "VADDR" in str(it.device)]
    for view in views:
        view.replace(view.clone()).realize()
    return bool(views)


def _prepare_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    prepared = _prepare_jit_inputs(args, kwargs)
    groups = (x.values() if isinstance(x, dict) else x if isinstance(x, (tuple, list)) else (x,) for x in (*args, *kwargs.values()))
    has_copied = _copy_views([item for group in groups for item in group if isinstance(item, Tensor)])
    return _prepare_jit_inputs(args, kwargs) if has_copied else prepared


def _prepare_outputs(obj: Any) -> list[Tensor]:
    if outputs := get_parameters(obj):
        Tensor.realize(*outputs)
        _copy_views(outputs)
    return []


def _plan(linear: UOp, held_bufs: set[UOp] | None = None) -> UOp:
    args = [arg for call in linear.src for arg in get_call_arg_uops(call)]
    viewed = {buffer for arg in args for buffer in storage_of(arg, Ops.BUFFER) if buffer not in _collect_bufs(arg)}
    planned = memory_plan_rewrite(linear, viewed.union(held_bufs or ()))
    record_lifetimes(linear, planned)
    return planned


def mend_jit() -> None:
    realize._resolve = resolve
    jit._collect_bufs = lambda u: list(storage_of(u, Ops.BUFFER))
    jit._prepare_jit_inputs = _prepare_inputs
    # The JIT calls this only to find the outputs that it has to realize.
    jit.get_parameters = _prepare_outputs
    jit.memory_plan_rewrite = _plan
