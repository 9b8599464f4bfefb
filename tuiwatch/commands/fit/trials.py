"""This module runs each trial, leaves none of its processes behind, and turns what its hooks saved into figures."""

import ctypes
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Literal, NamedTuple

import psutil

from tuiwatch.analysis.gpu_room import CONTEXT_BYTES
from tuiwatch.analysis.jobs import blame_order
from tuiwatch.analysis.oom.shortage import Shortage, latest_ooms, oom_events, outcome
from tuiwatch.cli.console import say, status_line
from tuiwatch.collect.jobs.matching import indices_by_uuid, join
from tuiwatch.commands.fit import configs
from tuiwatch.commands.fit.output import progress_words
from tuiwatch.commands.fit.results import Card, Trial, TrialConfig
from tuiwatch.commands.run.launch import HookOptions, Launch, prepare
from tuiwatch.errors import UserError
from tuiwatch.masking import mask_error, shortened
from tuiwatch.model.gpu import Gpu
from tuiwatch.model.job import SPAWNED, Allocator, Job, TrialReadings
from tuiwatch.recording.last_states import read_last_states
from tuiwatch.system import settings
from tuiwatch.units import duration, plural, size
from tuiwatch.wire.last_moments import page_path

_POLL_S = 0.02
_STRAGGLER_S = 20.0
_CLEAN_UP_S = 0.3
_GIVE_UP_S = 30.0
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# These free a job's shared memory when it dies, and then end by themselves.
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")

_LOG_TAIL_BYTES = 8192
# PyTorch's allocator never sees these failures, so only the log tells of them.
_OTHER_OOMS = ("CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED")

Waiting = Callable[[list[Job]], None]
"""This is called again and again while a trial runs, with the states of its processes."""


class TrialRun(NamedTuple):
    jobs: list[Job]
    exit_status: int | None
    """This is None if `fit` ended the trial."""
    timed_out: bool = False


def run_trial(
    launch: Launch, log: str, timeout_s: float | None, waiting: Waiting, preexec: Callable[[], None] | None = None
) -> TrialRun:
    """Run a trial, and read the states that its hooks have left. Raise OSError if it cannot start."""
    directory = launch.environment[settings.TRIAL]
    # Orphans then come to us, and not to init, so that they can be found.
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    others = set(psutil.Process().children(recursive=True))
    process = None

    def starting() -> None:
        # Should we be killed outright, the trial still ends.
        prctl(_PR_SET_PDEATHSIG, signal.SIGTERM.value, 0, 0, 0)
        if preexec:
            preexec()

    try:
        with open(log, "wb") as output:
            process = subprocess.Popen(
                launch.argv,
                executable=launch.program,
                env=launch.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=starting,
            )
        exit_status, timed_out = _wait(process, directory, timeout_s, waiting)
    finally:
        _end_all(process, others)
        for job in (jobs := read_last_states(directory)[0]):
            with suppress(OSError):
                os.unlink(page_path(job))
    return TrialRun(jobs, exit_status, timed_out)


def _wait(
    process: "subprocess.Popen[bytes]", directory: str, timeout_s: float | None, waiting: Waiting
) -> tuple[int | None, bool]:
    began, first_end, seen = time.monotonic(), None, None
    jobs: list[Job] = []
    while (status := process.poll()) is None:
        now = time.monotonic()
        # Some file systems stamp a directory only to the second.
        if (stamp := (os.stat(directory).st_mtime_ns, int(now * 4))) != seen:
            seen, jobs = stamp, read_last_states(directory)[0]
            waiting(jobs)
        stopped = [job.trial for job in jobs if job.trial and job.trial.stopped]
        stepping = [job for job in jobs if job.step and not job.ending]
        if (
            stopped
            and not stepping
            and len(stopped) >= max(each.ranks_here for each in stopped)
            and not _has_unfinished_sibling(jobs)
        ):
            return None, False
        # The other ranks of one that has failed may wait for it for ever.
        if stopped or any(job.state in ("failed", "killed") and job.rank is not None for job in jobs):
            first_end = first_end or now
            if now - first_end > _STRAGGLER_S:
                return None, False
        if timeout_s is not None and now - began > timeout_s:
            return None, True
        time.sleep(_POLL_S)
    return status, False


def _has_unfinished_sibling(jobs: list[Job]) -> bool:
    """Tell whether multiprocessing has started a rank that is still to finish, which no process group counts."""
    finished = {job.pid for job in jobs if job.ending}
    for pid in finished:
        with suppress(psutil.Error):
            rank = psutil.Process(pid)
            own, parent = rank.cmdline(), rank.parent()
            for sibling in parent.children() if parent and parent.pid != os.getpid() else ():
                words = sibling.cmdline()
                if sibling.pid not in finished and (words == own or SPAWNED in words):
                    return True
    return False


