"""Kernels' arguments, events, traces and graphs."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vaddr

SCALARS = """
typedef struct { float x; int n; } pair;
kernel void scalars(global double *out, char c, ushort s, int i, ulong l, float f, double d, float2 v, pair p, global int *none) {
    out[0] = c; out[1] = s; out[2] = i; out[3] = l; out[4] = f; out[5] = d; out[6] = v.y; out[7] = p.n; out[8] = none == 0;
}
"""
PAIR = np.dtype([("x", np.float32), ("n", np.int32)])


def test_a_kernel_runs_at_an_offset(stream, add):
    a = stream.upload(np.zeros(6, np.float32))
    stream.launch(add, 2, a + 3, 2.0)
    stream.launch(add, [1], a, np.float64(5), local=(1,), offset=np.int32(1))
    assert_array_equal(stream.read(a, 6), [0, 5, 0, 2, 2, 0])
    assert (add.name, len(add.parameters)) == ("add", 2)


def test_a_number_takes_its_parameters_type(device, stream):
    out = device.allocate(9, np.float64)
    args = [-3, 65535, np.int64(-7), 2**40, 1, 0.1, np.float32([1, 2]), np.array((0, 9), PAIR), None]
    stream.launch(device.compile(SCALARS, "scalars"), 1, out, *args)
    assert_array_equal(stream.read(out), [-3, 65535, -7, 2**40, 1, 0.1, 2, 9, 1])


@pytest.mark.parametrize(
    ("index", "wrong", "kind"),
    [
        (0, np.zeros(9), TypeError),
        (0, 4096, TypeError),
        (1, 256, OverflowError),
        (3, 1.5, TypeError),
        (3, "1", TypeError),
        (3, None, vaddr.InvalidInputError),
        (5, [1.0], TypeError),
        (7, (1.0, 2.0), TypeError),
        (7, np.float32([1, 2, 3]), vaddr.InvalidInputError),
        (8, b"", vaddr.InvalidInputError),
        (9, vaddr.local(4, np.int32), vaddr.InvalidInputError),
    ],
)
def test_a_wrong_argument_is_named(device, stream, index, wrong, kind):
    args = [device.allocate(9, np.float64), 0, 0, 0, 0, 0, 0, bytes(8), bytes(8), None]
    args[index] = wrong
    with pytest.raises(kind, match=f"`scalars`.*argument {index}"):
        stream.launch(device.compile(SCALARS, "scalars"), 1, *args)


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.float16, np.complex128])
def test_a_pointer_of_another_type_is_refused(device, stream, add, dtype):
    with pytest.raises(vaddr.InvalidInputError, match="argument 0"):
        stream.launch(add, 1, device.allocate(8, dtype), 1.0)


def test_halves_are_told_from_floats(device, stream):
    kernel = device.compile("kernel void first(global const half *in, global float *out) { *out = vload_half(0, in); }", "first")
    out = device.allocate(1, np.float32)
    stream.launch(kernel, 1, stream.upload([1.5], np.float16), out)
    assert stream.read(out)[0] == 1.5
    with pytest.raises(vaddr.InvalidInputError, match="a float of 2 bytes"):
        stream.launch(kernel, 1, out, out)


def test_a_wrong_count_or_grid_is_refused(stream, add):
    a = stream.upload(np.zeros(4, np.float32))
    for args in ([], [a], [vaddr.writes(a)], [a, 1.0, 1.0]):
        with pytest.raises(vaddr.InvalidInputError, match="add"):
            stream.launch(add, 1, *args)
    for grid in (-1, 1.0, "1", None, (), (1, 1, 1, 1), [[1]]):
        with pytest.raises((TypeError, ValueError, OverflowError)):
            stream.launch(add, grid, a, 1.0)
    with pytest.raises(vaddr.OutOfBoundsError):
        stream.launch(add, 1, vaddr.writes(a, 5), 1.0)
    with pytest.raises(vaddr.ForeignError):
        vaddr.Device("opencl").stream().launch(add, 1, a, 1.0)
    assert_array_equal(stream.read(a), np.zeros(4))


def test_local_memory_and_stated_extents(device, stream):
    source = """kernel void flip(global int *out, global int *in, local int *tile) {
        tile[get_local_id(0)] = in[get_global_id(0)];
        barrier(CLK_LOCAL_MEM_FENCE);
        out[get_global_id(0)] = tile[1 - get_local_id(0)];
    }"""
    a, out = stream.upload(range(5), np.int32), device.allocate(4, np.int32)
    stream.launch(device.compile(source, "flip"), 4, vaddr.overwrites(out), vaddr.reads(a + 1), vaddr.local(2, np.int32), local=2)
    assert_array_equal(stream.read(out), [2, 1, 4, 3])


def test_events_order_and_time_work(device, stream, add):
    a, other = stream.upload(np.zeros(1 << 20, np.float32)), device.stream()
    start = stream.record(timed=True)
    stream.launch(add, len(a), a, 1.0)
    end = stream.record(timed=True)
    other.wait_for(end)
    other.sync()
    assert end.is_done() and end.elapsed_since(start) > 0
    with pytest.raises(vaddr.Error, match="timed"):
        stream.record().elapsed_since(start)


def test_a_span_is_in_the_trace(tmp_path):
    stream = vaddr.Device(f"opencl,trace={tmp_path}/trace.json").stream()
    with stream.span('step "1"'):
        stream.upload([1], label="weights")
    del stream
    events = json.loads((tmp_path / "trace.json").read_text())
    assert 'step "1"' in [event.get("name") for event in events]


def test_a_graph_replays_with_new_arguments(device, stream, add):
    a, b, scratch = stream.upload([0, 0, 0], np.float32), stream.upload([0, 0, 0], np.float32), device.reserve(3, np.float32)
    graph = vaddr.Graph()
    launch = graph.launch(stream, add, 3, scratch, 1.0)
    copy = graph.copy(stream, a, scratch)
    graph.discard(stream, scratch)
    graph.run()
    graph.set_argument(launch, 1, 5)
    graph.set_grid(launch, 2)
    graph.set_argument(copy, 0, b)
    del scratch
    graph.run()
    assert (len(graph), list(stream.read(a)), list(stream.read(b))) == (3, [1, 1, 1], [5, 5, 0])
    for call, index in ((3, 0), (launch, 2), (copy, 2)):
        with pytest.raises(IndexError):
            graph.set_argument(call, index, a)
