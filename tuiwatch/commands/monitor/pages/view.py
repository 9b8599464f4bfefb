"""A `View` holds what the user has chosen to look at: the cursor, the order, the filter and the tags."""

from collections.abc import Sequence

from tuiwatch.analysis.layers import LayerKey
from tuiwatch.model.frame import Frame, Process
from tuiwatch.model.frozen import frozen
from tuiwatch.model.gpu import Gpu
from tuiwatch.model.job import Allocator
from tuiwatch.render.panes.processes import DEFAULT_SORT, listed
from tuiwatch.render.text import clean


@frozen
class TreeView:
    cursor: LayerKey = ()
    opened: frozenset[LayerKey] = frozenset()
    search: str = ""
    by_size: bool = False
    unfiltered: "TreeView | None" = None
    """Clearing the filter goes back to this view."""


@frozen
class View:
    pid: int | None = None
    gpu_index: int | None = None
    """The cursor is on a process or a GPU, not on a place in a list that may move. At first both are None."""
    device: int | None = None
    sort: str = DEFAULT_SORT
    reverse: bool = False
    search: str = ""
    shift: int = 0
    """This many characters of each command have scrolled out to the left."""
    tagged: tuple[Process, ...] = ()
    hidden: frozenset[str] = frozenset()
    maximised: bool = False
    """If this is true, the list with the cursor has the screen to itself."""
    tree: TreeView = TreeView()

    def processes(self, frame: Frame) -> list[Process]:
        return listed(frame, self.sort, self.search, reverse=self.reverse)

    @property
    def filter_words(self) -> str:
        return f' with "{clean(self.search)}"' if self.search else ""

    def gpus(self, frame: Frame) -> Sequence[Gpu]:
        return () if "gpus" in self.hidden else frame.gpus


def same_process(one: Process, other: Process) -> bool:
    return (one.pid, one.started, one.foreign) == (other.pid, other.started, other.foreign)


def is_tagged(process: Process, view: View) -> bool:
    return any(same_process(each, process) for each in view.tagged)


def selected(frame: Frame, processes: Sequence[Process], view: View) -> Process | Gpu | None:
    """Return what the overview's cursor is on, or the first row if that has gone."""
    gpus = view.gpus(frame)
    chosen: list[Process | Gpu] = [each for each in gpus if each.index == view.gpu_index]
    chosen += [each for each in processes if each.pid == view.pid]
    return next(iter([*chosen, *processes[:1], *gpus[:1]]), None)


def selected_device(process: Process, view: View) -> Allocator | None:
    if not (devices := process.devices):
        return None
    if view.device is None:
        return max(devices, key=lambda device: device.peak_allocated_bytes)
    return devices[view.device % len(devices)]
