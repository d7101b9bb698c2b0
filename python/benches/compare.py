"""Compares vaddr with PyOpenCL and with tinygrad's own OpenCL device. Each ratio is vaddr's figure over the peer's.

usage: compare.py [calls | training]
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

import vaddr

AXPY = "kernel void axpy(float a, global const float *x, global float *y) { y[get_global_id(0)] += a * x[get_global_id(0)]; }"
LAUNCHES = 2000
# Each is the net, its steps, and the targets for its memory and its time.
NETS = [("transformer", 13, 0.55, 1.0), ("resnet", 21, 0.8, 1.0), ("small", 101, None, 0.4)]


def show(name: str, ours: float, theirs: float, unit: str, target: float | None) -> None:
    verdict = "" if target is None else f"target {target}, {'met' if round(ours / theirs, 2) <= target else 'missed'}"
    print(f"{name:<52}{ours:9.2f}{theirs:9.2f} {unit:<4}{ours / theirs:6.2f}x  {verdict}", flush=True)


def race(rounds: int, *sides: Callable[[], object]) -> list[float]:
    """The median seconds of each side. The sides take turns, so that a change in the machine's speed hits all."""
    seconds: list[list[float]] = [[] for _ in sides]
    for _ in range(rounds):
        for side, times in zip(sides, seconds, strict=True):
            start = time.perf_counter()
            side()
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in seconds]


def launches(stream: vaddr.Stream, queue: cl.CommandQueue) -> None:
    ours, theirs = stream.device.compile(AXPY, "axpy"), cl.Kernel(cl.Program(queue.context, AXPY).build(), "axpy")
    x, y = (stream.upload(np.zeros(64, np.float32)) for _ in range(2))
    raw_x, raw_y = (cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.zeros(64, np.float32)) for _ in range(2))
    two = np.float32(2)

    def with_vaddr() -> None:
        for _ in range(LAUNCHES):
            stream.launch(ours, 64, 2.0, x, y)
        stream.sync()

    def with_pyopencl() -> None:
        for _ in range(LAUNCHES):
            theirs(queue, (64,), None, two, raw_x, raw_y)
        queue.finish()

    def compare(name: str, target: float | None) -> None:
        own, peer = (seconds / LAUNCHES * 1e6 for seconds in race(41, with_vaddr, with_pyopencl))
        show(name, own, peer, "us", target)

    compare("a launch", 0.5)
    theirs.set_scalar_arg_dtypes([np.float32, None, None])
    compare("a launch, once PyOpenCL is told the types", None)


def transfers(stream: vaddr.Stream, queue: cl.CommandQueue, name: str, len_bytes: int, rounds: int, target: float | None) -> None:
    values = np.ones(len_bytes, np.uint8)

    def with_pyopencl() -> None:
        buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, len_bytes)
        cl.enqueue_copy(queue, buffer, values)
        cl.enqueue_copy(queue, np.empty_like(values), buffer)

    own, peer = race(rounds, lambda: stream.read(stream.upload(values)), with_pyopencl)
    show(f"upload and read of {name}", own * 1e6, peer * 1e6, "us", target)

    pointer, kept, out = stream.upload(values), cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, len_bytes), values.copy()

    def in_place_with_vaddr() -> None:
        stream.write(pointer, values)
        stream.read(pointer, out=out)

    def in_place_with_pyopencl() -> None:
        cl.enqueue_copy(queue, kept, values)
        cl.enqueue_copy(queue, out, kept)

    own, peer = race(rounds, in_place_with_vaddr, in_place_with_pyopencl)
    show("the same with memory that exists", own * 1e6, peer * 1e6, "us", target)


def calls() -> None:
    stream, queue = vaddr.Device("opencl").stream(), cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1]))
    launches(stream, queue)
    transfers(stream, queue, "256 bytes", 256, 2001, None)
    transfers(stream, queue, "64 MiB", 64 << 20, 21, 1.05)


def train(net: str, steps: int, device: str, options: str = "") -> Any:
    command = [sys.executable, str(Path(__file__).with_name("training.py")), net, str(steps)]
    environment = os.environ | {"DEV": device, "VADDR_OPTIONS": options}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def training() -> None:
    for net, steps, memory_target, time_target in NETS:
        stock = train(net, steps, "CL")
        runs = {"a step": (train(net, steps, "VADDR"), time_target)}
        if memory_target:
            show(f"{net}: peak memory", runs["a step"][0]["peak_bytes"] / 2**20, stock["peak_bytes"] / 2**20, "MiB", memory_target)
            fifth = f"budget={stock['peak_bytes'] // 5},spill=on"
            runs["a step in a fifth of the memory"] = (train(net, steps, "VADDR", fifth), 1.15)
        for name, (run, target) in runs.items():
            if run["losses"] != stock["losses"]:
                sys.exit(f"{net}, {name}: the losses are {run['losses']}, and not {stock['losses']}")
            show(f"{net}: {name}", run["seconds"] * 1e3, stock["seconds"] * 1e3, "ms", target)


if __name__ == "__main__":
    parts = {"calls": calls, "training": training}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    print(f"{'':<52}{'vaddr':>9}{'peer':>9}")
    for part in sys.argv[1:] or parts:
        parts[part]()
