"""This module asks a hooked job why it needs its memory, or where its threads are.

The functions ask a job on this machine. An `Asker` runs `tuiwatch why` or `stacks`, here or over ssh, so that their
heavy work and their waits stay out of the monitor.
"""

import io
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from tuiwatch.analysis.launches import by_job
from tuiwatch.analysis.peak import with_job_peaks
from tuiwatch.collect.host_names import failure_reason, ssh_command, tuiwatch_command
from tuiwatch.collect.jobs.sockets import GREETING_S, HookConnection, HookSockets, connect_to
from tuiwatch.commands.why.explanation import devices_of
from tuiwatch.commands.why.snapshot_file import LARGEST_BYTES, SnapshotUnreadable, explain_safely
from tuiwatch.errors import FAILED, UserError
from tuiwatch.model.frame import Process
from tuiwatch.model.holders import DeviceWhy, SourceLine, ThreadStack, Trace, Why
from tuiwatch.model.job import Job
from tuiwatch.render.words import short_command
from tuiwatch.system import paths, procfs
from tuiwatch.units import exact_count
from tuiwatch.wire.codec import MESSAGE_LIMIT_BYTES, WireError
from tuiwatch.wire.jobs import Reply, read_last_state, reply_in, request_line

_TRACE_SILENCE_S, _STACKS_SILENCE_S, _TURN_S = 8.0, 3.0, 8.0
_NONE_RUNS = "No hooked job is running. For one that has ended, run: tuiwatch report."
# With -m, files in the current directory could stand in for modules.
_MAIN = "import sys; sys.path[:] = filter(None, sys.path); from tuiwatch.cli.main import main; sys.exit(main())"

Cancel = Callable[[], None]


class _Busy(Exception):
    pass


def only_hooked_pid(wanted: str = "a PID, or a snapshot file") -> int:
    """Return the PID of the only job, or of its lowest rank. If there is not just one, ask for what is `wanted`."""
    with closing(HookSockets()) as hooks:
        hooks.connect()
        found = hooks.read(time.monotonic() + GREETING_S)
    processes = (replace(each.job or _silent_job(pid), pid=pid) for pid, each in found.items() if not each.gone)
    # A job that has just answered is alive, so its time is now.
    jobs = by_job(replace(each, time=time.time()) for each in processes)
    mains = [min(job, key=lambda each: (each.rank is None, each.rank, not each.step, each.is_helper)) for job in jobs]
    mains = [each for each in mains if not each.is_helper] or mains
    if len(mains) == 1:
        return mains[0].pid
    lines = (f"\n  {each.pid}  {short_command(Process(each.pid, command=each.command), 68)}" for each in mains[:32])
    raise UserError(f"give {wanted}. " + (f"These jobs are hooked:{''.join(lines)}" if mains else _NONE_RUNS))


def _silent_job(pid: int) -> Job:
    """Return what a hook that does not answer has saved, which tells whose rank or helper its process is."""
    with suppress(OSError, WireError):
        if (stat := procfs.stat(pid)) and (path := paths.last_state_of(pid, stat.start_ticks)):
            return read_last_state(path)
    return Job(pid, 0, 0)


def why_of_job(pid: int, stage: str | None, tell: Callable[[str], None]) -> Why:
    """Trace a job, and explain its memory. Leaving this function in any way ends the trace."""
    deadline = time.monotonic() + _TURN_S
    while True:
        try:
            with closing(_connected(pid)) as link:
                job, trace, pickled = _trace(pid, link, stage, tell)
            return with_job_peaks(_explained(pid, job, trace, pickled), job)
        except _Busy as reason:
            if time.monotonic() > deadline:
                raise UserError(f"PID {pid} cannot be traced now: {reason}.", FAILED) from None
            tell("Waiting for another viewer's trace to end…")
            time.sleep(0.2)
        except TimeoutError:
            reason_text = "It may be stopped, or stuck in a call that keeps Python's lock"
            raise UserError(f"the hook of PID {pid} does not answer. {reason_text}.", FAILED) from None
        except (WireError, SnapshotUnreadable) as error:
            raise UserError(f"the answer of PID {pid} cannot be read: {error}.", FAILED) from None
        except OSError:
            raise UserError(
                f"PID {pid} ended before it could answer, or its hook did. See: tuiwatch report --pid {pid}", FAILED
            ) from None


def stacks_of_job(pid: int) -> tuple[tuple[ThreadStack, ...], str]:
    """Return a job's threads, and the reason to give if there are none."""
    if (link := connect_to(pid)) is None:
        return (), "it has no hook, or it is another user's"
    with suppress(OSError, WireError), closing(link):
        if stacks := next(link.ask(request_line(None, "stacks"), _STACKS_SILENCE_S)).stacks:
            return stacks[0].threads, "it has no Python thread"
    return (), "its hook does not answer"


