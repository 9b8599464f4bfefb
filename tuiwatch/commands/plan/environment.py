"""This module makes a plan in the user's own Python, which has their packages and need not have tuiwatch."""

import ctypes
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import tuiwatch
from tuiwatch.commands.plan.config import MissingLibrary, as_user_error
from tuiwatch.commands.plan.results import Plan
from tuiwatch.commands.run.launch import ENVIRONMENT_VARIABLES, interpreter
from tuiwatch.errors import FAILED, UserError
from tuiwatch.system import settings

Progress = Callable[[str], None]
Planner = Callable[[Progress], Plan]

_PR_SET_PDEATHSIG = 1
_OLD_PYTHON, _INTERRUPTED = 113, 128 + signal.SIGINT
# The package is loaded by its file, since the folder above it holds our other packages.
_START = f"""
import sys
if sys.version_info < (3, 10):
    sys.exit({_OLD_PYTHON})
sys.path = [entry for entry in sys.path if entry]
try:
    from importlib.util import module_from_spec, spec_from_file_location
    for name in [name for name in sys.modules if name.startswith("tuiwatch.")]:
        del sys.modules[name]
    spec = spec_from_file_location("tuiwatch", sys.argv[1])
    sys.modules["tuiwatch"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["tuiwatch"])
    from {__name__} import answer_parent
    answer_parent(int(sys.argv[2]))
except KeyboardInterrupt:
    sys.exit({_INTERRUPTED})
"""


def plan_in_environment(planner: Planner, progress: Progress, libraries: list[str], runs_own_code: bool) -> Plan:
    """Call `planner` in the Python that `run` would choose, if the user's code or a lack of `libraries` needs that."""
    python = os.path.abspath(interpreter(os.environ))
    is_ours = python == sys.executable or Path(python).parent.parent.samefile(sys.prefix)
    ours_will_do = is_ours or all(map(find_spec, libraries))
    if is_ours or (ours_will_do and not runs_own_code):
        return planner(progress)
    try:
        return _plan_in_child(python, planner, progress)
    except MissingLibrary as error:
        # Neither conda's base, which is often active, nor the system's Python is a place to send the user to.
        is_active = any(map(os.environ.get, ENVIRONMENT_VARIABLES))
        if error.requirement in libraries and (ours_will_do or not is_active):
            return planner(progress)
        raise UserError(error.for_environment, FAILED) from error


def _plan_in_child(python: str, planner: Planner, progress: Progress) -> Plan:
    ours, theirs = socket.socketpair()
    command = [python, "-c", _START, tuiwatch.__file__, str(theirs.fileno())]
    with theirs, as_user_error(f"cannot start {python}", UserError):
        child = subprocess.Popen(command, env=settings.inherited_environment(), stdout=2, pass_fds=[theirs.fileno()])
    answer = None
    try:
        with child, ours, ours.makefile("rb") as messages, suppress(EOFError, ConnectionError, pickle.PickleError):
            ours.sendall(pickle.dumps(planner))
            while isinstance(answer := pickle.load(messages), str):
                progress(answer)
    finally:
        child.kill()
    if isinstance(answer, Plan):
        return answer
    if isinstance(answer, UserError):
        raise answer
    if (status := child.returncode) == _INTERRUPTED:
        raise KeyboardInterrupt
    if status == _OLD_PYTHON:
        raise UserError(
            f"plan needs Python 3.10 or later, and {python} is older. Activate a newer environment.", FAILED
        )
    ending = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
    raise UserError(f"{python} {ending} before the plan was made.", FAILED)


def answer_parent(descriptor: int) -> None:
    """Call the planner that the parent sends, and send back its progress, then its plan or its error."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL.value, 0, 0, 0)
    with socket.socket(fileno=descriptor) as parent, parent.makefile("rb") as messages:
        parent.set_inheritable(False)

        def send(message: object) -> None:
            parent.sendall(pickle.dumps(message))

        try:
            send(pickle.load(messages)(send))
        except UserError as error:
            send(error)
