"""This module keeps a simulated trial from changing the user's files, and says what the trial would have changed.

`native/files.cpp` gives the trial a private view. Beneath it, Landlock stops the programs that do not call libc.
"""

import ctypes
import glob
import os
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tuiwatch.simulator.job.notes import Note
from tuiwatch.simulator.job.side_effects import RULES_FILE
from tuiwatch.system import settings
from tuiwatch.units import plural
from tuiwatch.wire.last_moments import PAGES, page_prefix

_MARK, _MOST_NAMED = ".tuiwatch.", 3
_CACHE = re.compile(
    r"__pycache__|\.cache|\.triton|\.nv|\.?locks|.*\.lock|cache-.*\.arrow|torchinductor_.*|CACHEDIR\.TAG"
)
_CACHE_VARIABLE = re.compile(r"(HF|TORCH|TRITON|XDG)\w*_CACHE(_DIR|_HOME)?|HF_HOME|TORCH_EXTENSIONS_DIR")
_PARTIAL = "It opened a file of over 128 MiB to read and write, and saw zeros in all but the first and last 64 MiB."
# These are Landlock's system calls and rights, from linux/landlock.h.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _PR_SET_NO_NEW_PRIVS = 444, 445, 446, 38
_WRITE, _READ, _CHANGE_FOLDER, _TRUNCATE = 0x2, 0x4, 0x3FF0, 0x4000


@contextmanager
def private_view(
    library: Path, given: Mapping[str, str], folder: Path, log: str
) -> Iterator[tuple[dict[str, str], Callable[[], None] | None]]:
    """Yield the environment of a trial whose changes go to `folder`, and what its process must call as it starts."""
    (preloaded := folder / "lib" / library.name).symlink_to(library)
    (folder / "shadow").mkdir()
    (folder / "ignored").touch()
    Path(log).touch()  # Landlock can allow only a file that exists, and /dev/stdout leads to this one.
    (temporary := folder / "tmp").mkdir()
    # Jobs on a cluster often find their data staged in $TMPDIR.
    for staged in Path(given["TMPDIR"]).glob("*") if given.get("TMPDIR") else ():
        (temporary / os.path.basename(staged)).symlink_to(os.path.abspath(staged))
    own = [str(folder), os.path.realpath(given[settings.TRIAL])]
    hub, checkpoints = _download_folders(given)
    devices = [each for each in glob.glob("/dev/*") if each != PAGES and not each.startswith("/dev/nvidia")]
    passing = [*(f"{glob.escape(each)}/" for each in own), "/proc/", "/sys/", "/dev/pts/", f"{PAGES}/{page_prefix()}"]
    kept = [f"{glob.escape(hub)}/{name}" for name in ("models--", "datasets--", "blobs/", ".locks/")]
    rules = [*(f"={each}" for each in passing), *(f"+{each}" for each in (*kept, f"{glob.escape(checkpoints)}/"))]
    environment = {
        **given,
        "LD_PRELOAD": os.pathsep.join([str(preloaded), given["LD_PRELOAD"]]),
        "TMPDIR": str(temporary),
    }
    lines = [*(f"{rule}*" for rule in rules), *(f"${name}={value}" for name, value in _kept_variables(environment))]
    (folder / RULES_FILE).write_bytes(os.fsencode("".join(f"{line}\n" for line in lines)))
    with ExitStack() as stack:
        for cache in map(Path, (hub, checkpoints)):
            for missing in (each for each in (*reversed(cache.parents), cache) if not os.path.exists(each)):
                with suppress(OSError):
                    missing.mkdir()
                    stack.callback(_remove_if_empty, missing)
        writable = [
            *own,
            hub,
            checkpoints,
            log,
            PAGES,
            "/proc",
            *(each for each in devices if not os.path.islink(each)),
        ]
        yield environment, _landlock(writable, stack)


