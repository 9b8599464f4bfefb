"""These types hold a job's answers to `why` and `stacks`: the lines that made tensors, and the names that hold them."""

from collections.abc import Mapping, Sequence
from dataclasses import field

from tuiwatch.model.frozen import frozen

SEARCH_PROCESS_NAME = b"tuiwatch-search"
"""This is the name of the forked copy of a job in which the hook searches for variables."""


@frozen
class SourceLine:
    file: str
    line: int
    function: str = ""
    code: str = ""


@frozen
class TensorShape:
    """A `TensorShape` describes a tensor, and never its values."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    bytes: int = 0
    """Where it stands for all the tensors of one shape, this is what they hold together."""


def main_input(inputs: Sequence[TensorShape]) -> TensorShape | None:
    """Return the tensor that sets a call's size, which is the first with more than one dimension."""
    return next((each for each in inputs if len(each.shape) > 1), inputs[0] if inputs else None)


@frozen
class LibraryCall:
    """A `LibraryCall` is a frame beneath the user's line. One line's calls are listed as a tree, from the top."""

    depth: int
    place: SourceLine
    bytes: int
    tensors: int


@frozen
class AllocationLine:
    """One line allocated these live tensors in one stage. With no place and no flag, they date from before tracing."""

    bytes: int
    tensors: int
    place: SourceLine | None = None
    stage: str | None = None
    beneath: tuple[LibraryCall, ...] = ()
    has_no_frames: bool = False
    folded: int = 0
    """This entry stands for this many smaller lines."""


@frozen
class Holder:
    """A `Holder` is a name that keeps tensors alive."""

    name: str
    bytes: int
    tensors: int
    keeps_graph: bool = False
    graph_bytes: int = 0
    """This part of `bytes` is saved for backward by the tensors' autograd graphs."""
    is_estimate: bool = False
    """Only a stored OOM can have this: its search ran out of time, and estimated the graphs that it had not walked."""
    is_exception: bool = False
    grown_bytes: int | None = None
    """It has grown by this much since an earlier search, if there was one."""
    metric: str | None = None
    """This names the object that holds the tensors, if it has `update` and `reset` methods, as a metric has."""
    viewed_bytes: int | None = None
    """This is set if its tensors are slices, which use only this much of what they keep alive."""


@frozen
class Holders:
    """This is the result of one search for the names that hold a device's tensors."""

    device: str
    time: float
    allocated_bytes: int
    model_bytes: int = 0
    """This counts parameters, buffers, gradients and optimizers' state."""
    largest: tuple[Holder, ...] = ()
    smaller_bytes: int = 0
    """This much is held under names that are too small to be listed."""
    is_cut_short: bool = False
    """Only a stored OOM can have this: its search ran out of time."""
    shapes: tuple[TensorShape, ...] = ()
    """These are the shapes whose tensors hold most, apart from the models' and the optimizers' own."""
    operands: tuple[TensorShape, ...] = ()
    """These are the tensors of the operation that failed, if an OOM started the search."""
    max_length: int | None = None
    """If that was in `generate`, this is the most tokens that a sequence was to have."""

    @property
    def unnamed_bytes(self) -> int:
        named = self.model_bytes + self.smaller_bytes + sum(holder.bytes for holder in self.largest)
        return max(0, self.allocated_bytes - named)


@frozen
class Mark:
    """A `Mark` is the moment at which a stage began."""

    time: float
    stage: str | None = None
    backward_call: int | None = None
    """This is an index into the trace's `backward_calls`."""


@frozen
class Cost:
    traced_s: float = 0.0
    paused_s: float = 0.0


@frozen
class Trace:
    """A `Trace` is what the hook knows of a traced stretch of a job, beyond PyTorch's snapshot of it."""

    subject: str
    start: float
    end: float
    cost: Cost
    marks: tuple[Mark, ...] = ()
    backward_calls: tuple[tuple[SourceLine, ...], ...] = ()
    sources: tuple[SourceLine, ...] = ()
    holders: tuple[Holders, ...] = ()
    most_events: int | None = None
    notes: tuple[str, ...] = ()
    has_older_lines: bool = False
    """Stacks were kept before the trace too, so the models' tensors may have lines of their own."""
    cells: Mapping[str, str] = field(default_factory=dict)
    """This maps a notebook's files to the names of their cells."""


@frozen
class FailedRequest:
    bytes: int
    free_bytes: int | None = None
    place: SourceLine | None = None


@frozen
class Segments:
    """These figures describe what PyTorch has reserved at the end of a trace."""

    count: int
    reserved_bytes: int
    allocated_bytes: int
    split_bytes: int
    """These bytes are free, but lie in a segment that also holds a tensor."""
    largest_free_bytes: int


@frozen
class Point:
    allocated_bytes: int
    reserved_bytes: int


@frozen
class DeviceWhy:
    device: str
    peak_bytes: int | None = None
    stage: str | None = None
    lines: tuple[AllocationLine, ...] = ()
    """The largest line comes first, and together they sum to the peak."""
    holders: Holders | None = None
    segments: Segments | None = None
    ooms: tuple[FailedRequest, ...] = ()
    graph: tuple[Point, ...] = ()
    """Each point is the highest of an equal stretch of time."""
    graph_s: float | None = None
    events: int = 0
    parameter_bytes: int = 0
    buffer_bytes: int = 0
    optimizer_bytes: int = 0
    job_peak_bytes: int | None = None
    """This is the most that the job has ever allocated here. `peak_bytes` is only the high of what was traced."""
    job_peak_stage: str | None = None


@frozen
class Why:
    subject: str
    """This says what was traced, or gives the file's name."""
    devices: tuple[DeviceWhy, ...] = ()
    pid: int | None = None
    cost: Cost | None = None
    notes: tuple[str, ...] = ()


@frozen
class ThreadStack:
    name: str
    frames: tuple[SourceLine, ...]
    """The innermost frame comes first."""


@frozen
class ProcessStacks:
    pid: int
    threads: tuple[ThreadStack, ...] = ()
    """The main thread comes first."""
    error: str | None = None
    by_py_spy: bool = False
    is_stopped: bool = False
