"""CUDA events behave on the simulator as on a GPU. `make test-gpu` runs these on a real one."""

import pytest

BUSY = """
    import os, threading, time, torch

    def event(timed=True):
        made = torch.cuda.Event(enable_timing=timed)
        made.record()
        return made

    def work():
        torch.cuda._sleep(600_000_000)  # cycles: about a third of a second

    def fails(call):
        try:
            call()
        except (RuntimeError, ValueError):
            return True
        return False

    one = torch.ones(1, device="cuda")
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
"""


@pytest.fixture
def run(gpu, script):
    """`run(source)` passes if the job's own assertions hold."""
    if not gpu.is_real:
        gpu.set("gpu", "kernel_us", 300_000)
    return lambda source: script(BUSY + source + "    pause()\n", gpu.env(cuda=True)).next()


def test_events_complete_on_the_gpus_clock_which_runs_behind_the_hosts(run):
    run("""
    began = time.perf_counter()
    start, _, end = event(), work(), event()
    assert not end.query() and not torch.cuda.current_stream().query()
    assert fails(lambda: start.elapsed_time(end))
    end.synchronize()
    assert 100 < start.elapsed_time(end) < 1000 * (time.perf_counter() - began) + 1
    assert fails(lambda: start.elapsed_time(torch.cuda.Event(enable_timing=True)))
    untimed = event(timed=False)
    untimed.synchronize()
    assert fails(lambda: start.elapsed_time(untimed))
    for wait in (one.item, one.cpu, torch.cuda.synchronize, torch.cuda.current_stream().synchronize):
        _, end, _ = work(), event(), wait()
        assert end.query(), wait
""")


@pytest.mark.parametrize(("mode", "broken"), [("global", True), ("thread_local", False)])
def test_another_threads_query_breaks_a_capture_in_global_mode(run, mode, broken):
    run(f"""
    earlier, refused = event(), []

    def capture():
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="{mode}"):
            one.add_(1)
            asker = threading.Thread(target=lambda: refused.append(fails(earlier.query)))
            asker.start()
            asker.join()

    assert (fails(capture), refused) == ({broken}, [{broken}])
""")


def test_a_forked_child_cannot_ask_an_event(run):
    run("""
    earlier = event()
    if not (child := os.fork()):
        os._exit(0 if fails(earlier.query) else 1)
    assert os.waitpid(child, 0)[1] == 0 and not fails(earlier.query)
""")
