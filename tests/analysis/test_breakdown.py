from hypothesis import given

from support.commands import GIB, MIB
from support.frames import allocator, values
from tuiwatch.analysis.breakdown import breakdown
from tuiwatch.model.job import Allocator
from tuiwatch.render.panes.memory import breakdown_rows
from tuiwatch.render.text import plain_text


@given(values(Allocator))
def test_six_parts_sum_to_reserved_and_outside_completes_the_drivers_figure(device):
    parts = breakdown(device)
    assert sum(parts[:6]) == device.reserved_bytes
    assert device.reserved_bytes < 0 or min(parts[:6]) >= 0
    assert parts.outside is None or (parts.outside >= 0 and sum(parts) == device.driver_bytes)


def test_counts_beyond_what_is_allocated_are_clamped_in_order():
    device = allocator(parameter_bytes=GIB, gradient_bytes=2 * GIB, optimizer_bytes=GIB)
    assert breakdown(device) == (GIB, 0, GIB, 0, 0, GIB, 414 * MIB)


def test_outside_is_unknown_without_a_credible_figure_from_the_driver():
    assert breakdown(allocator(driver_bytes=None)).outside is None
    assert breakdown(allocator(driver_bytes=GIB)).outside is None


def test_the_parts_stay_distinct_in_ascii():
    names = ("parameter_bytes", "buffer_bytes", "gradient_bytes", "optimizer_bytes", "kept_bytes")
    legend = plain_text(
        breakdown_rows(allocator(**dict.fromkeys(names, GIB // 8)), 300), 300, ascii_only=True
    ).splitlines()[-1]
    assert len({part[0] for part in legend.split("  ") if "buffers" not in part}) == 7  # Buffers look like weights.
