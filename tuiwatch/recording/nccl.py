"""Reads nccl-tests output, in its layouts since 2019, out of whatever else the log holds."""

import io
import math
import re
from collections.abc import Iterable, Iterator

from tuiwatch.model.collectives import Collective, SizeRow, Timing

_LONGEST_LINE = 4096
_LARGEST = 1e18
_NUMBER = r"-?(?:\d+(?:\.\d*)?(?:e[-+]?\d+)?|inf|nan)"
_VALUE = re.compile(rf"(?:{_NUMBER})%?|N/A", re.IGNORECASE)
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# Another process's message can land in the middle of a row, which then goes on in a later line.
_MESSAGE = re.compile(r"(?:[A-Za-z][\w.-]{0,80}:\d+:\d+ \[\d+\] (?:\S+ )?NCCL (?:INFO|WARN|TRACE)|NCCL version).*")
_ROW = re.compile(
    r"(?:^|(?<=[\s:\]>|]))(\d{1,18})\s+\d+\s+(u?int\d*|float\d*|half|double|bfloat16|bf16|char|f8\w+|fp8\w*)\b(.*)"
)
_HEADER = re.compile(r"\bsize\s+count\s+type\b")
_FOOTER = re.compile(rf"Avg bus bandwidth\s*:\s*({_NUMBER})", re.IGNORECASE)
_NAME = re.compile(r"Collective test starting:\s*(\S+)")
_DEVICE = re.compile(r"\bRank\s+(\d{1,7})\s+(?:Group\s+\d+\s+)?Pid\s")
_TIMESTAMP = re.compile(r"\s\d{4}-\d\d-\d\d[ T]\d\d:\d\d\S*\s*$")


def read_log(path: str) -> tuple[list[Collective], list[str]]:
    """The tables, and a sentence for whatever was skipped. Raises OSError."""
    with open(path, "rb") as file:
        start = file.peek(2)[:2]
        encoding = "utf-16" if start in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        return parse(_lines(io.TextIOWrapper(file, encoding, "replace")))


def _lines(text: io.TextIOWrapper) -> Iterator[str]:
    whole = True
    while line := text.readline(_LONGEST_LINE):
        if whole:
            yield line
        whole = line.endswith("\n")


def parse(lines: Iterable[str]) -> tuple[list[Collective], list[str]]:
    log = _Log()
    for number, line in enumerate(lines, 1):
        log.read(number, _ESCAPE.sub("", line).replace("\xa0", " "))
    log.end_table(None)
    return log.tables, log.skipped


class _Log:
    def __init__(self) -> None:
        self.tables: list[Collective] = []
        self.skipped: list[str] = []
        self._rows: list[SizeRow] = []
        self._name: str | None = None
        self._ranks: set[str] = set()
        self._layout: tuple[int, int] | None = None
        """From the header: how many numbers come before the first group, and how many are in each."""
        self._open: tuple[int, int, str, list[str]] | None = None

    def read(self, number: int, line: str) -> None:
        text = _MESSAGE.sub("", line)
        if footer := _FOOTER.search(text):
            # The last line of a log that was cut may hold half a number.
            is_whole = line.endswith("\n") or self._agrees(float(footer[1]))
            self.end_table(float(footer[1]) if is_whole and abs(float(footer[1])) < _LARGEST else None)
        elif _HEADER.search(text):
            self.end_table(None)
            self._layout = int("root" in text.split()), 8 if "i_min" in text else 4
        elif named := _NAME.search(text):
            self.end_table(None)
            self._name = named[1]
        elif device := _DEVICE.search(text):
            self.end_table(None)
            self._ranks.add(device[1])
        elif row := _ROW.search(text):
            self._end_row()
            words = _TIMESTAMP.sub("", row[3]).split()
            has_operation = words and not _VALUE.fullmatch(words[0])
            self._open = number, int(row[1]), row[2], words[1:] if has_operation else words
        elif self._open:
            words = _TIMESTAMP.sub("", text).split()
            # All but a launcher's prefix must be numbers.
            values = [word for word in words if _VALUE.fullmatch(word)]
            if len(values) >= max(4, len(words) - 2) and words[-len(values) :] == values:
                self._open[3].extend(values)
        if self._open and len(self._open[3]) >= (self._layout[0] + 2 * self._layout[1] if self._layout else 8):
            self._end_row()

    def end_table(self, average: float | None) -> None:
        self._end_row()
        if not self._rows:
            return
        self.tables.append(Collective(tuple(self._rows), self._name, len(self._ranks) or None, average))
        if average is None:
            self._skip(f"table {len(self.tables)} has no whole footer, so its mean is taken from its rows")
        self._rows, self._name, self._ranks, self._layout = [], None, set(), None

    def _agrees(self, average: float) -> bool:
        return bool(self._rows) and math.isclose(average, Collective(tuple(self._rows)).avg_busbw, abs_tol=0.006)

    def _end_row(self) -> None:
        if self._open is None:
            return
        (number, size_bytes, dtype, words), self._open = self._open, None
        before, each = self._layout or (int(words[:1] == ["-1"] or len(words) in (9, 17)), 8 if len(words) >= 16 else 4)
        # With a number too many or too few, the columns cannot be trusted beyond a whole first group.
        is_sound = len(words) <= before + 2 * each and all(map(_VALUE.fullmatch, words))
        first = _timing(words[before : before + each]) if is_sound else None
        second = _timing(words[before + each :]) if len(words) == before + 2 * each else None
        if first:
            self._rows.append(SizeRow(size_bytes, dtype, first, second))
        if not (first and second):
            self._skip(
                f"skipped {'the in-place half of ' if first else ''}the row at line {number}, which is cut or garbled"
            )

    def _skip(self, text: str) -> None:
        if len(self.skipped) < 20:
            self.skipped.append(text)


def _timing(words: list[str]) -> Timing | None:
    try:
        time_us, algbw, busbw = map(float, words[:3])
        wrong = None if words[3].upper() == "N/A" else float(words[3])
    except (ValueError, IndexError):
        return None
    if not time_us + algbw + busbw < _LARGEST or min(time_us, algbw, busbw) < 0:
        return None
    return Timing(time_us, algbw, busbw, wrong if wrong is None or abs(wrong) < _LARGEST else None)
