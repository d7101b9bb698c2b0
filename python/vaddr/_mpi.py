"""Hands a communicator of mpi4py's to the native module."""

from __future__ import annotations

import atexit
import ctypes
import functools
from typing import NamedTuple

from mpi4py import MPI

from ._native import Group
from .errors import InvalidInputError

_FUNCTIONS = ("MPI_Isend", "MPI_Irecv", "MPI_Test", "MPI_Request_free", "MPI_Comm_free")
_LOW_LEVELS = {MPI.THREAD_SINGLE: "SINGLE", MPI.THREAD_FUNNELED: "FUNNELED", MPI.THREAD_SERIALIZED: "SERIALIZED"}


class Link(NamedTuple):
    """The C handles of a duplicate that the native module then owns, and the addresses of the functions that it calls."""

    communicator: int
    byte: int
    rank: int
    size: int
    refusal: str | None
    functions: list[int | None]


@functools.cache
def _leave_before_mpi_ends() -> None:
    """`MPI.Finalize` first deletes the attributes of `COMM_SELF`. At exit, mpi4py calls it when Python has gone already."""
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: Group._leave_all()), None)
    atexit.register(Group._leave_all)


def link(communicator: object) -> Link:
    """Every process of the communicator must call this."""
    if not isinstance(communicator, MPI.Intracomm) or communicator == MPI.COMM_NULL:
        raise TypeError(f"a group spans an intracommunicator of mpi4py, and not {communicator!r}")
    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise InvalidInputError("MPI is not running")
    _leave_before_mpi_ends()
    level = _LOW_LEVELS.get(MPI.Query_thread())
    refusal = level and f"a group needs MPI_THREAD_MULTIPLE, and MPI was started with MPI_THREAD_{level}"
    # A module's handle also finds the symbols of the libraries that it links.
    library = ctypes.CDLL(MPI.__file__)
    functions = [ctypes.cast(library[name], ctypes.c_void_p).value for name in _FUNCTIONS]
    own = communicator.Dup()
    own.Set_errhandler(MPI.ERRORS_ARE_FATAL)
    return Link(MPI._handleof(own), MPI._handleof(MPI.BYTE), own.rank, own.size, refusal, functions)
