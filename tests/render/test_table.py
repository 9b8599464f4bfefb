"""What a table keeps from one frame to the next never shows an old figure."""

from dataclasses import replace

from tuiwatch.model.frame import GpuUse, Process
from tuiwatch.render.panes.processes import process_layout
from tuiwatch.render.text import plain_text

ONE = Process(11, "ana", ("train.py", "--fast"), (GpuUse(0, 1 << 30, 40),), 12.0, started=0.0)
OTHER = Process(22, "bo", ("serve.py",), (GpuUse(1, 1 << 31, 0),), 0.0, started=0.0)


def lines(*processes, now=5.0, **options):
    return plain_text(process_layout(processes, now, 120, **options).rows()[1:], 120).splitlines()


def test_rows_follow_their_processes_the_time_and_the_scrolling():
    first = lines(ONE, OTHER)
    assert lines(OTHER, ONE) == first[::-1]
    assert "77%" in lines(OTHER, replace(ONE, cpu_percent=77.0))[1]
    assert "5.0s" in lines(ONE)[0] and "6.0s" in lines(ONE, now=6.0)[0]
    assert "train.py" not in lines(ONE, shift=8)[0]
    assert lines(ONE, OTHER) == first