def _end_all(process: "subprocess.Popen[bytes] | None", others: set[psutil.Process]) -> None:
    """Kill the trial's processes and wait until they are gone, so that the next trial finds the memory free."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT})
    began = time.monotonic()
    try:
        while (
            left := set(psutil.Process().children(recursive=True)) - others
        ) and time.monotonic() - began < _GIVE_UP_S:
            for child in left:
                with suppress(psutil.Error, ChildProcessError):
                    if time.monotonic() - began > _CLEAN_UP_S or not _is_cleaner(child):
                        child.kill()
                    if process and child.pid == process.pid:
                        process.poll()
                    else:
                        os.waitpid(child.pid, os.WNOHANG)
            time.sleep(_POLL_S / 2)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _is_cleaner(child: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any(name in word for word in child.cmdline() for name in _CLEANERS)
    return False


def trial_of(config: TrialConfig, ran: TrialRun, log: str, gpus: Sequence[Gpu], timeout_s: float | None) -> Trial:
    jobs = [join(job, (), indices_by_uuid(gpus), None) for job in ran.jobs]
    used = [(job, device) for job in jobs for device in job.devices if device.peak_reserved_bytes or device.ooms]
    status, reason = _status_and_reason(ran, bool(used), _log_tail(log), timeout_s)
    if not used:
        return Trial(config, status, log, reason)
    job, device = max(used, key=lambda pair: _severity(pair[1], gpus, status == "oom"))
    readings = job.trial or TrialReadings()
    outside_bytes = device.outside_bytes
    return Trial(
        config,
        status,
        log,
        reason,
        ranks=len({id(each) for each, _ in used}),
        rank=job.rank,
        steps=job.step,
        step_s=job.pace.step_s if job.pace else None,
        start_bytes=readings.start_bytes,
        loaded_bytes=readings.loaded_bytes,
        parameters=sum(model.parameters for model in job.models) if job.models else None,
        trainable_parameters=sum(model.trainable_parameters for model in job.models) if job.models else None,
        stages=tuple(stage for stage in job.stages if stage.device == device.device),
        peak_allocated_bytes=device.peak_allocated_bytes,
        peak_reserved_bytes=max(each.peak_reserved_bytes for _, each in used),
        peak_used_bytes=None if outside_bytes is None else device.peak_reserved_bytes + outside_bytes,
        overhead_bytes=_overhead_bytes(device, gpus),
        cap_bytes=device.cap_bytes or device.total_bytes,
        needed_bytes=device.needed_bytes,
        in_pieces_bytes=_in_pieces_bytes(job, device) if status == "oom" else 0,
        varying=job if status == "ok" and readings.stopped and job.batches and job.batches.varies else None,
    )


def _in_pieces_bytes(job: Job, device: Allocator) -> int:
    event = latest_ooms(job).get(device.device)
    return Shortage(job, event, event.oom).in_pieces if event and event.oom and not job.expandable_segments else 0


def _severity(device: Allocator, gpus: Sequence[Gpu], by_oom: bool) -> tuple[bool, int]:
    return by_oom and device.ooms > 0, device.needed_bytes + _overhead_bytes(device, gpus)


def _overhead_bytes(device: Allocator, gpus: Sequence[Gpu]) -> int:
    gpu = next((gpu for gpu in gpus if gpu.index == device.gpu_index and not gpu.instances), None)
    kept_bytes = (
        gpu.memory_total_bytes - device.total_bytes if gpu and gpu.memory_total_bytes and device.total_bytes else 0
    )
    return max(0, kept_bytes) + (CONTEXT_BYTES if device.outside_bytes is None else device.outside_bytes)


def _status_and_reason(
    ran: TrialRun, used_gpu: bool, tail: str, timeout_s: float | None
) -> tuple[Literal["ok", "oom", "failed"], str | None]:
    endings = (job.ending for job in sorted(ran.jobs, key=blame_order) if job.ending)
    # The log says more about an exit than its status does.
    errors = [each.error for each in endings if each.error and each.error_type != "SystemExit"]
    for job in ran.jobs:
        ooms, stopped = oom_events(job), job.trial and job.trial.stopped
        stuck = ooms and ran.exit_status != 0 and job.step == ooms[-1].step
        if ooms and not stopped and (stuck or outcome(job, ooms[-1]) != "caught"):
            stage = f" in {ooms[-1].stage}" if ooms[-1].stage else ""
            return "oom", f"out of memory{stage}" + (f", asking for {size(asked)}" if (asked := ooms[-1].bytes) else "")
    if ran.timed_out:
        return "failed", f"timed out after {duration(timeout_s)}"
    if errors or ran.exit_status:
        if named := next((text for text in _OTHER_OOMS if text in tail), None):
            return "oom", named
        return "failed", errors[0] if errors else mask_error(_exit_words(ran.exit_status or 0, tail))
    if fault := next((job.hook_fault for job in ran.jobs if job.hook_fault), None):
        return "failed", f"the hook turned itself off: {fault}"
    if not used_gpu:
        return "failed", "it put nothing on a GPU through PyTorch"
    if any(job.devices and job.step and not job.ending for job in ran.jobs) and ran.exit_status is None:
        return "failed", "not every rank finished its steps"
    if caught := sum(device.ooms for job in ran.jobs for device in job.devices):
        return "oom", f"it caught {plural(caught, 'OOM')}, and may have skipped work"
    if any(job.trial and job.trial.idle_optimizers for job in ran.jobs):
        return "ok", "an optimizer never stepped, so its state is missing; try more --steps"
    return "ok", None


def _exit_words(status: int, tail: str) -> str:
    if status < 0:
        return f"killed by a signal: {signal.strsignal(-status) or -status}"
    last = next((line.strip() for line in reversed(tail.splitlines()) if any(map(str.isalpha, line))), "")
    return f"exit status {status}" + (f": {shortened(last, 200)}" if last else "")


def _log_tail(log: str) -> str:
    try:
        with open(log, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _LOG_TAIL_BYTES))
            return file.read().decode("utf-8", "replace")
    except OSError:
        return ""


class FitRequest(NamedTuple):
    """A `FitRequest` holds the command's options, as they were given."""

    command: Sequence[str]
    variables: Sequence[str]
    sets: Sequence[str]
    configs_path: str | None
    largest: str
    cards: tuple[Card, ...]
    steps: int
    """This is the number of optimizer steps to run, or 0 to let the command finish."""
    timeout_s: float | None
    reserve_bytes: int | None
    overhead_bytes: int | None
    force: bool
    logs: str | None
    simulated_gpus: int = 0
    """This is 0 unless the trials are simulated."""
    side_effects: bool = False


