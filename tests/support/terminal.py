"""A program in a pseudo-terminal, seen as its user would see it."""

import fcntl
import os
import select
import struct
import subprocess
import termios
import threading
import time
from contextlib import suppress

import pyte

from support.commands import TUIWATCH

KEYS = {
    "enter": "\r",
    "escape": "\x1b",
    "tab": "\t",
    "space": " ",
    "backspace": "\x7f",
    "up": "\x1b[A",
    "down": "\x1b[B",
    "right": "\x1b[C",
    "left": "\x1b[D",
    "home": "\x1b[H",
    "end": "\x1b[F",
    "pageup": "\x1b[5~",
    "pagedown": "\x1b[6~",
    "ctrl+c": "\x03",
    "ctrl+l": "\x0c",
    "ctrl+z": "\x1a",
}
ALTERNATE_SCREEN = 1049 << 5  # pyte shifts private modes


class Screen(pyte.Screen):
    """pyte has no dim text, so a cell's `italics`, which tuiwatch never uses, stands for it."""

    def select_graphic_rendition(self, *codes, **options):
        if 38 not in codes and 48 not in codes:
            codes = [new for code in codes for new in {2: [3], 22: [22, 23]}.get(code, [code])]
        super().select_graphic_rendition(*codes, **options)


class Terminal:
    """`with Terminal("--ascii", env=machine.env()) as terminal:` runs the installed command.

    `variables` go on top of `env` and of a UTF-8 xterm's settings; None removes one. `command` runs
    another program. Without `controlling`, a hang-up sends no SIGHUP. Other options go to Popen.
    """

    def __init__(
        self, *arguments, env=None, size=(80, 24), variables=None, command=(TUIWATCH,), controlling=True, **options
    ):
        defaults = {"TERM": "xterm-256color", "LANG": "C.UTF-8", "LC_ALL": None, "LC_CTYPE": None}
        env = {**(os.environ if env is None else env), **defaults, **(variables or {})}
        self.screen = Screen(size[0] or 80, size[1] or 24)
        self.output = bytearray()
        self._stream = pyte.ByteStream(self.screen)
        self._lock = threading.Lock()
        self._master, slave = os.openpty()
        self.resize(*size)
        self._first_modes = termios.tcgetattr(self._master)
        self.process = subprocess.Popen(
            [*command, *map(str, arguments)],
            env={name: value for name, value in env.items() if value is not None},
            start_new_session=True,
            preexec_fn=(lambda: fcntl.ioctl(1, termios.TIOCSCTTY, 0)) if controlling else None,
            **{"stdin": slave, "stdout": slave, "stderr": slave, **options},
        )
        os.close(slave)
        self.resume()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def lines(self):
        with self._lock:
            rows = (self.screen.buffer[y] for y in range(self.screen.lines))
            return ["".join(row[x].data for x in range(self.screen.columns)) for row in rows]

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.lines)

    @property
    def byte_count(self):
        return len(self.output)

    @property
    def restored(self):
        """The main screen, a cursor, line wrap and the first tty modes are all back."""
        screen = self.screen
        looks_right = ALTERNATE_SCREEN not in screen.mode and pyte.modes.DECAWM in screen.mode
        return looks_right and not screen.cursor.hidden and termios.tcgetattr(self._master) == self._first_modes

    def press(self, *keys):
        """Each is a name in `KEYS`, or text to type."""
        for key in keys:
            os.write(self._master, KEYS.get(key, key).encode())
            if key == "escape":
                time.sleep(0.15)  # or it would begin a sequence with the next key

    def wait_for(self, wanted, timeout=30):
        """Wait until the screen holds this text, or `wanted(text)` is true, and return the screen's text."""
        holds = wanted if callable(wanted) else lambda text: wanted in text
        deadline = time.monotonic() + timeout
        while not holds(text := self.text):
            assert time.monotonic() < deadline, f"no {wanted!r} (exit status {self.process.poll()}) in:\n{text}"
            time.sleep(0.02)
        return text

    def wait_until_gone(self, unwanted, timeout=30):
        return self.wait_for(lambda text: unwanted not in text, timeout)

    def wait_until_quiet(self, quiet_s=0.3, timeout=30):
        """Wait for a gap in the output, in which the screen is whole."""
        deadline, count = time.monotonic() + timeout, None
        while count != self.byte_count:
            assert time.monotonic() < deadline, f"the output never paused:\n{self.text}"
            count = self.byte_count
            time.sleep(quiet_s)
        return self.text

    def wait_for_exit(self, timeout=30):
        """The exit status, once the last output has been read."""
        status = self.process.wait(timeout)
        self._reader.join(2)
        return status

    def resize(self, columns, lines):
        with self._lock:
            self.screen.resize(lines or 24, columns or 80)
            fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def stall(self):
        """Stop reading, as a frozen SSH link does. The kernel still takes some kilobytes."""
        self._reading = False
        self._reader.join()

    def resume(self):
        self._reading = True
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def hang_up(self):
        self.stall()
        if self._master is not None:
            os.close(self._master)
            self._master = None

    def close(self):
        self.hang_up()
        try:
            self.process.wait(5)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def _read(self):
        while self._reading:
            if select.select([self._master], [], [], 0.05)[0]:
                data = self._burst()
                if not data:
                    return
                with self._lock:
                    self._stream.feed(data)
                    self.output += data

    def _burst(self):
        """All that comes without a gap, so that a test seldom sees half a screen. Nothing after a hang-up."""
        data = b""
        with suppress(OSError):
            while len(data) < 1 << 16 and (not data or select.select([self._master], [], [], 0.002)[0]):
                if not (piece := os.read(self._master, 1 << 16)):
                    break
                data += piece
        return data
