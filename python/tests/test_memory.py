"""Pointers, transfers, ranges and mapped files."""

import array
import gc
import json

import numpy as np
import pytest
from conftest import ADD
from numpy.testing import assert_array_equal

import vaddr

MIB = 1 << 20
POINT = np.dtype([("x", np.float32), ("id", np.int16)], align=True)


@pytest.mark.parametrize("spec", ["opencl", "cpu", "cpu,pointers=pseudo"])
@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8", "c16", POINT])
def test_every_type_makes_the_round_trip(spec, dtype):
    stream = vaddr.Device(spec).stream()
    values = np.arange(7).astype(dtype)
    pointer = stream.upload(values)
    assert (pointer.dtype, len(pointer)) == (values.dtype, 7)
    assert_array_equal(stream.read(pointer + 2, 4), values[2:6], strict=True)
    stream.fill(pointer + 1, values[5], 2)
    assert_array_equal(stream.read(pointer), values[[0, 5, 5, 3, 4, 5, 6]])


GRID = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1.5, 2.5], np.array([1.5, 2.5])),
        ([[1, 2], [3, 4]], np.array([1, 2, 3, 4])),
        (range(3), np.array([0, 1, 2])),
        (np.float32(2), np.float32([2])),
        (GRID[:, ::2], np.float32([0, 2, 4, 6, 8, 10])),
        (GRID.T[:2], np.float32([0, 4, 8, 1, 5, 9])),
        (np.asfortranarray(GRID), GRID.ravel()),
        (GRID[0, ::-1], np.float32([3, 2, 1, 0])),
        (np.broadcast_to(np.int32(7), 3), np.int32([7, 7, 7])),
        (np.array([1, 2], ">i4"), np.int32([1, 2])),
        (np.frombuffer(b"\0\1\0\0\0", "<i4", offset=1), np.int32([1])),
        (b"ab", np.uint8([97, 98])),
        (bytearray(b"ab"), np.uint8([97, 98])),
        (array.array("h", [1, -2]), np.int16([1, -2])),
        (np.zeros((0, 3), np.float32), np.float32([])),
    ],
)
def test_any_array_is_uploaded_in_c_order(stream, values, expected):
    assert_array_equal(stream.read(stream.upload(values)), expected, strict=True)


@pytest.mark.parametrize(
    "values", [None, "text", ["a"], [object()], {1: 2}, [[1], [2, 3]], np.array(["2027"], "M8"), np.ma.array([1, 2], mask=[0, 1])]
)
def test_what_is_no_array_of_numbers_is_refused(device, stream, values):
    with pytest.raises((TypeError, ValueError)):
        stream.upload(values)
    assert device.stats().live_allocations == 0


def test_a_write_converts_but_loses_no_fraction_and_wraps_nothing(stream):
    floats, small = stream.upload([0, 0], np.float32), stream.upload([0, 0], np.uint8)
    stream.write(floats, [1, 0.1])
    stream.write(small, [255, 3])
    with pytest.raises(TypeError, match="expected uint8, found float64"):
        stream.write(small, [1.5])
    for wrong in (256, -1):
        with pytest.raises(OverflowError):
            stream.fill(small, wrong)
    with pytest.raises(vaddr.OutOfBoundsError):
        stream.write(small + 1, [1, 2])
    assert_array_equal(stream.read(floats), np.float32([1, 0.1]))
    assert_array_equal(stream.read(small), [255, 3])


def test_bytes_are_taken_as_they_are_and_structs_are_not_guessed(stream):
    assert_array_equal(stream.read(stream.upload(GRID.tobytes(), np.float32)), GRID.ravel())
    with pytest.raises(ValueError):
        stream.upload(b"abc", np.float32)
    for wrong in ([(1.0, 2.7)], np.zeros(1, [("x", np.float32), ("id", np.int64)])):
        with pytest.raises(TypeError):
            stream.upload(wrong, POINT)


def test_a_read_fills_only_an_array_that_fits(stream):
    pointer, out = stream.upload(GRID), np.zeros((2, 2), np.float32)
    assert stream.read(pointer + 1, out=out) is out
    assert_array_equal(out, [[1, 2], [3, 4]])
    for wrong in (np.zeros(4), np.zeros(8, np.float32)[::2], np.frombuffer(bytes(16), np.float32), [0.0], np.zeros(1, object)):
        with pytest.raises((TypeError, ValueError)):
            stream.read(pointer, out=wrong)
    with pytest.raises(ValueError, match="4 elements, and not 3"):
        stream.read(pointer, 3, out=out)


def test_pointers_step_compare_and_subtract(stream):
    a = stream.upload(GRID)
    b = np.int64(2) + a + 3
    assert (b - a, a - b, len(b), b.address - a.address) == (5, -5, 7, 20)
    assert b - 5 == a < b and len({a, b - 5}) == 1 and a != 0
    assert stream.read(b.cast(np.uint32), 1)[0] == np.float32(5).view(np.uint32)
    with pytest.raises(ValueError, match="one allocation"):
        b - stream.upload(GRID)
    with pytest.raises(TypeError):
        a + 1.0


