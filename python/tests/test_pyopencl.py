import gc

import numpy as np
import pyopencl as cl
import pyopencl.array
import pyopencl.tools
import pytest
from conftest import ADD
from numpy.testing import assert_array_equal

import vaddr


@pytest.fixture
def queue():
    return cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1]))


@pytest.fixture
def device(queue):
    return vaddr.Device.adopt_opencl(queue.context)


@pytest.fixture
def stream(device, queue):
    return device.adopt_stream(queue)


def test_an_unchanged_kernel_runs_on_a_slice(queue, stream, add):
    a = cl.array.zeros(queue, 6, np.float32)
    with pytest.raises(cl.array.ArrayHasOffsetError):
        cl.Program(queue.context, ADD).build().add(queue, (2,), None, a[3:].data, np.float32(2))
    a += 1
    stream.launch(add, 2, a[3:], 2.0)
    a *= 2
    assert_array_equal(a.get(), [2, 2, 2, 6, 6, 2])


def test_an_adopted_buffer_outlives_pyopencls_object(queue, device, stream):
    a = cl.array.to_device(queue, np.arange(6, dtype=np.int32))
    first, inner = device.adopt(a.base_data, np.int32), device.adopt(a[2:])
    del a
    gc.collect()
    assert inner - first == 2 and device.stats().adopted_bytes == 24
    assert_array_equal(stream.read(inner), [2, 3, 4, 5])
    del first, inner
    assert device.stats().adopted_bytes == 0


def test_an_adopted_slice_ends_where_the_slice_does(queue, device, stream):
    a = cl.array.zeros(queue, 5, np.float32)
    stream.fill(device.adopt(a[1:3]), 9)
    assert_array_equal(a.get(), [0, 9, 9, 0, 0])


def test_a_pool_does_not_reuse_adopted_memory(queue, device, stream):
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
    adopted = device.adopt(cl.array.to_device(queue, np.int32([1, 2]), allocator=pool))
    other = cl.array.to_device(queue, np.int32([7, 7]), allocator=pool)
    assert (list(stream.read(adopted)), list(other.get())) == ([1, 2], [7, 7])


def test_wrong_objects_are_refused(queue, device, stream, add):
    a = cl.array.zeros(queue, 6, np.float32)
    foreign = cl.Buffer(cl.Context(cl.get_platforms()[0].get_devices()[1:]), cl.mem_flags.READ_WRITE, 4)
    for kind, wrong in (
        (TypeError, lambda: vaddr.Device.adopt_opencl(queue)),
        (TypeError, lambda: device.adopt_stream(queue.int_ptr)),
        (TypeError, lambda: device.adopt(queue)),
        (ValueError, lambda: device.adopt(a[::2])),
        (ValueError, lambda: device.stream().launch(add, 1, a, 1.0)),
        (ValueError, lambda: vaddr.Device.adopt_opencl(cl.Context(cl.get_platforms()[0].get_devices()))),
        (vaddr.Error, lambda: vaddr.Device("cpu").adopt_stream(queue)),
        (vaddr.Error, lambda: vaddr.Device("cpu").adopt(a)),
        (vaddr.Error, lambda: vaddr.Device("opencl").adopt_stream(queue)),
        (vaddr.Error, lambda: device.adopt(foreign)),
    ):
        with pytest.raises(kind):
            wrong()
