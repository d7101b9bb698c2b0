"""Checked pointers to device memory that can move, spill, and be larger than the device.

>>> stream = vaddr.Device("opencl").stream()
>>> add = stream.device.compile("kernel void add(global float *p, float x) { p[get_global_id(0)] += x; }", "add")
>>> a = stream.upload(numpy.zeros(6, numpy.float32))
>>> stream.launch(add, 2, a + 3, 2.0)
>>> stream.read(a)
array([0., 0., 0., 2., 2., 0.], dtype=float32)

`import vaddr.tinygrad` gives tinygrad the device `VADDR`.
"""

from ._native import (
    Argument,
    Device,
    Event,
    Graph,
    Group,
    Kernel,
    Matrix,
    Pointer,
    Span,
    Stream,
    __version__,
    devices,
    local,
    overwrites,
    reads,
    within,
    writes,
)
from .errors import (
    BuildError,
    DriverError,
    Error,
    ExecutionError,
    ForeignError,
    InvalidInputError,
    IoError,
    MisalignedError,
    NoDeviceError,
    OutOfBoundsError,
    OutOfMemoryError,
    OwnedError,
    Shortage,
    TooLargeError,
    UnallocatedError,
    UnsupportedError,
)
from .records import Properties, Stats

__all__ = [
    "Argument",
    "BuildError",
    "Device",
    "DriverError",
    "Error",
    "Event",
    "ExecutionError",
    "ForeignError",
    "Graph",
    "Group",
    "InvalidInputError",
    "IoError",
    "Kernel",
    "Matrix",
    "MisalignedError",
    "NoDeviceError",
    "OutOfBoundsError",
    "OutOfMemoryError",
    "OwnedError",
    "Pointer",
    "Properties",
    "Shortage",
    "Span",
    "Stats",
    "Stream",
    "TooLargeError",
    "UnallocatedError",
    "UnsupportedError",
    "__version__",
    "devices",
    "local",
    "overwrites",
    "reads",
    "within",
    "writes",
]
