"""This module turns a user's command into the arguments and environment of a job, and executes it."""

import errno
import os
import re
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import NamedTuple, NoReturn

import tuiwatch
from tuiwatch.errors import UserError
from tuiwatch.masking import mask_urls
from tuiwatch.system import settings

NOT_EXECUTABLE = 126
NOT_FOUND = 127
ENVIRONMENT_VARIABLES = ("VIRTUAL_ENV", "CONDA_PREFIX")

_BOOT_TAIL = os.path.join("tuiwatch", "hook", "boot")
BOOT = os.path.join(os.path.dirname(os.path.abspath(tuiwatch.__file__)), "hook", "boot")

_PYTHON = re.compile(r"(python|pypy)[\d.]*[dt]?")


class HookOptions(NamedTuple):
    reserve_bytes: int | None = None
    fraction: float | None = None
    passive: bool = False
    layers: bool = False
    trace: bool = False
    timing: bool = False


class Launch(NamedTuple):
    program: str
    """This is the file to execute."""
    argv: tuple[str, ...]
    environment: dict[str, str]
    warning: str | None = None
    """This says why the hook will not load."""


def prepare(command: Sequence[str], options: HookOptions, environment: Mapping[str, str] | None = None) -> Launch:
    """Return the command with the hook, in our own environment by default. Raise UserError if it cannot start."""
    given = dict(settings.inherited_environment() if environment is None else environment)
    argv = _arguments(command, given)
    program = _program(argv[0], given)
    if settings.disabled(given):
        return Launch(program, argv, given)
    if os.pathsep in BOOT:
        return Launch(program, argv, given, f"the hook cannot load from {BOOT}, as PYTHONPATH cannot hold a colon.")
    flag = _isolating_flag(argv)
    warning = flag and f"the hook cannot load under python -{flag}. Drop it, or call tuiwatch.watch() in the script."
    return Launch(program, argv, _hooked(given, options), warning)


def prepare_unhooked(command: Sequence[str]) -> Launch:
    """Return the command without the hook. Raise UserError if it cannot start."""
    given = settings.inherited_environment()
    argv = _arguments(command, given)
    return Launch(_program(argv[0], given), argv, given)


def python_of(launch: Launch) -> str:
    """Return the Python in which the command will probably run: itself, that of its #! line, or the active one."""
    if _PYTHON.fullmatch(os.path.basename(launch.program)):
        return os.path.abspath(launch.program)
    with suppress(OSError), open(launch.program, "rb") as file:
        named = re.match(r"#! ?(/\S+)", os.fsdecode(file.readline(1024)))
        if named and _PYTHON.fullmatch(os.path.basename(named[1])):
            return named[1]
    return os.path.abspath(interpreter(launch.environment))


def execute(launch: Launch) -> NoReturn:
    """Replace this process, so that streams, signals and exit status are the command's own."""
    # Python ignores these two, and an ignored signal stays ignored across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(launch.program, launch.argv, launch.environment)
    except OSError as error:
        if error.errno == errno.ENOEXEC and _is_text(launch.program):
            # A shell runs a script that has no #! line by itself.
            execute(launch._replace(program="/bin/sh", argv=("sh", launch.program, *launch.argv[1:])))
        if error.errno == errno.ENOENT:
            reason = "the interpreter that it names is missing. Check its first line."
            raise UserError(f"cannot run {launch.program!r}: {reason}", NOT_FOUND) from None
        raise UserError(f"cannot run {launch.program!r}: {error.strerror}.", NOT_EXECUTABLE) from None