class TrialRunner:
    def __init__(
        self, request: FitRequest, template: configs.Template, gpus: Sequence[Gpu], reserve_bytes: int
    ) -> None:
        self._request, self._template, self._gpus = request, template, gpus
        self._options, self._timeout_s = HookOptions(reserve_bytes), request.timeout_s
        self._count = 0
        self.place = ""

    @cached_property
    def logs(self) -> str:
        try:
            if folder := self._request.logs:
                os.makedirs(folder, exist_ok=True)
            return os.path.abspath(tempfile.mkdtemp(prefix="fit-" if folder else "tuiwatch.fit-", dir=folder))
        except OSError as error:
            raise UserError(f"cannot make a folder for the logs in {error.filename}: {error.strerror}.") from None

    def launch(self, config: TrialConfig) -> Launch:
        filled = self._template.filled(config)
        environment = settings.inherited_environment() | dict(filled.variables)
        environment.pop(settings.DISABLE, None)
        try:
            launch = prepare(filled.command, self._options, environment)
        except UserError as error:
            raise UserError(str(error)) from None
        if launch.warning:
            raise UserError(launch.warning)
        return launch

    def run(self, config: TrialConfig, card: Card | None, cap_bytes: int | None) -> Trial:
        self._count += 1
        launch, log = self.launch(config), os.path.join(self.logs, f"{self._count}.log")
        title, began = f"[{self.place}] {config}" + (f", capped as on {card.name}" if card else ""), time.monotonic()
        with tempfile.TemporaryDirectory(prefix="tuiwatch.trial-") as directory, status_line() as show:
            variables = {settings.TRIAL: directory, settings.TRIAL_STEPS: str(self._request.steps)}
            launch = launch._replace(
                environment=launch.environment | variables | {settings.TRIAL_CAP: str(cap_bytes or "")}
            )

            def waiting(jobs: Sequence[Job]) -> None:
                steps = max((job.step or 0 for job in jobs), default=0)
                show(f"{title}: {duration(time.monotonic() - began)}, step {steps}")

            try:
                trial = self.measure(config, card, launch, log, waiting)
            except OSError as error:
                trial = Trial(config, "failed", log, f"it could not start: {error.strerror}")
        if self._request.overhead_bytes is not None and trial.overhead_bytes is not None:
            allowance_bytes = trial.simulation.allowance_bytes if trial.simulation else 0
            trial = replace(trial, overhead_bytes=self._request.overhead_bytes + allowance_bytes)
        say(f"{title}: {progress_words(trial)}")
        return trial

    def measure(self, config: TrialConfig, card: Card | None, launch: Launch, log: str, waiting: Waiting) -> Trial:
        ran = run_trial(launch, log, self._timeout_s, waiting)
        return trial_of(config, ran, log, self._gpus, self._timeout_s)
