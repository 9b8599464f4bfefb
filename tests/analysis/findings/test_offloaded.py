import pytest

from support.commands import GIB
from support.frames import NOW, allocator, frame, gpu, job, process
from tuiwatch.analysis.findings import findings
from tuiwatch.model.ending import Ending
from tuiwatch.model.layers import Layer, Model

AWAY = tuple(Layer(f"h.{n}", devices={"cpu": 4 * GIB}, offloaded=True) for n in (1, 2))
SPREAD = (Layer("h.0", devices={"cuda:0": 4 * GIB}), *AWAY)


def found(*free_gib, layers=SPREAD, others=(), **fields):
    gpus = [gpu(n, memory_used_bytes=None if free is None else (80 - free) * GIB) for n, free in enumerate(free_gib)]
    return findings(frame(gpus, [process(job=job(models=(Model("Net", layers),), **fields)), *others]))


@pytest.mark.parametrize(
    ("free_gib", "verdict"),
    [
        ((16,), "there is room on GPU 0"),
        ((15,), "there is room for only 1 of these 2 layers, on GPU 0"),
        ((11, 11, 11), "no GPU has room for any of them"),
        ((9, 80), "there is room with the unused GPU 1"),
        ((None,), "the GPUs' free memory is unknown"),
    ],
)
def test_offloaded_layers_are_named_with_whether_they_would_fit_whole(free_gib, verdict):
    [finding] = found(*free_gib)
    assert (finding.kind, finding.message) == ("offloaded", f"h.1-2 (8.00 GiB) run from the CPU; {verdict}.")


def test_anothers_gpu_and_memory_above_the_cap_are_no_room():
    [finding] = found(70, 70, others=[process(7, index=1)], devices=(allocator(cap_bytes=8 * GIB),))
    assert "no GPU has room" in finding.message


def test_a_model_wholly_on_the_cpu_and_an_ended_job_get_no_finding():
    assert found(70, layers=AWAY) == found(70, ending=Ending(NOW)) == []