def _connected(pid: int) -> HookConnection:
    if link := connect_to(pid):
        return link
    if procfs.is_gone(pid):
        raise UserError(f"there is no process {pid}. For a job that has ended: tuiwatch report --pid {pid}")
    raise UserError(
        f"PID {pid} has no running hook, or it is another user's. To hook a job, start it with: tuiwatch run COMMAND"
    )


def _trace(pid: int, link: HookConnection, stage: str | None, tell: Callable[[str], None]) -> tuple[Job, Trace, bytes]:
    replies = link.ask(request_line(stage), _TRACE_SILENCE_S)
    while (reply := next(replies)).trace is None:
        if reply.is_busy:
            raise _Busy(reply.refusal)
        if reply.refusal:
            raise UserError(f"PID {pid} cannot be traced: {reply.refusal}.", FAILED)
        if reply.status:
            tell(reply.status)
    if not 0 <= reply.snapshot_bytes <= LARGEST_BYTES:
        raise WireError("its snapshot is too large")
    assert link.job
    return link.job, reply.trace, link.read_snapshot(reply.snapshot_bytes, _TRACE_SILENCE_S)


def _explained(pid: int, job: Job, trace: Trace, pickled: bytes) -> Why:
    texts = {(each.file, each.line): each.code for each in trace.sources}

    def source(file: str, line: int, function: str) -> SourceLine:
        return SourceLine(trace.cells.get(file, file), line, function, texts.get((file, line), ""))

    def explain(snapshot: dict[str, Any]) -> Why:
        return Why("", tuple(devices_of(snapshot, source, trace)))

    traced = explain_safely(io.BytesIO(pickled), len(pickled), explain).devices if pickled else ()
    devices = {each.device: each for each in traced}
    for holders in trace.holders:
        devices[holders.device] = replace(devices.get(holders.device) or DeviceWhy(holders.device), holders=holders)
    for name, device in devices.items():
        if (counted := job.device(name)) and not trace.has_older_lines:
            parts = {part: getattr(counted, part) for part in ("parameter_bytes", "buffer_bytes", "optimizer_bytes")}
            devices[name] = replace(device, **parts)
    notes = [*trace.notes] if devices else ["The job has nothing on a GPU."]
    if trace.most_events and any(each.events >= trace.most_events for each in traced):
        notes.append(
            f"Only the last {exact_count(trace.most_events)} events were kept, and the peak is the highest in those."
        )
    return Why(trace.subject, tuple(devices.values()), pid, trace.cost, tuple(notes))


class Asker(NamedTuple):
    """An `Asker` asks in a process of its own, on this machine unless it has a `target`."""

    target: str | None = None
    ssh: Sequence[str] = ()
    remote: str | None = None

    def why(self, pid: int, on_reply: Callable[[Reply], None], stage: str | None = None) -> Cancel:
        # The stage is in hex, since a remote login shell may be csh, for which not everything can be quoted.
        return self._run(["why", str(pid), f"--stream={(stage or '').encode(errors='replace').hex()}"], on_reply)

    def stacks(self, pids: Sequence[int], on_reply: Callable[[Reply], None]) -> Cancel:
        return self._run(["stacks", "--stream", *map(str, pids)], on_reply)

    def _run(self, words: list[str], on_reply: Callable[[Reply], None]) -> Cancel:
        if self.target is None:
            return _start([sys.executable, "-c", _MAIN, *words], on_reply, None)
        command = ssh_command(self.ssh, self.target, tuiwatch_command(self.remote, " ".join(words)))
        return _start(command, on_reply, self.remote)


def _start(command: Sequence[str], on_reply: Callable[[Reply], None], remote: str | None) -> Cancel:
    """Run a command and pass on its replies, of which the last has no status. Return what cancels it."""
    cancelled = threading.Event()
    running: list[subprocess.Popen[bytes]] = []

    def follow() -> None:
        try:
            last = _replies(command, running, cancelled, on_reply, remote)
        except (OSError, WireError) as error:
            last = Reply(refusal=f"the answer cannot be read: {error}.")
        on_reply(last)

    def cancel() -> None:
        cancelled.set()
        for process in running:
            with suppress(OSError):
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGTERM)

    threading.Thread(target=follow, name="tuiwatch-why", daemon=True).start()
    return cancel


def _replies(
    command: Sequence[str],
    running: list["subprocess.Popen[bytes]"],
    cancelled: threading.Event,
    on_status: Callable[[Reply], None],
    remote: str | None,
) -> Reply:
    env = {**os.environ, "SSH_ASKPASS_REQUIRE": "never"}
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, start_new_session=True, env=env
        ) as process,
    ):
        running.append(process)
        assert process.stdout
        while not cancelled.is_set() and (line := process.stdout.readline(MESSAGE_LIMIT_BYTES)):
            if (reply := reply_in(line)) and not reply.status:
                return reply
            if reply:
                on_status(reply)
        errors.seek(0)
        return Reply(refusal=failure_reason(errors.read(1 << 16), remote) or "no answer came.")
