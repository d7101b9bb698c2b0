"""tinygrad's kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tinygrad.device import CompileError, Program, TinyELF

import vaddr

from .memory import View

if TYPE_CHECKING:
    from .device import VaddrDevice


def work_items(groups: Sequence[float], local: Sequence[int] | None) -> tuple[int, ...]:
    """tinygrad's grid counts work-groups, and vaddr's their items."""
    return tuple(round(count * size) for count, size in zip(groups, local or (1,) * len(groups), strict=True))


class VaddrProgram(Program["VaddrDevice"]):
    def __init__(self, dev: VaddrDevice, obj: TinyELF) -> None:
        self.stream = dev.stream
        try:
            self.kernel = dev.vaddr.compile(obj.lib.decode(), obj.name)
        except vaddr.BuildError as error:
            raise CompileError(str(error)) from error

    def __call__(
        self,
        *bufs: View,
        global_size: tuple[int, int, int] = (1, 1, 1),
        local_size: tuple[int, int, int] | None = None,
        vals: tuple[int, ...] = (),
        wait: bool = False,
        **_: Any,
    ) -> float | None:
        start = self.stream.record(timed=True) if wait else None
        grid = work_items(global_size, local_size)
        self.stream.launch(self.kernel, grid, *[view.extent for view in bufs], *vals, local=local_size)
        return None if start is None else self.stream.record(timed=True).elapsed_since(start)
