"""PyTorch frees by recursion the autograd nodes that Python has read. That must not overflow the stack."""

import pytest

from support.versions import needs_torch

GRAPHS = """
import collections, torch, tuiwatch
from tuiwatch.hook.runtime import runtime
from tuiwatch.hook.why import holders
tuiwatch.watch()
weight = torch.ones(1, device="cuda", requires_grad=True)
def longer(state, nodes):
    for _ in range(nodes):
        state = state + weight
    return state
def look():
    runtime.current().state.devices(may_wait=True)
    [device] = holders.look(torch, runtime.current().state, 20).devices
    return device
"""
LONG = {
    "at an OOM": """
state = longer(weight, 70_000)
try:
    torch.empty(1000 * GIB, device="cuda")
except torch.cuda.OutOfMemoryError:
    look()
""",
    "asked again as it grows": """
state = weight
for _ in range(5):
    state = longer(state, 12_000)
    look()
""",
    "with shortcuts": """
state = weight
for _ in range(700):
    state = state + longer(state, 100)
look()
""",
    "many names on one path": """
state = weight
for number in range(18):
    globals()[f"at_{number}"] = state = longer(state, 4_000)
look()
for number in range(18):
    del globals()[f"at_{number}"]
""",
    "custom functions": """
class Same(torch.autograd.Function):
    forward = backward = staticmethod(lambda _, value: value + 0)
state = weight
for _ in range(25_000):
    state = Same.apply(state) + weight
look()
""",
    "each link in a list": """
state, states = weight, collections.deque()
for _ in range(70_000):
    states.appendleft(state := state + weight)
look()
del states
""",
}


@needs_torch(2, 14)
@pytest.mark.parametrize("source", LONG.values(), ids=LONG)
def test_a_long_graph_is_measured_to_its_start_and_then_freed_whole(gpu, script, source):
    before = 'weight = torch.empty(MIB, device="cuda", requires_grad=True).exp().sum()'
    after = """
del weight
saved_mib, held_bytes = sum(each.graph_bytes for each in look().largest) // MIB, torch.cuda.memory_allocated()
del state
pause(saved_mib=saved_mib, freed_mib=(held_bytes - torch.cuda.memory_allocated()) // MIB)
"""
    job = script(GRAPHS + before + source + after, gpu.env(cuda=True))
    assert job.next() == {"saved_mib": 4, "freed_mib": 8}
    job.finish()
    assert "Exception" not in job.stderr


@needs_torch(2, 14)
def test_a_job_can_run_backward_through_a_searched_graph_and_end_with_it(gpu, script):
    source = "state = longer(weight, 60_000); look(); state.backward(); pause(has_gradient=weight.grad is not None)"
    job = script(GRAPHS + source, gpu.env(cuda=True))
    assert job.next() == {"has_gradient": True}
    assert job.finish() == "" and job.stderr == ""


@needs_torch(2, 14)
def test_a_search_whose_time_runs_out_within_a_graph_says_so(gpu, script):
    source = """
import itertools, time
from tuiwatch.hook.why import graphs
state = longer(torch.empty(MIB, device="cuda", requires_grad=True).exp().sum(), 100)
whole, nodes, late_s = look(), itertools.count(), [0]
def late_from_the_tenth_node():
    late_s[0] = 60 * (next(nodes) >= 10)
    return holders.monotonic()
holders.monotonic, graphs.monotonic = lambda: time.monotonic() + late_s[0], late_from_the_tenth_node
pause(is_cut_short=[whole.is_cut_short, look().is_cut_short])
"""
    assert script(GRAPHS + source, gpu.env(cuda=True)).next() == {"is_cut_short": [False, True]}