@pytest.mark.parametrize("spec", ["opencl", "cpu"])
def test_a_pointer_never_reaches_another_allocation(spec):
    stream = vaddr.Device(spec).stream()
    a, b = stream.upload(GRID), stream.upload(GRID)
    for outside in (a + (b.address - a.address) // 4, a - 1, a + 13, a + (2**63 - 1) + (2**63 - 1)):
        with pytest.raises(vaddr.OutOfBoundsError):
            stream.fill(outside, 1, 1)
    for count in (13, 2**40, 2**64 - 1):
        with pytest.raises(IndexError):
            stream.read(a, count)
    with pytest.raises(OverflowError):
        stream.read(a, -1)
    assert_array_equal(stream.read(b), GRID.ravel())


def test_a_pointer_keeps_its_allocation_and_its_device_alive(device, stream):
    inner = stream.upload(GRID) + 10
    gc.collect()
    assert_array_equal(stream.read(inner), [10, 11])
    del inner
    assert device.stats().live_allocations == 0
    orphan = vaddr.Device("opencl").stream()
    assert_array_equal(orphan.read(orphan.upload([3])), [3])


def test_copies_overlap_and_cross_devices(stream):
    a, other = stream.upload(GRID), vaddr.Device("cpu").stream()
    b = other.device.allocate(4, np.float32)
    stream.copy(a + 1, a, 3)
    other.copy(b, a, 4, source=stream)
    assert_array_equal(other.read(b), [0, 0, 1, 2])
    with pytest.raises(vaddr.ForeignError):
        stream.copy(a, vaddr.Device("opencl").allocate(1, np.float32))
    with pytest.raises(TypeError, match="cast"):
        stream.copy(a, a.cast(np.int32))


def test_a_range_gets_storage_as_it_is_used(device, stream, add):
    huge = device.reserve(2**36, np.float32, label="cache")
    far = huge + 2**35
    stream.launch(add, 2, far, 1.0)
    assert_array_equal(stream.read(far - 1, 4), [0, 1, 1, 0])
    assert device.stats().peak_reserved_bytes < 64 * MIB
    stream.discard(far, 1)
    assert_array_equal(stream.read(far, 2), [0, 1])
    assert "cache" in json.dumps(device.report())


def test_an_array_of_four_budgets_pages():
    device = vaddr.Device("opencl,budget=4MiB,spill=on")
    stream, values = device.stream(), np.arange(4 * MIB, dtype=np.float32)
    a = stream.upload(values)
    stream.launch(device.compile(ADD, "add"), len(a), a, 1.0)
    assert_array_equal(stream.read(a), values + 1)
    stats = device.stats()
    assert device.spills and stats.peak_reserved_bytes <= 4 * MIB and stats.spilled_bytes >= 12 * MIB
    device.set_budget(2 * MIB)
    assert device.stats().reserved_bytes <= 2 * MIB


def test_a_mapped_file_is_read_and_never_written(device, stream, add, tmp_path):
    path = tmp_path / "weights é.bin"
    path.write_bytes(b"abc" + GRID.tobytes())
    weights = device.map_file(path, 12, np.float32, offset=3)
    stream.launch(add, 2, weights + 1, 10)
    assert_array_equal(stream.read(weights, 4), [0, 11, 12, 3])
    assert path.read_bytes()[3:] == GRID.tobytes()
    with pytest.raises(OSError, match="missing"):
        device.map_file(tmp_path / "missing", 1, np.uint8)


def test_errors_have_a_class_for_each_kind():
    with pytest.raises(MemoryError, match="budget") as shortage:
        vaddr.Device("opencl,budget=1MiB").allocate(2 * MIB, np.uint8)
    assert isinstance(shortage.value, vaddr.Error)
    with pytest.raises(MemoryError):
        vaddr.Device("opencl").allocate(2**63, np.float64)
    with pytest.raises(vaddr.InvalidInputError, match="colour"):
        vaddr.Device("opencl,colour=red")
    with pytest.raises(vaddr.NoDeviceError):
        vaddr.Device("opencl:99")
    with pytest.raises(vaddr.BuildError, match="undeclared"):
        vaddr.Device("opencl").compile("kernel void k() { x = 1; }", "k")


def test_each_listed_device_opens():
    listed = vaddr.devices()
    assert "cpu:0" in listed and any(spec.startswith("opencl:") for spec in listed)
    assert [vaddr.Device(spec).properties.name for spec in listed] == [properties.name for properties in listed.values()]


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64", "float16", "float32", "float64"])
def test_a_fill_with_a_python_number_equals_numpys(dtype):
    stream = vaddr.Device("cpu").stream()
    pointer = stream.device.allocate(3, dtype)
    for value in [0, 127, *([0.1, -0.0, 200, np.inf] if "float" in dtype else [])]:
        stream.fill(pointer, value)
        assert stream.read(pointer).tobytes() == np.full(3, value, dtype).tobytes()


def test_a_shortage_has_numbers_and_peaks_can_be_reset():
    device = vaddr.Device("opencl,budget=4MiB")
    held = device.allocate(3 * MIB, "u1", alignment=4096)
    assert held.address % 4096 == 0
    with pytest.raises(vaddr.OutOfMemoryError) as raised:
        device.allocate(2 * MIB, "u1")
    assert raised.value.shortage[:3] == (MIB, 4 * MIB, 3 * MIB)
    del held
    assert device.stats().peak_live_bytes == 3 * MIB
    device.reset_peaks()
    assert device.stats().peak_live_bytes == 0
