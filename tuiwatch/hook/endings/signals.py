"""This module has Python's faulthandler write a traceback when a signal or a crash ends the job.

faulthandler's handlers are written in C, so they work while the GIL is held. Each writes, puts back the default action
and raises the signal again, so the exit status and a core dump stay as they were. Only a signal that has its default
action is taken, and faulthandler is the job's as soon as the job asks for it.
"""

import ctypes
import faulthandler
import functools
import os
import signal
import sys
from collections.abc import Mapping
from itertools import chain
from operator import getitem, not_
from typing import Any

from tuiwatch.hook.process_tree import blocked_in_main_thread
from tuiwatch.hook.uninterrupted import UninterruptedCalls, call, only_if
from tuiwatch.model.ending import CRASHES
from tuiwatch.wire.last_moments import SIGNALS

_LIBC = ctypes.PyDLL(None)
_Action = ctypes.c_size_t * 32
"""This has room for a `struct sigaction`, which begins with the handler."""
# A write to this descriptor fails, so a handler that is given it only passes the signal on.
_NOWHERE = 2**31 - 1
_FAULTS = [signal.Signals[name] for name in CRASHES]
_HARMLESS = {"SIGCHLD", "SIGCONT", "SIGURG", "SIGWINCH", "SIGSTOP", "SIGTSTP", "SIGTTIN", "SIGTTOU"}
_FATAL = {each for each in signal.Signals if each.name not in _HARMLESS}

# A job that has taken one of these functions by its name would call it unseen, so then we leave that part alone.
_IN_USE = {
    name
    for name in ("enable", "register")
    if sys.getrefcount(getattr(faulthandler, name)) > sys.getrefcount(vars(faulthandler)["_sigsegv"])
}
_enable = functools.partial(faulthandler.enable, **{"c_stack": False} if sys.version_info >= (3, 14) else {})
# Reading the frames of threads that are running could crash, and so change the exit status.
_register = functools.partial(faulthandler.register, all_threads=False, chain=True)
_unregister, _is_enabled = faulthandler.unregister, faulthandler.is_enabled
_ours: dict[int | None, int] = {}
"""This maps each signal that we have taken to our handler's address. None stands for the crashes."""


def _action(number: int) -> Any:
    _LIBC.sigaction(number, None, action := _Action())
    return action


def _if_default(number: int, *calls: UninterruptedCalls) -> UninterruptedCalls:
    """Prepare calls that are made only if the signal has its default action. The job cannot change that in between."""
    action = _Action()
    return chain(call(_LIBC.sigaction, number, None, action), only_if(map(not_, call(getitem, action, 0)), *calls))


def write_tracebacks_to(descriptors: Mapping[int | None, int]) -> None:
    """Take each signal that is free. Call this again and again, since the job may put a default action back."""
    take: UninterruptedCalls = chain(call(_enable, descriptors[None]), call(_ours.__setitem__, None, 0))
    list(only_if(call(_ours.__contains__, None), call(_enable, descriptors[None])))
    for number in _FAULTS:
        take = _if_default(number, take)
    list(only_if(["enable" not in _IN_USE], only_if(map(not_, call(_is_enabled)), take)))
    # The kernel spares a container's first process every signal for which it has no handler.
    for number in SIGNALS if os.getpid() != 1 and "register" not in _IN_USE else ():
        register = functools.partial(_register, number, descriptors[number])
        list(only_if(call(_ours.__contains__, number), call(register)))
        action = _Action()
        note = map(_ours.__setitem__, [number], call(getitem, action, 0))
        taking = call(_unregister, number), call(register), call(_LIBC.sigaction, number, None, action), note
        list(_if_default(number, *taking))


def write_no_tracebacks() -> None:
    """Leave the handlers in place, since a library that has installed its own may pass signals on to them."""
    for number in list(_ours):
        redirect = call(_enable, _NOWHERE) if number is None else call(_register, number, _NOWHERE)
        list(only_if(call(_ours.__contains__, number), redirect))


def notices_crashes() -> bool:
    """Tell whether a crash and a SIGTERM would each leave a trace, by us or by a Python handler of the job's."""
    is_handled = callable(signal.getsignal(signal.SIGTERM)) or _ours.get(signal.SIGTERM) == _action(signal.SIGTERM)[0]
    return None in _ours and is_handled


def let_in_stuck_signals() -> None:
    """Take a signal that the main thread cannot, as on a dead NFS mount. With no handler, it would have been fatal."""
    for number in signal.sigpending():
        if _ours.get(number) == _action(number)[0] and not blocked_in_main_thread(number):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.pthread_sigmask(signal.SIG_BLOCK, [number])


def is_fatal(number: object) -> bool:
    """Tell whether this signal would end the process, if the calling thread sent it."""
    if not isinstance(number, int) or number not in _FATAL or os.getpid() == 1:
        return False
    is_dumped = number in _FAULTS and _is_enabled() and signal.getsignal(number) in (None, signal.SIG_DFL)
    is_default = is_dumped or _action(number)[0] in (0, _ours.get(number))
    return is_default and number not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def _give_back(number: object) -> None:
    if isinstance(number, int) and (handler := _ours.pop(number, None)) is not None:
        action = _action(number)
        list(
            chain(
                call(_unregister, number), only_if([action[0] != handler], call(_LIBC.sigaction, number, action, None))
            )
        )


def share_faulthandler() -> None:
    """Wrap faulthandler's functions, so that to the job it looks and works as if we did not use it."""

    def wrap(name: str) -> None:
        original = getattr(faulthandler, name)

        @functools.wraps(original)
        def shared(*args: Any, **kwargs: Any) -> Any:
            if name in ("register", "unregister"):
                _give_back(args[0] if args else kwargs.get("signum"))
            elif name == "enable":
                _ours.pop(None, None)
            elif None in _ours:
                return False
            return original(*args, **kwargs)

        setattr(faulthandler, name, shared)

    # The first use gives the calling thread a stack for handlers, without which an overflow of its own is not shown.
    if not _action(signal.SIGRTMAX - 1)[0]:
        list(chain(call(_register, signal.SIGRTMAX - 1, _NOWHERE), call(_unregister, signal.SIGRTMAX - 1)))
    for name in ("enable", "disable", "is_enabled", "register", "unregister"):
        wrap(name)
