import pytest

from tuiwatch import units
from tuiwatch.units import GIB, MIB


@pytest.mark.parametrize(
    ("words", "value", "expected"),
    [
        (units.mib, None, "N/A"),
        (units.mib, 0, "0"),
        (units.mib, 512, "<1"),
        (units.mib, 66997 * MIB, "66997"),
        (units.size, 512, "512 B"),
        (units.size, 414 * MIB, "414 MiB"),
        (units.size, 2.76 * GIB, "2.76 GiB"),
        (units.short_size, 1023 * MIB, "1.0G"),
        (units.short_size, 1007 * GIB, "1007G"),
        (units.count, 70_553_706_496, "70.55B"),
        (units.duration, 0.02, "20ms"),
        (units.duration, 425, "7m05s"),
        (units.duration, 100 * 3600, "4d04h"),
    ],
)
def test_values_are_worded_as_people_read_them(words, value, expected):
    assert words(value) == expected
