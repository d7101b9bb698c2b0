"""An exception for each kind of error. An argument of the wrong Python type raises `TypeError` instead."""

from typing import NamedTuple


class Shortage(NamedTuple):
    """The numbers of a call that needed more than `limit_bytes`, which is the budget or the largest buffer."""

    short_bytes: int
    limit_bytes: int
    live_bytes: int
    pinned_bytes: int
    reserved_bytes: int


class Error(RuntimeError):
    """A failed call. The message names the cause, with the address, the allocation and the device if those are known."""

    _shortage: Shortage | None = None

    @property
    def shortage(self) -> Shortage | None:
        """The numbers of a shortage on the device, if that was the cause."""
        return self._shortage


class InvalidInputError(Error, ValueError):
    """A spec, a grid, an argument or other input is malformed or does not fit."""


class NoDeviceError(Error):
    """The driver or the device is missing."""


class UnsupportedError(Error):
    """The device cannot do this."""


class OutOfMemoryError(Error, MemoryError):
    """A budget, the device, the host or the disk has no room."""


class TooLargeError(Error, MemoryError):
    """The request exceeds the device's largest buffer, so freeing memory will not help."""


class OutOfBoundsError(Error, IndexError):
    """A pointer or a count reaches outside its allocation."""


class ForeignError(Error):
    """The pointer, kernel or event belongs to another device."""


class UnallocatedError(Error):
    """The device does not know the address."""


class OwnedError(Error):
    """The memory would have to move, and something holds it in place."""


class MisalignedError(Error):
    """A pointer is not aligned for the type that the kernel reads through it."""


class BuildError(Error):
    """The source did not compile, or has no kernel of that name."""


class ExecutionError(Error):
    """Work that was already queued failed."""


class DriverError(Error):
    """A call to the driver failed, or the connection to a remote device."""


class IoError(Error, OSError):
    """A file could not be opened, read or written."""
