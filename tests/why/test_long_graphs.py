"""PyTorch frees by recursion the autograd nodes that Python has read, so a search must not read too many in a row."""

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
for _ in range(14):
    state = longer(state, 5_100)
    assert look().is_cut_short
""",
    "with shortcuts": """
state = weight
for _ in range(700):
    state = state + longer(state, 100)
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
def test_a_long_graph_can_be_freed_after_a_search_and_later_ones_are_measured(gpu, script, source):
    after = """
del state
loss = longer(torch.empty(MIB, device="cuda", requires_grad=True).exp().sum(), 4_000)
pause(saved=[each.graph_bytes // MIB for each in look().largest if each.name == "loss"])
"""
    assert script(GRAPHS + source + after, gpu.env(cuda=True)).next() == {"saved": [4]}