def _kept_variables(environment: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield what a script may not take from its children, as it would by setting PYTHONPATH anew."""
    for name, ours in (("LD_PRELOAD", 2), ("LD_LIBRARY_PATH", 1), ("PYTHONPATH", 2)):
        yield name, os.pathsep.join(environment[name].split(os.pathsep)[:ours])
    for name in ("GPUSIM_DIR", settings.SIMULATED, settings.TRIAL, settings.TRIAL_STEPS, settings.TRIAL_CAP):
        yield name, environment[name]


def _download_folders(given: Mapping[str, str]) -> list[str]:
    cache = given.get("XDG_CACHE_HOME") or os.path.join(given.get("HOME", "~"), ".cache")
    hub = given.get("HF_HUB_CACHE") or given.get("HUGGINGFACE_HUB_CACHE")
    hub = hub or os.path.join(given.get("HF_HOME") or f"{cache}/huggingface", "hub")
    checkpoints = os.path.join(given.get("TORCH_HOME") or f"{cache}/torch", "hub", "checkpoints")
    return [os.path.realpath(os.path.expanduser(each)) for each in (hub, checkpoints)]


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _landlock(writable: Sequence[str], stack: ExitStack) -> Callable[[], None] | None:
    """Return a function that leaves its caller able to change only `writable`, or None if the kernel cannot do that."""
    libc = ctypes.CDLL(None)
    # The first version forbids every move from one folder to another.
    if (version := libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1)) < 2:
        return None
    on_files = _READ | _WRITE | (_TRUNCATE if version > 2 else 0)
    ruleset = libc.syscall(_CREATE_RULESET, struct.pack("Q", on_files | _CHANGE_FOLDER), ctypes.c_size_t(8), 0)
    if ruleset < 0:
        return None
    stack.callback(os.close, ruleset)
    readable = {f"/{name}": _READ for name in os.listdir("/") if name != "dev"}
    changeable = {path: on_files | (_CHANGE_FOLDER if os.path.isdir(path) else 0) for path in writable}
    for path, rights in (readable | changeable).items():
        with suppress(OSError):
            descriptor = os.open(path, os.O_PATH)
            libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, descriptor), 0)
            os.close(descriptor)

    def restrict() -> None:
        libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        libc.syscall(_RESTRICT_SELF, ruleset, 0)

    return restrict


def held_back(folder: Path, given: Mapping[str, str]) -> list[Note]:
    """Return notes of what the trial would have done to the user's files, with the losses first."""
    caches = {os.path.realpath(value) for name, value in given.items() if _CACHE_VARIABLE.fullmatch(name)}
    groups = defaultdict(list)
    for verb, path in _changes(folder / "shadow", Path("/"), caches):
        groups[verb, os.path.dirname(path.rstrip("/"))].append(path)
    notes = [Note("unseen", _PARTIAL)] if (folder / "partial").exists() else []
    for (verb, above), paths in sorted(groups.items(), key=lambda each: (each[0][0] == "writing", each[0])):
        many = [f"{plural(len(paths), 'file')} in {_short(os.path.join(above, ''))}"]
        is_many = len(paths) > _MOST_NAMED and above != os.getcwd()
        notes += [Note("held back", f"{verb} {each}") for each in (many if is_many else map(_short, paths))]
    return notes


def _changes(shadow: Path, users: Path, caches: set[str]) -> Iterator[tuple[str, str]]:
    with suppress(OSError):
        for name in sorted({each.removeprefix(_MARK) for each in os.listdir(shadow)}):
            copy, path, mark = shadow / name, users / name, shadow / f"{_MARK}{name}"
            if _CACHE.fullmatch(name) or str(path) in caches:
                continue
            is_folder = copy.is_dir() and not copy.is_symlink()
            shown = f"{path}/" if is_folder or os.path.isdir(path) else str(path)
            is_there = os.path.lexists(copy) or os.path.exists(mark)
            if is_folder and os.path.isdir(path) and not mark.is_symlink():
                yield from _changes(copy, path, caches)
            elif os.path.lexists(path):
                yield "overwriting" if is_there else "deleting", shown
            elif is_there:
                yield "writing", shown


def _short(path: str) -> str:
    return os.fsencode(path.removeprefix(os.path.join(os.getcwd(), "")) or "./").decode(errors="replace")
