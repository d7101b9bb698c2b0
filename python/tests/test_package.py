import dataclasses
import doctest
import inspect
import re
from pathlib import Path

import numpy

import vaddr


def test_the_manuals_examples_run():
    examples = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/python.md").read_text(), re.DOTALL)
    assert len(examples) == 2
    for example in examples:
        exec(example, {})


def test_the_docstrings_example_runs():
    assert tuple(doctest.testmod(vaddr, extraglobs={"numpy": numpy, "vaddr": vaddr})) == (0, 5)


def test_every_public_name_has_a_docstring():
    items = [getattr(vaddr, name) for name in vaddr.__all__]
    classes = [item for item in items if inspect.isclass(item) and not dataclasses.is_dataclass(item)]
    members = [member for item in classes for name, member in vars(item).items() if not name.startswith("_")]
    assert len(members) > 50 and [item for item in items + members if not item.__doc__] == []
