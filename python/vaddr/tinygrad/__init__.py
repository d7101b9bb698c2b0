"""Importing this gives tinygrad the device `VADDR`, which `DEV=VADDR` selects.

`VADDR_DEVICES="opencl:0.0;opencl:0.1"` says which devices `VADDR` and `VADDR:1` are, and by default `VADDR:N` is `opencl:N`.
`VADDR_OPTIONS="budget=2GiB,spill=on"` gives them options, and `tinygrad.Device["VADDR"].vaddr` is the `vaddr.Device`.
"""

import sys

from .version import check_version

check_version()

from . import device, views  # noqa: E402

# tinygrad finds a device by importing a module of this name.
sys.modules["tinygrad.runtime.ops_vaddr"] = device
views.mend_jit()
