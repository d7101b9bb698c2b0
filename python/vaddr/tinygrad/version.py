"""Refuses a tinygrad that has not been tested. Its internal interfaces change with each release."""

import os
from importlib import metadata

TESTED = "0.14.0"


def check_version() -> None:
    try:
        found = metadata.version("tinygrad")
    except metadata.PackageNotFoundError:
        found = None
    if found != TESTED and os.environ.get("VADDR_ANY_TINYGRAD") != "1":
        problem = f"this is tinygrad {found}" if found else "tinygrad is not installed"
        raise ImportError(
            f"vaddr has been tested with tinygrad {TESTED}, and {problem}. "
            f"Run `pip install tinygrad=={TESTED}`, or set VADDR_ANY_TINYGRAD=1 to try yours."
        )
