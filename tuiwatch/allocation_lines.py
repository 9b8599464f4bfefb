"""This module turns the stacks in PyTorch's memory snapshot into the user's lines, for the hook and the viewer."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tuiwatch.model.holders import AllocationLine, LibraryCall, SourceLine

Stack = tuple[tuple[str, int, str], ...]
"""A stack holds each frame's file, line and function, with the innermost first."""
Source = Callable[[str, int, str], SourceLine]
"""A source gives a frame its text, and a notebook's cell its name."""

# Code is told by its path alone, since a snapshot may come from any machine.
_OURS = r"/tuiwatch/(hook/|__main__)"
_TORCHS_OWN = r"(nn|autograd|optim|utils|cuda|amp|distributed|fx|ao|jit|_\w+)/|_\w*\.py|functional\.py|overrides\.py"
_TORCH = rf"-packages/torch/|/torch/({_TORCHS_OWN})|/torchinductor_|^<eval_with_key"
_PYTHON = r"/lib(64)?/python\d\.\d+t?/(?!\w+-packages/)|^<frozen "
_PYTHON_ON_WINDOWS = re.compile(r"(?i)^.*(?:python|conda|forge|mamba|envs).*\\lib\\(\w+)(?=\\|\.py$)")
_LIBRARY = re.compile(rf"-packages/|/bin/[^/.]+$|/Scripts/[^/]+(\.exe/|-script\.py)|{_OURS}|{_TORCH}|{_PYTHON}")
_BENEATH_LIBRARIES = re.compile(rf"{_OURS}|{_TORCH}|{_PYTHON}")
_PASSES_ON = "nn/modules/(module|container)|utils/_contextlib|_dynamo/eval_frame|autograd/(__init__|graph)|_tensor"
_PLUMBING = re.compile(rf"{_OURS}|{_PYTHON}|/torch/({_PASSES_ON})\.py")
_PASSING = re.compile(rf"{_OURS}|/torch/({_PASSES_ON})\.py")
_DECORATOR = re.compile(r"_?(wrap|decorat)\w*")
# A native frame has the name of its source, or failing that of its library or of Python's executable.
_NATIVE = re.compile(r"^(\?\?)?$|\.(c|cc|cpp|cu|cuh|h|hpp|tcc|inc|S|so[\d.]*|dll|pyd|exe)$|/python[\d.]*[dt]?$")
_MOST_CALLS = 60


class Allocation(NamedTuple):
    bytes: int
    stack: Stack | None
    """This is None if the allocation was made before tracing began."""
    stage: str | None = None


@lru_cache(maxsize=4096)
def as_on_linux(file: str) -> str:
    """Return the path that a file from Windows would have on Linux, as far as it tells whose code the file is."""
    if (found := _PYTHON_ON_WINDOWS.match(file)) and found[1] in sys.stdlib_module_names:
        file = "/lib/python3.0/" + file[found.start(1) :]
    return file.replace("\\", "/")


@lru_cache(maxsize=4096)
def is_users_file(file: str) -> bool:
    return not _LIBRARY.search(as_on_linux(file))


@lru_cache(maxsize=4096)
def is_above_torch(file: str) -> bool:
    return not _BENEATH_LIBRARIES.search(as_on_linux(file))


def users_place(frames: Sequence[SourceLine]) -> SourceLine | None:
    """Return the first of these frames that is outside every library, or failing that, outside torch and Python."""
    own = (each for test in (is_users_file, is_above_torch) for each in frames if test(each.file))
    return next(own, None)


@lru_cache(maxsize=4096)
def _is_python(file: str) -> bool:
    return not _NATIVE.search(file)


def is_plumbing(file: str) -> bool:
    """Tell whether this file's frames only pass a call on."""
    return bool(_PASSING.search(file))


def python_stack(frames: Iterable[Mapping[str, Any]]) -> Stack:
    return tuple((each["filename"], each["line"], each["name"]) for each in frames if _is_python(each["filename"]))


def live_blocks(segments: Iterable[Mapping[str, Any]]) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """Yield each allocated block with its address."""
    for segment in segments:
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                yield address, block
            address += block["size"]


def own_frame(stack: Stack) -> int:
    """Return the index of the user's innermost frame, or failing that a library's, or failing that torch's."""
    tests = (is_users_file, is_above_torch, lambda file: not _PLUMBING.search(as_on_linux(file)))
    return next((place for test in tests for place, frame in enumerate(stack) if test(frame[0])), 0)


def by_line(allocations: Iterable[Allocation], source: Source) -> tuple[AllocationLine, ...]:
    """Group allocations by the line that made them, with the largest group first."""
    alike: dict[tuple[Stack | None, str | None], list[int]] = {}
    for each in allocations:
        alike.setdefault((each.stack, each.stage), []).append(each.bytes)
    groups: dict[tuple[Stack | None, str | None], list[tuple[Stack, list[int]]]] = {}
    for (stack, stage), sizes in alike.items():
        place = own_frame(stack) if stack else 0
        path = tuple(frame for frame in reversed(stack[:place]) if _does_work(*frame)) if stack else ()
        groups.setdefault((stack and stack[place : place + 1], stage), []).append((path, sizes))
    lines = (
        AllocationLine(
            *_total(paths),
            source(*own[0]) if own else None,
            stage,
            tuple(call for _, call in zip(range(_MOST_CALLS), _tree(paths, source), strict=False)),
            has_no_frames=own == (),
        )
        for (own, stage), paths in groups.items()
    )
    return tuple(sorted(lines, key=lambda line: -line.bytes))


def folded(lines: Sequence[AllocationLine], most: int) -> tuple[AllocationLine, ...]:
    """Return the first few lines, and one that stands for the rest."""
    if not (rest := lines[most:]):
        return tuple(lines)
    count = sum(line.folded or 1 for line in rest)
    last = AllocationLine(sum(line.bytes for line in rest), sum(line.tensors for line in rest), folded=count)
    return (*lines[:most], last)


def _does_work(file: str, _: int, function: str) -> bool:
    return not (_PLUMBING.search(as_on_linux(file)) or _DECORATOR.fullmatch(function))


def _total(paths: Sequence[tuple[Stack, list[int]]]) -> tuple[int, int]:
    return sum(sum(sizes) for _, sizes in paths), sum(len(sizes) for _, sizes in paths)


def _tree(paths: Sequence[tuple[Stack, list[int]]], source: Source, depth: int = 0) -> Iterator[LibraryCall]:
    """Yield the calls beneath a line. A run with no branch is shown by its last frame above torch, or else its last."""
    branches: dict[tuple[str, int, str], list[tuple[Stack, list[int]]]] = {}
    for path, sizes in paths:
        if path:
            branches.setdefault(path[0], []).append((path, sizes))
    for own in sorted(branches.values(), key=lambda own: -_total(own)[0]):
        run: Stack = min((path for path, _ in own), key=len)
        run = run[: next((at for at in range(len(run)) if any(path[at] != run[at] for path, _ in own)), len(run))]
        frame = next((each for each in reversed(run) if is_above_torch(each[0])), run[-1])
        yield LibraryCall(depth, source(*frame), *_total(own))
        yield from _tree([(path[len(run) :], sizes) for path, sizes in own], source, depth + 1)
