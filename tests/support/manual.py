"""A page of the manual, followed as its reader would: each command is typed into a shell and gives what is shown."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import psutil

from support.commands import eventually
from support.terminal import Terminal
from tuiwatch.cli.main import COMMANDS, parser_for

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md")), ROOT / "tests/gpusim/README.md"]
GUIDES = sorted(ROOT.glob("docs/*.md"))

_NUMBER = r"\d+(?:[.,]\d+)*"
_SIZE_TOLERANCE = 0.03


class Command(NamedTuple):
    line: str
    shown: list[str]


def blocks(page, *kinds):
    return re.findall(rf"(?ms)^```({'|'.join(kinds)})\n(.*?)^```", page.read_text())


def commands(page):
    """Each line of an `sh` block is a command. In a `console` block, one follows each `$ `, and then its output."""
    found = []
    for kind, block in blocks(page, "sh", "console"):
        for line in block.replace("\\\n", "").splitlines():
            if kind == "console" and not line.startswith("$ "):
                found[-1].shown.append(line)
            elif line.strip() and not line.startswith("#"):
                found.append(Command(line.removeprefix("$ "), []))
    return found


def _steady(text):
    """Times, rules and bars vary from run to run, and so does the space between columns."""
    times = rf"(?:{_NUMBER}(?:[mµu]?s|m|h|d))+\b"
    return " ".join(re.sub(rf"{times}|[\u2500-\u25ff\u2800-\u28ff·]+", " ", text).split())


def missing(shown, output):
    """The parts of the lines shown that the output lacks, in order.

    `...` or `…` stands for anything. A size in GiB or MiB must be within 3%, and any other number matches every number.
    """
    rest, absent = _steady(output.replace("…", " ")), []
    for part in filter(None, (_steady(part) for line in shown for part in re.split(r"\.\.\.|…", line))):
        pattern = f"({_NUMBER})".join(map(re.escape, re.split(_NUMBER, part)))
        numbers = re.findall(rf"({_NUMBER})( [GM]iB)?", part)
        matches = (each for each in re.finditer(pattern, rest) if all(map(_agrees, numbers, each.groups())))
        if match := next(matches, None):
            rest = rest[match.end() :]
        else:
            absent.append(part)
    return absent


def _agrees(shown, given):
    number, unit = shown
    if not unit:
        return True
    wanted, real = (float(each.replace(",", "")) for each in (number, given))
    return abs(real - wanted) <= _SIZE_TOLERANCE * wanted


class Reader:
    """`with Reader(page, folder, machine) as reader:` kills at its end whatever it started that still runs.

    Each method takes the page's first command that holds the given text and has not been taken. It runs in `folder`,
    which has a copy of `examples/`. `env` may be changed at any time. `pytest -s` prints what each command gives.
    """

    def __init__(self, page, folder, machine=None):
        self.page, self.folder, self.machine = page, folder, machine
        self.left, self._scripts = commands(page), [block for _, block in blocks(page, "python")]
        self.env = (machine.env(cuda=True) if machine else dict(os.environ)) | {"LANG": "C.UTF-8"}
        self.env |= {"VIRTUAL_ENV": str(BIN.parent), "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
        # The same figures then hold for PyTorch 2.14, which always keeps cuBLAS's workspaces, and for later ones.
        self.env |= {"TORCH_CUBLAS_WORKSPACE_CACHE": "1", "PYTHONUNBUFFERED": "1"}
        self._started, self._numbers = [], count()
        shutil.copytree(ROOT / "examples", folder / "examples")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            _kill_with_descendants(process)

    def check_all_was_tried(self):
        assert not (self.left or self._scripts), f"nothing tried these: {self.left or self._scripts}"

    def run_until_shown(self, text):
        """Run a command again until it gives what is shown, for output that needs a job to have got somewhere."""
        line, shown = self.take(text)
        outputs = []

        def is_shown():
            outputs.append(self.output_of(line))
            return not missing(shown, outputs[-1])

        try:
            eventually(is_shown, timeout=120)
        finally:
            print(f"$ {line}", *outputs[-1:], sep="\n")
        return outputs[-1]

    def take(self, text):
        """Take a command, for the test to try in a way of its own."""
        command = next((each for each in self.left if text in each.line), None)
        assert command, f"{self.page.name} has no further command with {text!r}"
        self.left.remove(command)
        return command

    def script(self, text):
        """Take a block of Python, and return its source for the test to run."""
        source = next(each for each in self._scripts if text in each)
        self._scripts.remove(source)
        return source

    def shell(self, line, env=None):
        """Start a line that need not be on the page. The process's `output()` is all that it has printed."""
        log = self.folder.with_name(f"{self.folder.name}-{next(self._numbers)}.log")
        with log.open("w") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            process = subprocess.Popen(
                ["bash", "-c", line], env=env or self.env, cwd=self.folder, start_new_session=True, **streams
            )
        process.output = log.read_text
        self._started.append(process)
        return process

    def output_of(self, line):
        """Run a line that need not be on the page. It must succeed, and its output is returned."""
        process = self.shell(line)
        assert process.wait(600) == 0, process.output()
        return process.output()

    def run(self, text, status=0, swap=None, env=None):
        """Run a command to its end, and return its output. `swap` maps words of it, such as a PID, to those of now."""
        command = self.take(text)
        process = self.shell(_swapped(command.line, swap), env)
        ended = process.wait(600)
        print(f"$ {command.line}\n{process.output()}")
        assert (ended, missing(command.shown, process.output())) == (status, []), process.output()
        return process.output()

    def start(self, text, until=None, swap=None):
        """Start a command, and return its process once it has printed what is shown, or else `until`."""
        command = self.take(text)
        process, wanted = self.shell(_swapped(command.line, swap)), [until] if until else command.shown
        try:
            eventually(lambda: not missing(wanted, process.output()) or process.poll() is not None, timeout=300)
        finally:
            print(f"$ {command.line}\n{process.output()}")
        assert missing(wanted, process.output()) == [], process.output()
        return process

    def stop(self, process):
        """Press Ctrl-C, and return the exit status."""
        os.killpg(process.pid, signal.SIGINT)
        return process.wait(60)

    def screen(self, text, *steps, swap=None):
        """Open a screen in a terminal. Wait for the first step's text, press the second, and so on. Then quit."""
        line = _swapped(self.take(text).line, swap)
        with Terminal("-c", line, command=("bash",), env=self.env, cwd=self.folder, size=(120, 35)) as terminal:
            for number, step in enumerate(steps):
                terminal.press(step) if number % 2 else terminal.wait_for(step, 120)
            terminal.press("q")
            assert terminal.wait_for_exit() == 0

    def parse(self, text):
        """Check only the options of a command that needs what a test cannot have, such as systemd, Docker or Slurm."""
        line = self.take(text).line.replace('"$(command -v tuiwatch)"', "tuiwatch")
        words = shlex.split(line.partition(" | ")[0], comments=True)
        words = words[words.index("tuiwatch") + 1 :]
        parser, module = parser_for(words.pop(0) if words and words[0] in COMMANDS else None)
        getattr(module, "parse", type(parser).parse_args)(parser, words)


def _kill_with_descendants(process):
    """Each is killed by itself, because torchrun's ranks leave their launcher's process group."""
    # The PID of a process that has ended may be another's by now.
    if process.poll() is None:
        parent = psutil.Process(process.pid)
        for each in (parent, *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


def _swapped(line, swap):
    for old, new in (swap or {}).items():
        assert old in line, line
        line = line.replace(old, str(new))
    return line
