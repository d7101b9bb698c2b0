"""The device class that tinygrad looks for."""

from __future__ import annotations

import os

from tinygrad.device import Compiled
from tinygrad.renderer.cstyle import OpenCLRenderer

import vaddr

from .graph import VaddrGraph
from .memory import VaddrAllocator
from .program import VaddrProgram


def specs() -> list[str]:
    """The specs of `VADDR`, `VADDR:1` and so on."""
    named = [spec.strip() for spec in os.environ.get("VADDR_DEVICES", "").split(";") if spec.strip()]
    # Where there is no such device, opening `opencl` says why.
    return named or [spec for spec in vaddr.devices() if spec.startswith("opencl:")] or ["opencl"]


class VaddrDevice(Compiled):
    def __init__(self, device: str = "VADDR") -> None:
        index, available = device.partition(":")[2] or "0", specs()
        if not index.isdecimal() or int(index) >= len(available):
            raise vaddr.NoDeviceError(
                f"there is no {device}, since the devices are {';'.join(available)}. "
                'VADDR_DEVICES names others, as in "opencl:0.0;opencl:0.1"'
            )
        self.vaddr = vaddr.Device(available[int(index)])
        self.stream = self.vaddr.stream()
        # tinygrad uses half and double only if it finds their extensions here.
        arch = ",".join(self.vaddr.properties.extensions)
        super().__init__(device, VaddrAllocator(self), [OpenCLRenderer], VaddrProgram, VaddrGraph, arch=arch)

    def count(self) -> int:
        return len(specs())

    def synchronize(self) -> None:
        self.stream.sync()
