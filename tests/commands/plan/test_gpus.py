import pytest

from support.commands import GIB
from tuiwatch.analysis.gpu_room import CONTEXT_BYTES
from tuiwatch.commands.plan.gpus import free_rooms, parse_gpus
from tuiwatch.model.gpu import Gpu, Instance

GPUS = [Gpu(n, f"GPU-{n}abc", memory_total_bytes=24 * GIB, memory_used_bytes=n * GIB) for n in range(3)]


@pytest.mark.parametrize("text", ["2x24GiB", "24G, 24 gb", "2 × 24576MiB", "1X24g,24GiB"])
def test_sizes_are_taken_as_people_type_them(text):
    assert [room.weights_bytes for room in parse_gpus(text)] == [24 * GIB] * 2


def test_a_card_s_name_stands_for_what_the_driver_leaves_of_it():
    sizes = [round(room.free_bytes / GIB, 1) for room in parse_gpus("2xH100, RTX 4090")]
    assert sizes == [79.2, 79.2, 23.5]


@pytest.mark.parametrize("text", ["", "24", "0", "0,1", "0x24G", "-1GiB", "2x", "99999999x1G", "24G,,24G", "lots"])
def test_impossible_gpus_are_refused(text):
    with pytest.raises(ValueError, match=r"size|number of GPUs"):
        parse_gpus(text)


@pytest.mark.parametrize(
    ("visible", "free_gib"),
    [(None, [24, 23, 22]), ("2, 0", [22, 24]), ("GPU-1a", [23]), ("1,7,2", [23]), ("", []), ("-1", []), ("0,0", [])],
)
def test_the_default_is_the_visible_gpus_free_memory_less_a_context(visible, free_gib):
    share = 0.9 if len(free_gib) == 1 else 1
    expected = [int(share * (n * GIB - CONTEXT_BYTES)) for n in free_gib]
    assert [room.weights_bytes for room in free_rooms(GPUS, visible)] == expected


def test_a_lost_gpu_keeps_its_number_and_a_mig_gpu_offers_one_instance():
    split = Gpu(1, instances=(Instance(None, "MIG-a", 10 * GIB, GIB), Instance(None, "MIG-b", 20 * GIB, 0)))
    assert [room.free_bytes for room in free_rooms([Gpu(0, state="lost"), split], None)] == [0, 9 * GIB]
    assert [room.free_bytes for room in free_rooms([split], "MIG-b")] == [20 * GIB]
