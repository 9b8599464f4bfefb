"""`tuiwatch run --record`: the job runs as our child, and is recorded from its start to its end."""

import os
import resource
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tuiwatch import paths, settings
from tuiwatch.collect.collector import Collector
from tuiwatch.collect.host import procfs
from tuiwatch.collect.jobs import join
from tuiwatch.console import say
from tuiwatch.errors import UserError
from tuiwatch.launch.command import Launch, become
from tuiwatch.launch.group_signals import GroupSignals
from tuiwatch.launch.output_metrics import Metric, OutputMetrics
from tuiwatch.live.recorder import Recorder
from tuiwatch.masking import mask_command
from tuiwatch.model.frame import Frame, Process
from tuiwatch.model.job import Ending
from tuiwatch.model.recording import Header
from tuiwatch.recording.last_states import read_last_states
from tuiwatch.render.primitives.words import ending_words
from tuiwatch.sampling import every

# The driver keeps no peak, so it is asked more often than frames are kept.
_LOOK_S, _KEEP_S = 0.2, 1.0
_LAST_FRAME_WAIT_S = 5.0
_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}


def run_recorded(launch: Launch, directory: str, metrics: Sequence[Metric]) -> int:
    recorder = Recorder(directory, Header(os.uname().nodename, mask_command(launch.argv)))
    output = OutputMetrics(metrics)
    awaited = _PASSED_ON | {signal.SIGCHLD, signal.SIGWINCH}
    mask, on_child = signal.pthread_sigmask(signal.SIG_BLOCK, awaited), signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    began, group_signals = time.time(), GroupSignals(_PASSED_ON)
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGCHLD, on_child)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            output.in_job()
            become(launch._replace(environment=launch.environment | {settings.RECORDED: "1"}))
        except UserError as error:
            say(f"tuiwatch: {error}")
            os._exit(error.status)
        finally:
            os._exit(1)

    output.start()
    follower = _Follower(recorder, output, child, launch.environment.get(settings.LAUNCH), began)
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
    return _end_as(status)


def _end_as(status: int) -> int:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler to restore
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status


class _Follower(threading.Thread):
    """Whatever becomes of this thread, the job and its signals go on."""

    def __init__(self, recorder: Recorder, output: OutputMetrics, child: int, launch: str | None, began: float) -> None:
        super().__init__(name="tuiwatch-recorder", daemon=True)
        self._recorder, self._output, self._child, self._launch, self._began = recorder, output, child, launch, began
        self._ended = threading.Event()
        self._exit_status: int | None = None
        self._ours: dict[int, bool] = {}
        self._highs: dict[int, int] = {}
        self.oom_killed: dict[int, Ending] = {}

    def finish(self, exit_status: int) -> None:
        self._exit_status = exit_status
        self._ended.set()
        self.join(_LAST_FRAME_WAIT_S)
        self._recorder.close()

    def run(self) -> None:
        with Collector(counters=False) as collector:
            kept_at = -_KEEP_S
            for is_last in every(_LOOK_S, self._ended):
                frame = self._narrowed(collector.sample(1.0))
                self._note_oom_kills(frame)
                if self._has_news(frame) or is_last or time.monotonic() - kept_at >= _KEEP_S - _LOOK_S / 2:
                    kept_at = time.monotonic()
                    self._recorder.add(self._with_last_states(frame) if is_last else frame)
                if self._recorder.error:
                    break
        if self._recorder.error:
            say(f"tuiwatch: {self._recorder.error}. The job goes on.")

    def _narrowed(self, frame: Frame) -> Frame:
        self._ours = {each.pid: self._ours.get(each.pid) or self._is_ours(each) for each in frame.processes}
        processes = tuple(self._by_its_status(each) for each in frame.processes if self._ours[each.pid])
        return replace(frame, processes=processes, metrics=self._output.values)

    def _by_its_status(self, process: Process) -> Process:
        """The OOM killer sends only SIGKILL, and we know how our own child ended."""
        job = process.job
        if process.pid != self._child or self._exit_status in (None, -signal.SIGKILL):
            return process
        if not (job and job.ending and job.ending.killed):
            return process
        return replace(process, job=replace(job, ending=replace(job.ending, oom_killed=False, oom_evidence=None)))

    def _note_oom_kills(self, frame: Frame) -> None:
        endings = {each.pid: each.job.ending for each in frame.processes if each.job and each.job.ending}
        self.oom_killed = {pid: ending for pid, ending in (self.oom_killed | endings).items() if ending.oom_killed}

    def _is_ours(self, process: Process) -> bool:
        if process.job and self._launch and process.job.launch == self._launch:
            return True
        pid = 0 if process.foreign else process.pid
        while pid > 1 and pid != self._child:
            pid = stat.parent if (stat := procfs.stat(pid)) else 0
        return pid == self._child

    def _has_news(self, frame: Frame) -> bool:
        earlier = self._highs
        self._highs = {each.pid: max(earlier.get(each.pid, 0), each.used_bytes or 0) for each in frame.processes}
        return self._highs != earlier

    def _with_last_states(self, frame: Frame) -> Frame:
        """A rank may have come and gone between two looks."""
        rows = {each.pid: each for each in frame.processes}
        with suppress(OSError):
            for job in read_last_states(paths.last_state_directory(), since=self._began - 1)[0]:
                if job.launch and job.launch == self._launch and not (job.pid in rows and rows[job.pid].job):
                    joined = join.join(job, (), join.indices_by_uuid(frame.gpus), None)
                    rows[job.pid] = Process(job.pid, command=job.command, rank=job.rank, job=joined)
        return replace(frame, processes=tuple(rows.values()), exit_status=self._exit_status)
