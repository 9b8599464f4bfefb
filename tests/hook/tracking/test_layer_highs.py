"""A job that is asked measures where its step and its evaluation have their highs."""

import queue

import pytest

from support.commands import MIB, eventually, snapshot, tuiwatch
from tuiwatch.analysis.layer_map import LOSS, OTHER, device_maps
from tuiwatch.analysis.layers import peak_place
from tuiwatch.commands.why.asking import Asker

JOB = """
    import torch, tuiwatch
    from torch import nn
    from tuiwatch.hook.runtime import runtime
    def scratch(mib):
        torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")
    class Costly(torch.autograd.Function):
        forward = staticmethod(lambda context, x, mib: setattr(context, "mib", mib) or x.clone())
        backward = staticmethod(lambda context, gradient: (scratch(context.mib) or gradient, None))
    class Block(nn.Linear):
        in_forward = in_backward = 0
        def forward(self, x):
            scratch(self.in_forward)
            return Costly.apply(super().forward(x), self.in_backward).relu()
    model = nn.Sequential(*(Block(1024, 1024) for _ in range(3))).cuda()
    optimizer, x = torch.optim.Adam(model.parameters()), torch.ones(8192, 1024, device="cuda")
    tuiwatch.watch(model, optimizer)
    def train(in_loss=0):
        for _ in range(5):
            loss = model(x).sum()
            scratch(in_loss)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        pause(is_off=runtime._hook.state.detector.layer_activations.is_idle)
    model[1].in_backward = 500
    train()
    train()
    train(in_loss=900)
    train(in_loss=900)
    model[2].in_forward = 2000
    with torch.no_grad():
        model(x), model(x)
    pause()
"""


def test_a_running_job_is_asked_and_places_its_peak_in_backward_the_loss_and_a_later_evaluation(gpu, script):
    env = gpu.env(cuda=True)
    job, replies = script(JOB, env), queue.Queue()

    def ask():
        Asker().layers(job.pid, replies.put)
        assert replies.get(timeout=60).refusal is None

    def place():
        return peak_place(job.job(), "cuda:0")

    assert job.next() == {"is_off": True} and place() is None
    unmeasured_bytes = job.job().devices[0].peak_allocated_bytes
    ask()
    assert job.next() == {"is_off": True}
    eventually(lambda: place() == ("backward", "in layer 1"))
    [shown] = device_maps((state := job.job()).models)
    assert shown.bytes == state.devices[0].peak_allocated_bytes == unmeasured_bytes
    assert [block.parts[1] > 0 for block in shown.blocks if block.key[0] == 0] == [False, False, True]

    job.next()
    eventually(lambda: place() is None)
    ask()
    job.next()
    eventually(lambda: place() == ("forward", "in the loss after layer 2"))
    blocks = {block.key: block.bytes // MIB for block in device_maps(job.job().models)[0].blocks}
    assert abs(blocks[LOSS] - 900) <= 32 and blocks[OTHER] < 100

    job.next()
    eventually(lambda: place() == ("eval", "in layer 2"))
    assert "in eval, in layer 2" in tuiwatch("snapshot", env=env).stdout
    [process] = [each for each in snapshot(env)["processes"] if each["pid"] == job.pid]
    assert [high["stage"] for high in process["torch"]["models"][0]["highs"]] == ["forward", "eval"]
    job.finish()
    assert "in eval, in layer 2" in tuiwatch("report", env=env).stdout


PARTS = """
    import gc, torch, tuiwatch
    from torch import nn
    def make(width):
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(3))).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        tuiwatch.watch(model, optimizer, layers=True)
        return model, optimizer
    def train(model, optimizer, batches=1):
        for _ in range(4):
            for _ in range(batches):
                model(torch.ones(16384, model[0].in_features, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
"""


@pytest.mark.parametrize("between", ["del large; gc.collect()", "pass"])
def test_a_smaller_model_is_measured_after_a_larger_one(gpu, script, between):
    steps = f"large = make(2048); train(*large)\n    {between}\n    small = make(512); train(*small); pause()"
    job = script(f"{PARTS}    {steps}\n", gpu.env(cuda=True))
    job.next()

    def kept_mib():
        layers = (layer for model in job.job().models for layer in model.layers if layer.parameters == 512 * 513)
        return [(layer.kept_bytes or 0) // MIB for layer in layers]

    eventually(lambda: kept_mib() == [32] * 3)


@pytest.mark.parametrize("batches", [2, 12])
def test_measuring_from_the_start_finds_the_peak_of_a_job_that_accumulates(gpu, script, batches):
    job = script(f"{PARTS}    parts = make(2048); train(*parts, {batches}); pause()\n", gpu.env(cuda=True))
    job.next()
    eventually(lambda: peak_place(job.job(), "cuda:0"))


def test_a_pass_that_dies_of_an_oom_shows_the_activations_so_far(gpu, script):
    steps = """
    model, optimizer = make(1024)
    model[2].register_forward_hook(lambda *_: torch.empty(1 << 40, device="cuda"))
    pause()
    train(model, optimizer)
    """
    job = script(PARTS + steps, env := gpu.env(cuda=True))
    job.next()
    job.finish(1)
    report = tuiwatch("report", "--full", env=env).stdout
    assert "Kept" in report and "Without activations" not in report
