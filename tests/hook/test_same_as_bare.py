"""Each kind of job runs bare and under `tuiwatch run` with a viewer, and must end the same. See --times.

Every second hooked run has --timing, and is asked `why` throughout.
"""

import json
import re
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import pytest

from support.commands import TUIWATCH
from support.jobs import asking_why, viewer
from support.versions import needs, needs_torch
from tuiwatch.recording.last_states import read_last_states
from tuiwatch.system import paths

JOBS = Path(__file__).with_name("jobs")
TORCH_LOG = r"(?m)^\S+ \d\d:\d\d:\d\d\S* \S+"  # how its lines begin: with a time, and perhaps a PID


class Case(NamedTuple):
    command: str
    steps: int | None
    """What the hook must have counted, which shows that it was on throughout."""
    status: int = 0
    options: tuple = ()
    variables: tuple = ()
    marks: tuple = ()


ASYNC = (("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync"),)
EXPANDABLE = (("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True"),)
FRESH = (pytest.mark.fresh_python,)
POOLS, COMPILES = (needs_torch(2, 6),), (needs_torch(2, 3),)
ON_THE_CPU = {
    "two trainers": Case("two_trainers.py 30", 60),
    "a trainer that threading does not know": Case("raw_thread.py", 110),
    "finalizers": Case("finalizers.py", 22),
    "hogwild": Case("hogwild.py", 120),
    "evaluation and checkpoint threads": Case("side_threads.py", 15),
    "a thread that updates by hand": Case("updater_thread.py", None),
    "a signal handler that waits for a thread": Case("waiting_handler.py", 3),
    "a mocked clock and a paused collector": Case("own_clock_and_collector.py", 2),
    "odd models": Case("odd_models.py", 19),
    "counts every call": Case("watchful.py", 5),
    "closed stdout": Case("closed_stdout.py", 2),
    "closes low descriptors": Case("closed_descriptors.py 256 10", 5),
    "closes and reuses all descriptors": Case("closed_descriptors.py 1100 1000", 5),
    "its own signal handlers": Case("own_handlers.py handlers", 3, -signal.SIGTERM),
    "no handler for SIGTERM": Case("own_handlers.py term", 3, -signal.SIGTERM),
    "no handler for a crash": Case("own_handlers.py crash", 3, -signal.SIGSEGV),
    "its own exit code": Case("own_handlers.py exit", 3, 7),
    "faulthandler before torch": Case("own_handlers.py early", None, -signal.SIGSEGV, marks=FRESH),
    "faulthandler by name": Case("own_handlers.py by-name", None, -signal.SIGSEGV, marks=FRESH),
    "faulthandler after torch": Case("own_handlers.py late", None, -signal.SIGSEGV),
    "faulthandler on a full stack": Case("own_handlers.py overflow", None, -signal.SIGSEGV, marks=FRESH),
    "faulthandler on and off": Case("own_handlers.py off", None, -signal.SIGSEGV),
}
ON_ONE_GPU = {
    "one thread": Case("one_thread.py", 15, 3),
    "one thread, passive": Case("one_thread.py", 15, 3, ("--passive",)),
    "one thread, by layer, expandable": Case("one_thread.py", 15, 3, ("--layers",), EXPANDABLE),
    "one thread, with lines": Case("one_thread.py", 15, 3, ("--trace",)),
    "loaders": Case("loaders.py", 24),
    "thread pool": Case("thread_pool.py", 0),
    "python allocator": Case("python_allocator.py", None, marks=POOLS),
    "python allocator, passive": Case("python_allocator.py", None, 0, ("--passive",), marks=POOLS),
    "joins threads and pickles": Case("introspective.py", 2, marks=(needs("cloudpickle"),)),
    "fails": Case("fails.py", 2, 1),
    "cuda graph": Case("cuda_graph.py", 24),
    "a retry under a tracer": Case("retry_under_tracer.py", 0),
    "a slow tracer": Case("slow_tracer.py", 0),
    "a graph of many threads": Case("graph_of_threads.py", 0),
    "an OOM in the profiler": Case("profiled_oom.py", 0),
    "a long list": Case("long_list.py", 0),
    "minds its children": Case("minds_children.py", 0),
    "forks": Case("fork_in_trace.py", 3),
    "forks, with lines": Case("fork_in_trace.py", 3, 0, ("--trace",)),
    "own arguments": Case("own_arguments.py", 2),
    "compiled steps": Case("compiled_step.py aot_eager cuda method scheduler whole unbroken never", 40, marks=COMPILES),
    "graph trees": Case("graph_trees.py", 6, marks=COMPILES),
    "cudaMallocAsync": Case("one_thread.py", 15, 3, variables=ASYNC),
}
ON_HARDWARE = {
    "cudnn": Case("cudnn.py", 5),
    "inductor": Case("inductor.py", 8),
    "nccl": Case("nccl.py", 5),
}


