"""Turns whatever a program passes into a contiguous array."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def contiguous(values: Any, dtype: np.dtype[Any] | None) -> NDArray[Any]:
    """Rounds floats to a narrower type, but refuses to drop a fraction or to wrap an integer. Bytes are taken as they are."""
    if isinstance(values, (bytes, bytearray)) or (isinstance(values, memoryview) and values.format == "B" and values.c_contiguous):
        return np.frombuffer(values, np.uint8 if dtype is None else dtype)
    if np.ma.is_masked(values):
        raise TypeError("a masked array has no values for its masked elements; call its `filled`")
    array = np.asarray(values)
    if dtype is None:
        dtype = array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype
    if array.dtype.kind in "iu" and dtype.kind in "iu" and array.size:
        limits = np.iinfo(dtype)
        if not np.can_cast(array.dtype, dtype) and not limits.min <= int(array.min()) <= int(array.max()) <= limits.max:
            raise OverflowError(f"the values do not all fit {dtype}")
    elif array.size and not np.can_cast(array.dtype, dtype, "safe" if dtype.names else "same_kind"):
        raise TypeError(f"expected {dtype}, found {array.dtype}")
    return np.ascontiguousarray(array, dtype)
