"""This module runs a job as a child, for `run --record` or `--notify`, and samples it from its start to its end.

Only a parent learns a job's exit status. And Slurm and Docker kill whatever outlives the process that they started, so
the recording and the last alert must be done before that process ends.
"""

import os
import resource
import signal
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from tuiwatch.cli.console import say
from tuiwatch.collect.collector import Collector
from tuiwatch.collect.jobs import matching
from tuiwatch.commands.record.recorder import Recorder, say_failure
from tuiwatch.commands.run.launch import Launch, execute
from tuiwatch.commands.run.side_processes import ALL_SIGNALS, JobSignals, Metric, OutputMetrics, raise_unhandled
from tuiwatch.errors import UserError
from tuiwatch.masking import mask_command
from tuiwatch.model.ending import Ending
from tuiwatch.model.frame import Frame, Process
from tuiwatch.model.job import Job
from tuiwatch.model.recording import Header
from tuiwatch.recording.last_states import read_last_states
from tuiwatch.render.words import ending_words
from tuiwatch.system import cgroups, paths, procfs, settings
from tuiwatch.system.files import write_whole
from tuiwatch.system.sampling import every
from tuiwatch.wire.codec import WireError
from tuiwatch.wire.jobs import message, read_last_state

if TYPE_CHECKING:
    from tuiwatch.alerts.delivery import AlertSettings
    from tuiwatch.alerts.events import JobAlerts


# The driver keeps no peak, so it is asked more often than frames are kept.
_SAMPLE_S, _KEEP_S = 0.2, 1.0
_KILL_COUNTS_KEPT = 4
_LAST_FRAME_WAIT_S = 5.0


class JobSampler(threading.Thread):
    """This thread samples the job for its recording and alerts. If it fails, the job and its signals go on."""

    def __init__(
        self,
        recorder: Recorder | None,
        alerts: "JobAlerts | None",
        output: OutputMetrics,
        child: int,
        launch: str | None,
        began: float,
    ) -> None:
        super().__init__(name="tuiwatch-follower", daemon=True)
        self._recorder, self._output, self._child, self._launch, self._began = recorder, output, child, launch, began
        self._alerts = alerts
        self._ended = threading.Event()
        self._exit_status: int | None = None
        self._ours: dict[int, bool] = {}
        self._peaks: dict[int, int] = {}
        self.oom_killed: dict[int, Job] = {}
        self._kill_counter = cgroups.oom_counter(os.getpid()) or cgroups.VMSTAT
        self._kill_counts = deque([cgroups.oom_kills(self._kill_counter)], _KILL_COUNTS_KEPT)

    def finish(self, exit_status: int) -> None:
        self._exit_status = exit_status
        self._ended.set()
        self.join(_LAST_FRAME_WAIT_S)
        if self._recorder:
            self._recorder.close()

    def saw_an_oom_kill(self) -> bool:
        """Tell whether the OOM killer struck in the last few frames. For a job with no hook, no more can be known."""
        before, now = self._kill_counts[0], cgroups.oom_kills(self._kill_counter)
        return before is not None and now is not None and now > before

    def run(self) -> None:
        with Collector(counters=False) as collector:
            kept_at = -_KEEP_S
            for is_last in every(_SAMPLE_S if self._recorder else _KEEP_S, self._ended):
                frame = self._only_ours(collector.sample(1.0))
                self._note_oom_kills(frame)
                if self._peaks_changed(frame) or is_last or time.monotonic() - kept_at >= _KEEP_S - _SAMPLE_S / 2:
                    kept_at = time.monotonic()
                    self._keep(self._with_last_states(frame) if is_last else frame)
                if self._recorder and self._recorder.error and not self._alerts:
                    break

    def _keep(self, frame: Frame) -> None:
        if self._alerts:
            self._kill_counts.append(cgroups.oom_kills(self._kill_counter))
            self._alerts.add(frame)
        if self._recorder and not self._recorder.error:
            self._recorder.add(frame)
            if self._recorder.error:
                say(f"tuiwatch: {self._recorder.error}. The job goes on.")

    def _only_ours(self, frame: Frame) -> Frame:
        self._ours = {each.pid: self._ours.get(each.pid) or self._is_ours(each) for each in frame.processes}
        processes = tuple(self._with_true_ending(each) for each in frame.processes if self._ours[each.pid])
        return replace(frame, processes=processes, metrics=self._output.values)

    def _with_true_ending(self, process: Process) -> Process:
        """Give our own child the ending that only its parent can know."""
        job, status = process.job, self._exit_status
        if process.pid != self._child or status is None or not (job and job.ending):
            return process
        return replace(process, job=replace(job, ending=job.ending.as_reaped(status)))

    def _note_oom_kills(self, frame: Frame) -> None:
        jobs = self.oom_killed | {each.pid: each.job for each in frame.processes if each.job and each.job.ending}
        self.oom_killed = {pid: job for pid, job in jobs.items() if job.ending and job.ending.oom_killed}

    def _is_ours(self, process: Process) -> bool:
        if process.job and self._launch and process.job.launch == self._launch:
            return True
        pid = 0 if process.foreign else process.pid
        while pid > 1 and pid != self._child:
            pid = stat.parent if (stat := procfs.stat(pid)) else 0
        return pid == self._child

    def _peaks_changed(self, frame: Frame) -> bool:
        earlier = self._peaks
        self._peaks = {each.pid: max(earlier.get(each.pid, 0), each.used_bytes or 0) for each in frame.processes}
        return self._peaks != earlier

    def _with_last_states(self, frame: Frame) -> Frame:
        """Add the ranks that came and went between two samples, from their last states."""
        rows = {each.pid: each for each in frame.processes}
        with suppress(OSError):
            for job in read_last_states(paths.last_state_directory(), since=self._began - 1)[0]:
                if job.launch and job.launch == self._launch and not (job.pid in rows and rows[job.pid].job):
                    joined = matching.join(job, (), matching.indices_by_uuid(frame.gpus), None)
                    rows[job.pid] = Process(job.pid, command=job.command, rank=job.rank, job=joined)
        return replace(frame, processes=tuple(rows.values()), exit_status=self._exit_status)


