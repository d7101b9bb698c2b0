"""tinygrad's buffers and views, as pointers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from tinygrad.device import Allocator, BufferSpec

import vaddr

if TYPE_CHECKING:
    from .device import VaddrDevice


@dataclass(frozen=True)
class ArenaSpec(BufferSpec):
    """Marks the arena of a JIT's temporaries, which is a reserved range so that its dead parts can be discarded."""


class View:
    """The bytes of a buffer, or of a view into one, with the argument that states them to a kernel."""

    __slots__ = ("pointer", "size", "is_in_arena", "extent")

    def __init__(self, pointer: vaddr.Pointer, size: int, is_in_arena: bool) -> None:
        self.pointer, self.size, self.is_in_arena = pointer, size, is_in_arena
        self.extent = vaddr.within(pointer, size)


class VaddrAllocator(Allocator["VaddrDevice"]):
    """It keeps no freed buffers, since vaddr's pool reuses their memory for any size."""

    def _alloc(self, size: int, options: BufferSpec) -> View:
        if options.external_ptr is not None:
            raise vaddr.UnsupportedError(f"{self.dev.device} cannot use memory from an external pointer")
        is_arena = isinstance(options, ArenaSpec)
        device = self.dev.vaddr
        pointer = device.reserve(size, np.uint8, label="JIT arena") if is_arena else device.allocate(size, np.uint8)
        if options.zero:
            self.dev.stream.fill(pointer, 0)
        return View(pointer, size, is_arena)

    def _offset(self, buf: View, size: int, offset: int) -> View:
        return View(buf.pointer + offset, size, buf.is_in_arena)

    def _copyin(self, dest: View, src: memoryview) -> None:
        self.dev.stream.write(dest.pointer, np.frombuffer(src, np.uint8))

    def _copyout(self, dest: memoryview, src: View) -> None:
        self.dev.stream.read(src.pointer, out=np.frombuffer(dest, np.uint8))

    def _transfer(self, dest: View, src: View, sz: int, src_dev: VaddrDevice, dest_dev: VaddrDevice) -> None:
        dest_dev.stream.copy(dest.pointer, src.pointer, sz, source=src_dev.stream)
