"""`scripts/test-mpi` runs this on three ranks. The last one exits early, with its group alive."""

import sys

import numpy as np
import pytest
from mpi4py import MPI

import vaddr

world = MPI.COMM_WORLD
streams = [vaddr.Device(spec).stream() for spec in [["opencl", "cpu"], ["cpu"], ["opencl,spill=on,budget=2MiB"]][world.rank]]
group = vaddr.Group(streams, world)
assert len(group) == 4 and group.local_ranks == [range(2), range(2, 3), range(3, 4)][world.rank]


def filled(count, dtype):
    members = zip(group.local_ranks, streams, strict=True)
    return [stream.upload(np.full(count, 60000 - 64 * rank, dtype)) for rank, stream in members]


def check(pointers, expected):
    for stream, pointer in zip(streams, pointers, strict=True):
        assert (stream.read(pointer) == expected).all()


for count in (3, 1_500_001):
    halves, numbers, copies = filled(count, np.float16), filled(count, np.int64), filled(count, np.uint16)
    group.all_reduce(halves, op="avg")
    group.reduce_scatter(numbers, op="min")
    group.all_gather(numbers)
    group.broadcast(copies, root=2)
    check(halves, 59904)
    check(numbers, 59808)
    check(copies, 59872)


def assert_each_stream_reports(kind, cause):
    for stream in streams:
        with pytest.raises(kind, match=cause):
            stream.sync()


group.all_reduce(numbers, op="max" if world.rank == 1 else "sum")
assert_each_stream_reports(vaddr.InvalidInputError, "Max")
for bad, cause in [({"op": "product"}, "product"), ({"count": -1}, "negative")]:
    if world.rank == 1:
        with pytest.raises(Exception, match=cause):
            group.all_reduce(numbers, **bad)
    else:
        group.all_reduce(numbers)
        assert_each_stream_reports(vaddr.ExecutionError, f"process 1 has failed.*{cause}")
check(numbers, 59808)
with pytest.raises(TypeError, match="intracommunicator"):
    vaddr.Group(streams, MPI.COMM_NULL)

if world.rank < 2:
    group.all_reduce(numbers, 1)
    assert_each_stream_reports(vaddr.ExecutionError, "process 2 has left")
if sys.argv[1:] == ["finalize"]:
    MPI.Finalize()