def run_as_child(
    launch: Launch, directory: str | None, metrics: Sequence[Metric], alert_settings: "AlertSettings | None"
) -> int:
    command = mask_command(launch.argv)
    recorder = None if directory is None else Recorder(directory, Header(os.uname().nodename, command))
    alerts = _alerts(alert_settings, command) if alert_settings else None
    output = OutputMetrics(metrics)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ALL_SIGNALS)
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    began, (gate, opener) = time.time(), os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.close(opener)
            os.read(gate, 1)  # The job starts once its signals and its output are looked after.
            signal.signal(signal.SIGCHLD, on_child)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            output.in_job()
            execute(launch._replace(environment=launch.environment | {settings.RECORDED: "1"}) if recorder else launch)
        except UserError as error:
            say(f"tuiwatch: {error}")
            os._exit(error.status)
        finally:
            os._exit(1)

    signals, start_ticks = JobSignals(child), stat.start_ticks if (stat := procfs.stat(child)) else None
    output.start()
    os.close(opener)
    sampler = JobSampler(recorder, alerts, output, child, launch.environment.get(settings.LAUNCH), began)
    sampler.start()
    status = signals.pass_on_until_exit(output.resize)
    output.finish()
    sampler.finish(status)
    _save_ending(child, start_ticks, status, sampler.oom_killed.get(child))
    for pid, job in sampler.oom_killed.items():
        say(f"tuiwatch: PID {pid} {ending_words(job)}")
    for name, text in output.doubts.items():
        say(f"tuiwatch: --metric {name} took {text!r}, which is not a plain number, and left it out.")
    for name in (name for name, _ in metrics if name not in output.values and name not in output.doubts):
        say(f"tuiwatch: no line of the job's output gave a number for --metric {name}.")
    if alerts:
        alerts.end(child, status, oom_kill=status == -signal.SIGKILL and sampler.saw_an_oom_kill())
    return _end_as(status)


def _save_ending(pid: int, start_ticks: int | None, exit_code: int, oom_killed: Job | None) -> None:
    """Add what only a parent can know to the job's last state: a SIGKILL, or an exit from native code."""
    with suppress(OSError, WireError):
        if path := paths.last_state_of(pid, start_ticks):
            job = read_last_state(path)
            ending = (oom_killed or job).ending or Ending(time.time(), killed=True)
            if (reaped := ending.as_reaped(exit_code)) != job.ending and not job.hook_fault:
                write_whole(path, message(replace(job, ending=reaped)), sync=False)


def _alerts(alert_settings: "AlertSettings", command: tuple[str, ...]) -> "JobAlerts":
    from tuiwatch.alerts.delivery import Delivery
    from tuiwatch.alerts.events import JobAlerts

    return JobAlerts(Delivery(alert_settings, say_failure), command)


def _end_as(status: int) -> int:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        raise_unhandled(-status)
    return status if status >= 0 else 128 - status
