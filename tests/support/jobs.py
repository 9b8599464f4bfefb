"""Real jobs that stop where a test wants to look at them."""

import json
import random
import select
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from support.commands import eventually
from tuiwatch.collect.jobs.sockets import HookSockets
from tuiwatch.system import paths
from tuiwatch.wire.jobs import JobReader, reply_in, request_line

PRELUDE = """\
import json, sys, time
MIB, GIB = 1 << 20, 1 << 30
def pause(**values):
    print("paused " + json.dumps(values), flush=True)
    sys.stdin.readline()
"""


class Script:
    """A Python job. Its source may call `pause(**values)`, which waits for the test."""

    def __init__(self, source, env, directory, spawn, launcher=(sys.executable,), arguments=()):
        self.path = Path(tempfile.mkdtemp(dir=directory)) / "job.py"
        # The simulator can abort a script that exits straight after backward().
        self.path.write_text(PRELUDE + textwrap.dedent(source) + "\ntime.sleep(0.1)\n")
        self._errors = self.path.with_suffix(".err")
        with self._errors.open("w") as errors:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            self.process = spawn([*launcher, self.path, *arguments], env=env, bufsize=0, cwd=self.path.parent, **pipes)
        self.pid = self.process.pid
        self._paused = False

    @property
    def stderr(self):
        return self._errors.read_text()

    def next(self, timeout=180):
        """Run to the next `pause`, and return its values."""
        if self._paused:
            self.process.stdin.write(b"\n")
        while select.select([self.process.stdout], [], [], timeout)[0] and (line := self.process.stdout.readline()):
            if line.startswith(b"paused "):
                self._paused = True
                return json.loads(line[len(b"paused ") :])
        raise AssertionError(f"the job did not pause:\n{self.stderr}")

    def finish(self, status=0):
        """Run to the end, and return what the job printed since its last pause."""
        output, _ = self.process.communicate(timeout=180)
        assert self.process.returncode == status, self.stderr
        return output.decode()

    def job(self, condition=lambda job: True):
        """What the hook's socket says, once that meets `condition`."""
        return eventually(lambda: (job := read_job(self.pid)) and condition(job) and job)

    def searched_oom(self):
        """The facts of the job's last OOM, once the search for its variables is over."""

        def last():
            ooms = [each.oom for each in self.job().events if each.oom]
            return ooms and not ooms[-1].holders_pending and ooms[-1]

        return eventually(last, timeout=90)


def hook_sockets():
    return [path for directory in paths.socket_directories() for path in paths.sockets_in(directory)]


def read_job(pid):
    for link in filter(None, map(paths.connect, hook_sockets())):
        with link:
            reader = JobReader()
            link.settimeout(30)
            while paths.peer(link)[0] == pid and (data := link.recv(1 << 20)):
                reader.feed(data)
                if reader.job:
                    return reader.job
    return None


@contextmanager
def viewer(comes_and_goes=None):
    """Reads the hooks as the monitor does, and lists what it saw. With a seed, it hangs up and returns at random."""
    done, seen, chance = threading.Event(), [], random.Random(comes_and_goes)

    def follow():
        hooks = HookSockets()
        while not done.wait(0.1):
            hooks.connect()
            seen.extend(hook.job for hook in hooks.read(time.monotonic() + 1).values() if hook.job)
            if comes_and_goes is not None and chance.random() < 0.3:
                hooks.close()
                hooks = HookSockets()
                done.wait(chance.random())
        hooks.close()

    (thread := threading.Thread(target=follow)).start()
    try:
        yield seen
    finally:
        done.set()
        thread.join()


@contextmanager
def asking_why(seed=0):
    """Asks every hook for layers and why, with and without a stage, and often hangs up early. Lists the replies."""
    done, replies, chance = threading.Event(), [], random.Random(seed)

    def ask(link):
        link.settimeout(0.05)
        link.sendall(request_line(chance.choice([None, None, None, "forward", "backward", "eval"])))
        deadline, data = time.monotonic() + chance.choice([0.05, 0.3, 1, 4]), b""
        while time.monotonic() < deadline and not done.is_set():
            with suppress(TimeoutError):
                if not (more := link.recv(1 << 20)):
                    break
                data += more
            for reply in filter(None, map(reply_in, data.split(b"\n")[:-1])):
                if not reply.status:
                    return replies.append(reply)
        return None

    def ask_for_layers(link):
        link.settimeout(0.5)
        link.sendall(request_line(None, "layers"))
        with link.makefile("rb") as lines:
            any(done.is_set() or reply_in(line) for line in lines if line.endswith(b"\n"))

    def follow():
        while not done.wait(0.01):
            for link in filter(None, map(paths.connect, hook_sockets())):
                with link, suppress(OSError):
                    ask_for_layers(link)
            for link in filter(None, map(paths.connect, hook_sockets())):
                with link, suppress(OSError):
                    ask(link)

    (thread := threading.Thread(target=follow)).start()
    try:
        yield replies
    finally:
        done.set()
        thread.join()
    assert [each.refusal for each in replies if each.refusal and not each.is_busy] == []