def _is_text(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return b"\0" not in file.readline(256)
    except OSError:
        return False


def _hooked(environment: Mapping[str, str], options: HookOptions) -> dict[str, str]:
    # An empty entry means the current folder, but an empty PYTHONPATH has no entries.
    entries = environment["PYTHONPATH"].split(os.pathsep) if environment.get("PYTHONPATH") else []
    hooking = {
        "PYTHONPATH": os.pathsep.join([BOOT, *(entry for entry in entries if not entry.endswith(_BOOT_TAIL))]),
        settings.LAUNCH: os.urandom(8).hex(),
        settings.RESERVE: options.reserve_bytes,
        settings.FRACTION: options.fraction,
        settings.LAYERS: "1" if options.layers else None,
        settings.TRACE: "1" if options.trace else None,
        settings.TIMING: "1" if options.timing else None,
        settings.PASSIVE: "1" if options.passive else None,
    }
    return {name: str(value) for name, value in {**environment, **hooking}.items() if value is not None}


def _arguments(command: Sequence[str], environment: Mapping[str, str]) -> tuple[str, ...]:
    if not command or not command[0]:
        raise UserError("give a command to run, as in: tuiwatch run train.py")
    first = command[0]
    if first.startswith("-m"):
        module = first[2:] or "".join(command[1:2])
        if not module or module.startswith("-"):
            raise UserError("-m needs a module's name, as in: tuiwatch run -m package.train")
        return (interpreter(environment), *command)
    if not first.endswith(".py") or _starts_by_itself(first, environment):
        return tuple(command)
    if not os.path.exists(first):
        raise UserError(f"there is no script {first!r}. Check its path.")
    if not os.access(first, os.R_OK):
        raise UserError(f"cannot read the script {first!r}. Check its permissions.")
    return (interpreter(environment), *(["--"] if first.startswith("-") else []), *command)


def _starts_by_itself(script: str, environment: Mapping[str, str]) -> bool:
    """Tell whether a shell would start the script by its #! line, as it does `./train.py`."""
    if os.sep not in script and os.path.exists(script):
        return False
    path = _which(script, environment)
    if path is None or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return file.read(2) == b"#!"
    except OSError:
        return False


def interpreter(environment: Mapping[str, str]) -> str:
    """Choose the script's Python. Ours may be pipx's, which has no torch, and PATH's may be the system's."""
    on_path = _which("python", environment) or _which("python3", environment)
    prefixes = filter(None, map(environment.get, ENVIRONMENT_VARIABLES))
    activated = [python for prefix in prefixes if (python := shutil.which(os.path.join(prefix, "bin", "python")))]
    if activated:
        return on_path if on_path and on_path in activated else activated[0]
    torch = find_spec("torch")
    return sys.executable if (torch and torch.origin) or not on_path else on_path


def _program(name: str, environment: Mapping[str, str]) -> str:
    if found := _which(name, environment):
        return found
    candidates = [name] if os.sep in name else [os.path.join(folder, name) for folder in os.get_exec_path(environment)]
    if os.sep in name and os.path.isdir(name):
        raise UserError(f"cannot run {name!r}: it is a folder.", NOT_EXECUTABLE)
    if path := next(filter(os.path.isfile, candidates), None):
        advice = "Use chmod +x, or put its interpreter before it."
        raise UserError(f"cannot run {path!r}: it is not executable. {advice}", NOT_EXECUTABLE)
    advice = f"For the file in this folder, write ./{name}" if os.path.isfile(name) else "Check its name and your PATH."
    raise UserError(f"cannot run {mask_urls(name)!r}: command not found. {advice}", NOT_FOUND)


def _which(name: str, environment: Mapping[str, str]) -> str | None:
    return shutil.which(name, path=environment.get("PATH", os.defpath))


def _isolating_flag(argv: Sequence[str]) -> str | None:
    """Return the interpreter's option, if any, that makes it ignore PYTHONPATH or sitecustomize."""
    if not _PYTHON.fullmatch(os.path.basename(argv[0])):
        return None
    words = iter(argv[1:])
    for word in words:
        if word in ("-", "--") or not word.startswith("-"):
            return None
        if word == "--check-hash-based-pycs":
            next(words, None)
        elif option := re.match(r"-[A-Za-z]*?([IEScmWX])", word):
            if option[1] not in "WX":
                return option[1] if option[1] in "IES" else None
            if option.end() == len(word):
                next(words, None)
    return None
