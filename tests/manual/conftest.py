from contextlib import ExitStack

import pytest

from support.manual import ROOT, Reader

READERS = pytest.StashKey[list]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test must take every command of its page, unless it has already failed or been skipped."""
    result = yield
    for reader in item.stash.get(READERS, []):
        reader.check_all_was_tried()
    return result


@pytest.fixture(autouse=True)
def private_temporary_folder(tmp_path_factory, monkeypatch):
    """`fit` and torchrun keep their logs there after they end. Its path is short, since sockets go there too."""
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("tmp")))


@pytest.fixture
def read(machine, tmp_path, request):
    """`read("docs/memory.md", "rtx3090x6")` is a `Reader` of that page. With no machine's name, there is no GPU."""
    readers = request.node.stash[READERS] = []
    with ExitStack() as stack:

        def start(page, name=None):
            readers.append(stack.enter_context(Reader(ROOT / page, tmp_path / "home", name and machine(name))))
            return readers[-1]

        yield start
