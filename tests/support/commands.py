"""The installed command, and waiting for a condition."""

import json
import subprocess
import sys
import time
from pathlib import Path

TUIWATCH = str(Path(sys.executable).with_name("tuiwatch"))
MIB = 1 << 20
GIB = 1 << 30


def tuiwatch(*arguments, env=None, timeout=180, **options):
    command = [TUIWATCH, *map(str, arguments)]
    options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout, check=False, **options)


def snapshot(env=None, *arguments):
    result = tuiwatch("snapshot", "--json", *arguments, env=env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def eventually(probe, timeout=30):
    """The first true result of `probe`."""
    deadline = time.monotonic() + timeout
    while not (result := probe()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout} s"
        time.sleep(0.05)
    return result
