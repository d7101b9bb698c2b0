"""The calls through Python, for `benches/calls/main.rs`, which describes the requests. The argument is the kernels' text."""

import functools
import sys
import time
from collections.abc import Callable

import numpy as np

import vaddr

Calls = dict[str, Callable[[], object]]


@functools.lru_cache(1)
def prepare(count: int, crowd: int) -> tuple[vaddr.Stream, Calls, object]:
    """Returns the stream, the calls, and the crowd to keep."""
    device, host = vaddr.Device("opencl"), np.zeros(count, np.float32)
    stream, reserved = device.stream(), device.reserve(count + 100 * crowd * 128, np.float32)
    streams = [device.stream() for _ in range(1, crowd)]
    others = [device.allocate(1000, np.uint8) for _ in range(100 * crowd)]
    for other_stream, other in zip(streams, others, strict=False):
        other_stream.fill(other, 0)
    for segment in range(100 * crowd):
        stream.fill(reserved + count + 64 + 128 * segment, 0, 64)
    stream.fill(reserved, 0, count)
    x, y, ended, empty = stream.upload(host), stream.upload(host), streams[0].record(), device.compile(sys.argv[1], "empty")
    window, gap = vaddr.writes(reserved, count), reserved + count
    device.sync()
    calls: Calls = {
        "launch": lambda: stream.launch(empty, 1, y, x, local=1),
        "launch_in_range": lambda: stream.launch(empty, 1, window, x, local=1),
        "fill": lambda: stream.fill(y, 1.0),
        "fill_in_range": lambda: stream.fill(reserved, 1.0, count),
        "copy": lambda: stream.copy(y, x),
        "write": lambda: stream.write(y, host),
        "read": lambda: stream.read(x, out=host),
        "record": stream.record,
        "wait_for": lambda: stream.wait_for(ended),
        "sync": stream.sync,
        "axpy": lambda: stream.axpy(count, 2, x, y),
        "scal": lambda: stream.scal(count, 2, y),
        "dot": lambda: stream.dot(count, x, y),
        "allocate": lambda: device.allocate(count, np.float32),
        "discard": lambda: stream.discard(gap, 64),
        "prefetch": lambda: stream.prefetch(x),
        "stats": device.stats,
    }
    return stream, calls, (streams, others)


def answer(name: str, len_bytes: int, crowd: int, repeats: int) -> int | str:
    stream, calls, _ = prepare(len_bytes // 4, crowd)
    if name not in calls:
        return "-"
    call, start = calls[name], time.perf_counter_ns()
    for _ in range(repeats):
        call()
    stream.sync()
    return time.perf_counter_ns() - start


if __name__ == "__main__":
    for line in sys.stdin:
        requested, *numbers = line.split()
        print(answer(requested, *map(int, numbers)), flush=True)
