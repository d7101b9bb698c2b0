"""Trains one net on the device that DEV names, and prints its figures as JSON. `compare.py` runs it.

usage: training.py (transformer | resnet | small) STEPS
"""

from __future__ import annotations

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tinygrad import Context, Device, Tensor, TinyJit, nn

sys.path.insert(0, str(Path(__file__).parents[2] / "examples" / "tinygrad"))
from models import ResNet, Transformer  # noqa: E402

Step = Callable[[], float]


def training(model: Any, batch: Callable[[np.random.Generator], tuple[Any, Any]]) -> Step:
    optimizer, random = nn.optim.AdamW(nn.state.get_parameters(model), 1e-3), np.random.default_rng(1)

    @TinyJit
    def learn(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss: Tensor = model(x).sparse_categorical_crossentropy(y).backward()
        return loss.realize(*optimizer.schedule_step())

    return lambda: float(learn(*map(Tensor, batch(random))).item())


def transformer() -> Step:
    def batch(random: np.random.Generator) -> tuple[Any, Any]:
        text = random.integers(256, size=(8, 65), dtype=np.int32)
        return text[:, :-1].copy(), text[:, 1:].copy()

    return training(Transformer(256, 64, 128, 4), batch)


def resnet() -> Step:
    return training(
        ResNet(16, 6), lambda random: (random.random((16, 3, 32, 32), np.float32), random.integers(10, size=16, dtype=np.int32))
    )


def small() -> Step:
    @TinyJit
    def chain(x: Tensor) -> Tensor:
        for _ in range(500):
            x = (x * 0.999 + 1).realize()
        return x.sum().realize()

    start = Tensor.ones(64).contiguous().realize()
    return lambda: float(chain(start).item())


def watch_opencl() -> Callable[[], int]:
    """Follows the bytes that tinygrad's own device holds from the driver, with those in its cache of freed buffers."""
    allocator: Any = Device["CL"].allocator
    sizes, peak, allocate, free = {}, [0], allocator._alloc, allocator._free

    def watched_allocate(size: int, options: Any) -> Any:
        buffer = allocate(size, options)
        sizes[id(buffer)] = size
        peak[0] = max(peak[0], sum(sizes.values()))
        return buffer

    def watched_free(buffer: Any, options: Any) -> None:
        del sizes[id(buffer)]
        free(buffer, options)

    allocator._alloc, allocator._free = watched_allocate, watched_free
    return lambda: peak[0]


def watch_vaddr() -> Callable[[], int]:
    import vaddr.tinygrad  # noqa: F401

    device: Any = Device["VADDR"]
    return lambda: int(device.vaddr.stats().peak_reserved_bytes)


def main(net: str, steps: int) -> None:
    peak_bytes = watch_vaddr() if os.environ["DEV"] == "VADDR" else watch_opencl()
    Tensor.manual_seed(1)
    losses, seconds = [], []
    with Context(TRAINING=1):
        step = {"transformer": transformer, "resnet": resnet, "small": small}[net]()
        for _ in range(steps):
            start = time.perf_counter()
            losses.append(step())
            seconds.append(time.perf_counter() - start)
    print(json.dumps({"losses": losses, "seconds": statistics.median(seconds[steps // 2 :]), "peak_bytes": peak_bytes()}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
