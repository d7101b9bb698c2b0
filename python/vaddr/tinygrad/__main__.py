"""usage: python -m vaddr.tinygrad (SCRIPT | -m MODULE) [ARGUMENT]...

Runs an unmodified program with tinygrad on the device VADDR, unless the variable DEV names another.
"""

import os
import runpy
import sys

from tinygrad.helpers import DEV


def main(words: list[str]) -> None:
    if words[:1] in (["-h"], ["--help"]):
        print(__doc__, end="")
        return
    is_module = words[:1] == ["-m"]
    sys.argv = words[is_module:]
    if not sys.argv or sys.argv[0].startswith("-"):
        sys.exit(__doc__.rstrip())
    if not os.environ.get("DEV"):
        DEV.value = "VADDR"
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    elif os.path.exists(sys.argv[0]):
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        sys.exit(f"vaddr.tinygrad: there is no script {sys.argv[0]}")


if __name__ == "__main__":
    main(sys.argv[1:])