def cases(table):
    return pytest.mark.parametrize(
        "case", [pytest.param(case, id=name, marks=case.marks) for name, case in table.items()]
    )


@pytest.fixture
def compare(request, tmp_path, spawn_job):
    def start(launcher, case, env):
        script, *arguments = case.command.split()
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [*launcher, sys.executable, JOBS / script, *arguments]
        return spawn_job(command, env=env and env | dict(case.variables), cwd=tmp_path, text=True, **pipes)

    def ending(process):
        output, errors = process.communicate(timeout=120)
        return {"status": process.returncode, "output": output.splitlines(), "errors": re.sub(TORCH_LOG, "", errors)}

    def without_splits(ended):
        """Measuring layers may change the order of frees in backward, and so how often free blocks were split."""
        return ended | {"output": [line for line in ended["output"] if not line.startswith('"inactive_split.')]}

    def both(case, env=None):
        bare = ending(start([], case, env))
        assert bare["status"] == case.status and (bare["output"] or bare["errors"]), bare["errors"]
        for turn in range(2 * request.config.getoption("--times")):
            with viewer(), asking_why(turn) if turn % 2 else nullcontext():
                hooked = start([TUIWATCH, "run", *case.options, *["--timing"] * (turn % 2)], case, env)
                ended = ending(hooked)
            assert without_splits(ended) == without_splits(bare) if turn % 2 else ended == bare
            [job] = [each for each in read_last_states(paths.last_state_directory())[0] if each.pid == hooked.pid]
            assert (job.hook_fault, job.eval_with_grad) == (None, None)
            assert case.steps is None or (job.step, bool(job.ending)) == (case.steps, True)

    return both


@cases(ON_THE_CPU)
def test_on_the_cpu(compare, case):
    compare(case)


@cases(ON_ONE_GPU)
def test_on_one_gpu(compare, case, gpu):
    compare(case, gpu.env(cuda=True))


def test_data_parallel(compare, machine):
    compare(Case("data_parallel.py", 20), machine().env(cuda=True))


@cases(ON_HARDWARE)
def test_on_hardware(compare, case, gpu):
    if not gpu.is_real:
        pytest.skip("the simulator runs no kernels")
    compare(case, gpu.env(cuda=True))


def test_a_seeded_soak_of_threads_tasks_pools_and_viewers(gpu, spawn, request):
    seed, seconds = (request.config.getoption(f"--soak-{name}") for name in ("seed", "seconds"))
    command = [TUIWATCH, "run", "--layers", "--timing", sys.executable, JOBS / "soak.py", str(seed), str(seconds)]
    with viewer(comes_and_goes=seed) as seen, asking_why(seed):
        process = spawn(command, env=gpu.env(cuda=True), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        output, errors = process.communicate(timeout=seconds + 180)
    assert (process.returncode, errors) == (0, "")
    [job], _ = read_last_states(paths.last_state_directory())
    assert job.step == json.loads(output)["steps"] and seen
    for each in (*seen, job):
        assert each.eval_with_grad is None
        for device in each.devices:
            assert device.allocated_bytes <= min(device.reserved_bytes, device.peak_allocated_bytes)
            peaks = [stage.peak_allocated_bytes for stage in each.stages if stage.device == device.device]
            assert max(peaks, default=0) <= device.peak_allocated_bytes
