from contextlib import ExitStack

import pytest

from support.manual import ROOT, Reader


@pytest.fixture
def read(machine, tmp_path):
    """`read("docs/memory.md", "rtx3090x6")` is a `Reader` of that page. With no machine's name, there is no GPU."""
    with ExitStack() as stack:
        yield lambda page, name=None: stack.enter_context(
            Reader(ROOT / page, tmp_path / "home", name and machine(name))
        )
