import re

import pytest

MEMORY = {"allocated_mib", "reserved_mib", "peak_allocated_mib", "peak_reserved_mib", "ooms", "retries"}


def test_a_training_job_gets_its_memory_stages_and_times_and_keeps_its_counters(gpu, script):
    job = script(
        """
        import torch, tuiwatch
        model = torch.nn.Linear(256, 256, device="cuda")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        tuiwatch.watch(model, optimizer)
        for batch in torch.utils.data.DataLoader(torch.zeros(80, 256), batch_size=4):
            model(batch.cuda()).sum().backward()
            optimizer.step()
            tuiwatch.metrics()
        with tuiwatch.stage("save (best)/../a"):
            torch.empty(GIB, dtype=torch.uint8, device="cuda")
        try:
            torch.empty(4096 * GIB, dtype=torch.uint8, device="cuda")
        except torch.cuda.OutOfMemoryError:
            pass
        before = torch.cuda.memory_stats()
        figures = tuiwatch.metrics()
        pause(figures=figures, before=before, after=torch.cuda.memory_stats())
        """,
        gpu.env(cuda=True),
    )
    figures, before, after = job.next().values()
    assert before == after
    assert all(re.fullmatch(r"\w+/\w+", key) and type(value) in (int, float) for key, value in figures.items())
    assert figures["gpu0/allocated_mib"] * 2**20 == before["allocated_bytes.all.current"]
    assert figures["gpu0/peak_allocated_mib"] == figures["gpu0/save_best_a_peak_mib"] > 1024
    assert 0 < figures["gpu0/forward_peak_mib"] < 1024
    assert figures["gpu0/ooms"] == 1
    assert 0 < figures["time/data_wait_s"] < figures["time/step_s"]
    assert figures["time/samples_per_s"] == pytest.approx(4 / figures["time/step_s"], rel=0.01)
    assert (job.finish(), "tuiwatch" in job.stderr) == ("", False)


@pytest.mark.parametrize("disable", ["", "1"])
def test_without_a_hook_it_gives_the_counters_and_starts_nothing(machine, script, disable):
    job = script(
        """
        import threading, torch, tuiwatch
        sys.modules["pynvml"] = sys.modules["psutil"] = None
        early = tuiwatch.metrics(), torch.cuda.is_initialized()
        block = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda:2")
        figures = tuiwatch.metrics()
        contexts = [index for index in range(8) if torch._C._cuda_hasPrimaryContext(index)]
        pause(early=early, figures=figures, contexts=contexts, threads=threading.active_count())
        """,
        machine().env(cuda=True) | {"TUIWATCH_DISABLE": disable},
    )
    early, figures, contexts, threads = job.next().values()
    assert (early, contexts, threads) == ([{}, False], [2], 1)
    assert figures.keys() == {f"gpu2/{name}" for name in MEMORY}
    assert figures["gpu2/allocated_mib"] == 64


def test_it_breaks_no_graph_and_a_job_on_the_cpu_gets_its_times(script):
    job = script(
        """
        import torch, tuiwatch
        tuiwatch.watch()
        for _ in range(5):
            tuiwatch.step(samples=8, tokens=100)
        compiled = torch.compile(lambda x: (x + 1, tuiwatch.metrics()), backend="eager", fullgraph=True)
        pause(inside=compiled(torch.ones(1))[1], outside=list(tuiwatch.metrics()))
        """
    )
    assert job.next() == {"inside": {}, "outside": ["time/step_s", "time/samples_per_s", "time/tokens_per_s"]}


def test_it_imports_no_library(script):
    job = script("import tuiwatch; pause(figures=tuiwatch.metrics(), loaded='tor' + 'ch' in sys.modules)")
    assert job.next() == {"figures": {}, "loaded": False}
