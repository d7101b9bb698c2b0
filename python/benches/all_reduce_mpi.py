"""A group's all-reduce beside mpi4py's on host memory, under mpirun. The argument is this process's device."""

import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
from mpi4py import MPI

import vaddr

WORLD = MPI.COMM_WORLD


def seconds_of(work: Callable[[], None], repeats: int) -> float:
    work()
    WORLD.Barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return float(WORLD.allreduce((time.perf_counter() - start) / repeats, MPI.MAX))


def compare(stream: vaddr.Stream, name: str, count: int, repeats: int, launches: int) -> None:
    group, host = vaddr.Group([stream], WORLD), np.zeros(count, np.float32)
    buffer, kernel = stream.upload(host), stream.device.compile("kernel void nothing(global float *x) {}", "nothing")

    def ours() -> None:
        group.all_reduce([buffer])
        stream.sync()

    def peer() -> None:
        WORLD.Allreduce(MPI.IN_PLACE, host)
        for _ in range(launches):
            stream.launch(kernel, 1, buffer)
        stream.sync()

    ratio = statistics.median(seconds_of(ours, repeats) / seconds_of(peer, repeats) for _ in range(15))
    if WORLD.rank == 0:
        print(f"| {name} on {sys.argv[1]}, from Python | | {ratio:.2f}× the time |")


if __name__ == "__main__":
    own = vaddr.Device(sys.argv[1]).stream()
    compare(own, "64 MiB", 16 << 20, 2, 0)
    compare(own, "4 KiB", 1 << 10, 500, 2)
