"""A JIT's list of calls, which is bound once and replayed by a `vaddr.Graph`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tinygrad.device import Buffer, MultiBuffer
from tinygrad.engine.jit import MultiGraphRunner
from tinygrad.engine.realize import get_call_arg_uops, resolve_params, unwrap_multi
from tinygrad.uop.ops import Ops, UOp

import vaddr

from .lifetimes import Lifetimes, lifetimes_at
from .memory import View
from .program import work_items
from .views import resolve, storage_of

# Makes a call's argument of a view's pointer and size.
Use = Callable[[vaddr.Pointer, int], object]


class Input(NamedTuple):
    """An argument that is one of the JIT's inputs or a view of one, and so is replaced for each run."""

    call: int
    position: int
    arg: UOp
    lane: int
    use: Use


def _stream(buffer: Buffer) -> vaddr.Stream:
    device: Any = buffer.allocator.dev
    stream: vaddr.Stream = device.stream
    return stream


def _use(ast: UOp, slot: int, lifetimes: Lifetimes) -> Use:
    if slot not in ast.arg.outs:
        # tinygrad does not list what a kernel's own text stores, so there vaddr's reading of the source decides.
        return vaddr.reads if slot in ast.arg.ins and ast.arg.outs else vaddr.within
    return vaddr.overwrites if slot in lifetimes.born and slot not in ast.arg.ins else vaddr.writes


class VaddrGraph(MultiGraphRunner):
    def __init__(self, linear: UOp, input_uops: tuple[UOp, ...] = ()) -> None:
        super().__init__(linear, input_uops)
        self.graph = vaddr.Graph()
        self.inputs: list[Input] = []
        # For each of `calls`: its number in the graph, and the index of its first variable.
        self.numbers: list[tuple[int, int]] = []
        self.streams = list({_stream(buffer): None for _, _, buffers, _ in self.calls for buffer in buffers})
        originals = [call for call in self.linear.src for _ in unwrap_multi(call, resolve_params(call, input_uops))]
        for position, call in enumerate(originals):
            self._bind(position, call)

    def _bind(self, position: int, call: UOp) -> None:
        lifetimes = lifetimes_at(call)
        lane, ast, buffers, device_vars = self.calls[position]
        views: list[View] = [buffer._buf for buffer in buffers]
        stream = _stream(buffers[0])
        if ast.op is Ops.COPY:
            uses: dict[int, Use] = dict.fromkeys([0, 1], lambda pointer, _: pointer)
            number = self.graph.copy(stream, views[0].pointer, views[1].pointer, views[0].size, source=_stream(buffers[1]))
        else:
            program: Any = self.runtimes[position]
            uses = {slot: _use(ast, slot, lifetimes) for slot in ast.arg.globals}
            args = [use(views[slot].pointer, views[slot].size) for slot, use in uses.items()]
            # A run sets the variables, and the sizes that depend on them.
            groups, local = ast.arg.launch_dims(dict.fromkeys(self.vars, 0) | device_vars)
            values = [device_vars.get(variable.expr, 0) for variable in ast.arg.vars]
            number = self.graph.launch(stream, program.kernel, work_items(groups, local), *args, *values, local=local)
        self.numbers.append((number, len(uses)))
        for slot, arg in enumerate(get_call_arg_uops(call)):
            if slot in uses and list(storage_of(arg, Ops.PARAM)):
                self.inputs.append(Input(number, list(uses).index(slot), arg, lane, uses[slot]))
        for slot in sorted(lifetimes.dead):
            if views[slot].is_in_arena:
                self.graph.discard(_stream(buffers[slot]), views[slot].pointer, views[slot].size)

    def __call__(self, input_uops: tuple[UOp, ...], var_vals: dict[str, int], wait: bool = False) -> float | None:
        for call, index, arg, lane, use in self.inputs:
            buffer = resolve(arg, input_uops).buffer
            view = (buffer.bufs[lane] if isinstance(buffer, MultiBuffer) else buffer).ensure_allocated()._buf
            self.graph.set_argument(call, index, use(view.pointer, view.size))
        for position, index, value in self.updated_vars(var_vals):
            number, first_variable = self.numbers[position]
            self.graph.set_argument(number, first_variable + index, value)
        for position, groups, local in self.updated_launch_dims(var_vals):
            self.graph.set_grid(self.numbers[position][0], work_items(groups, local), local=local)
        starts = [stream.record(timed=True) for stream in self.streams] if wait else []
        self.graph.run()
        ends = [stream.record(timed=True) for stream in self.streams] if wait else []
        return max((end.elapsed_since(start) for start, end in zip(starts, ends, strict=True)), default=None)
