import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import vaddr


@pytest.mark.parametrize(("spec", "dtype"), [("cpu", np.float32), ("cpu", np.float64), ("opencl", np.float32)])
def test_blas_agrees_with_numpy(spec, dtype):
    stream, random = vaddr.Device(spec).stream(), np.random.default_rng(1)
    a, b, c, x = (random.random(shape).astype(dtype) for shape in ((2, 5, 3), (2, 5, 4), (2, 3, 4), 10))
    pa, pb, pc, px = map(stream.upload, (a, b, c, x))
    stream.gemm(vaddr.Matrix(pa, 5, 3).T, vaddr.Matrix(pb, 5, 4), vaddr.Matrix(pc, 3, 4), alpha=2, beta=1, batch=2)
    assert_allclose(stream.read(pc), (2 * a.transpose(0, 2, 1) @ b + c).ravel(), rtol=1e-5)
    stream.gemv(vaddr.Matrix(pb + 1, 5, 2, leading=4), px, pc, x_step=3)
    assert_allclose(stream.read(pc, 5), b[0, :, 1:3] @ x[:4:3], rtol=1e-5)
    assert stream.dot(5, px + 1, pa, x_step=2) == pytest.approx(x[1::2] @ a.ravel()[:5], rel=1e-5)
    stream.axpy(5, -3, px, px + 5)
    stream.scal(5, 2, px + 5)
    assert stream.asum(5, px + 5) == pytest.approx(abs(2 * (x[5:] - 3 * x[:5])).sum(), rel=1e-5)


def test_blas_refuses_wrong_operands(stream):
    x = stream.upload(np.ones(4, np.float32))
    for y in (x.cast(np.float64), x.cast(np.int32)):
        with pytest.raises(TypeError):
            stream.dot(1, x, y)
    for count in (5, 2**64 - 1):
        with pytest.raises(vaddr.Error):
            stream.scal(count, 2, x)
    with pytest.raises(vaddr.InvalidInputError):
        stream.gemm(vaddr.Matrix(x, 1, 2), vaddr.Matrix(x, 1, 2), vaddr.Matrix(x + 2, 1, 2))
    with pytest.raises(vaddr.Error):
        stream.gemm(*[vaddr.Matrix(x, 2**40, 2**40)] * 3)
    assert_array_equal(stream.read(x), np.ones(4))


@pytest.fixture
def streams():
    return [vaddr.Device(spec).stream() for spec in ("opencl", "cpu", "opencl")]


@pytest.mark.parametrize("op", ["sum", "max", "min"])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_every_member_gets_the_reduction(streams, op, dtype):
    values = np.random.default_rng(2).integers(-9, 9, (3, 100)).astype(dtype)
    pointers = [stream.upload(row) for stream, row in zip(streams, values, strict=True)]
    vaddr.Group(streams).all_reduce(pointers, op=op)
    for stream, pointer in zip(streams, pointers, strict=True):
        assert_array_equal(stream.read(pointer), getattr(values, op)(0))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_floats_are_averaged_in_single_precision(streams, dtype):
    values = np.random.default_rng(3).integers(40000, 65000, (3, 100)).astype(np.float32).astype(dtype)
    pointers = [stream.upload(row) for stream, row in zip(streams, values, strict=True)]
    vaddr.Group(streams).all_reduce(pointers, op="avg")
    assert streams[0].read(pointers[0]).tobytes() == values.astype(np.float32).mean(0).astype(dtype).tobytes()


def test_shares_are_reduced_gathered_and_broadcast(streams):
    group, values = vaddr.Group(streams), np.arange(1000, dtype=np.float32)
    pointers = [stream.upload(values) for stream in streams]
    group.reduce_scatter(pointers)
    share = group.share(1, 1000)
    assert_array_equal(streams[1].read(pointers[1])[share], 3 * values[share])
    group.all_gather(pointers)
    streams[2].fill(pointers[2], -1, 1)
    group.broadcast(pointers, root=2)
    assert_array_equal(streams[0].read(pointers[0]), [-1, *(3 * values[1:])])


def test_a_wrong_collective_is_refused(streams):
    group, pointers = vaddr.Group(streams), [stream.upload([1.0]) for stream in streams]
    for wrong in (
        lambda: vaddr.Group([]),
        lambda: group.all_reduce(pointers[:2]),
        lambda: group.all_reduce([]),
        lambda: group.all_reduce(pointers, 2),
        lambda: group.all_reduce(pointers, op="mean"),
        lambda: group.broadcast(pointers, root=3),
        lambda: group.share(3, 1),
    ):
        with pytest.raises(vaddr.Error):
            wrong()
    with pytest.raises(TypeError):
        group.all_reduce([pointers[0].cast(np.int64), *pointers[1:]])
