"""`tuiwatch run` with --record or --notify: the job runs as our child, and is followed from its start to its end."""

import os
import resource
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from tuiwatch import settings
from tuiwatch.console import say
from tuiwatch.errors import UserError
from tuiwatch.launch.command import Launch, become
from tuiwatch.launch.follower import Follower
from tuiwatch.launch.group_signals import GroupSignals
from tuiwatch.launch.output_metrics import Metric, OutputMetrics
from tuiwatch.live.alerts import say_failure
from tuiwatch.live.recorder import Recorder
from tuiwatch.masking import mask_command
from tuiwatch.model.recording import Header
from tuiwatch.render.primitives.words import ending_words

if TYPE_CHECKING:
    from tuiwatch.notify.of_job import JobAlerts
    from tuiwatch.notify.receivers import Wishes

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_PASSED_ON |= {signal.SIGALRM, signal.SIGXCPU}


def run_as_child(launch: Launch, directory: str | None, metrics: Sequence[Metric], wishes: "Wishes | None") -> int:
    command = mask_command(launch.argv)
    recorder = None if directory is None else Recorder(directory, Header(os.uname().nodename, command))
    alerts = _alerts(wishes, command) if wishes else None
    output = OutputMetrics(metrics)
    awaited = _PASSED_ON | {signal.SIGCHLD, signal.SIGWINCH}
    mask, on_child = signal.pthread_sigmask(signal.SIG_BLOCK, awaited), signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    began, group_signals = time.time(), GroupSignals(_PASSED_ON)
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGCHLD, on_child)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            output.in_job()
            become(launch._replace(environment=launch.environment | {settings.RECORDED: "1"}) if recorder else launch)
        except UserError as error:
            say(f"tuiwatch: {error}")
            os._exit(error.status)
        finally:
            os._exit(1)

    output.start()
    follower = Follower(recorder, alerts, output, child, launch.environment.get(settings.LAUNCH), began)
    follower.start()
    while (ended := os.waitpid(child, os.WNOHANG))[0] == 0:
        caught = signal.sigwaitinfo(awaited)
        if caught.si_signo == signal.SIGWINCH:
            output.resize()
        elif caught.si_signo in _PASSED_ON and not (
            group_signals.saw(caught.si_signo) and os.getpgid(child) == os.getpgrp()
        ):
            os.kill(child, caught.si_signo)
    group_signals.close()
    output.finish()
    status = os.waitstatus_to_exitcode(ended[1])
    follower.finish(status)
    for pid, ending in follower.oom_killed.items():
        say(f"tuiwatch: PID {pid} {ending_words(ending)}")
    for name, text in output.doubts.items():
        say(f"tuiwatch: --metric {name} took {text!r}, which is not a plain number, and left it out.")
    for name in (name for name, _ in metrics if name not in output.values and name not in output.doubts):
        say(f"tuiwatch: no line of the job's output gave a number for --metric {name}.")
    if alerts:
        alerts.end(child, status, oom_kill=status == -signal.SIGKILL and follower.saw_an_oom_kill())
    return _end_as(status)


def _alerts(wishes: "Wishes", command: tuple[str, ...]) -> "JobAlerts":
    from tuiwatch.notify.delivery import Delivery
    from tuiwatch.notify.of_job import JobAlerts

    return JobAlerts(Delivery(wishes, say_failure), command)


def _end_as(status: int) -> int:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler to restore
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status
