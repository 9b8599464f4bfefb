"""Stages and their peaks, against what the allocator itself says in an unhooked run."""

import pytest

from support.commands import GIB, MIB, TUIWATCH, snapshot, tuiwatch

RUN = (TUIWATCH, "run")

# It knows nothing of tuiwatch. With --measure, it takes each stage's peak the usual way.
EVAL_PEAKS = """
    import contextlib, torch
    from torch import nn
    model = nn.Sequential(nn.Linear(1024, 8192), nn.BatchNorm1d(8192), nn.Linear(8192, 4096)).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    peaks = {}

    @contextlib.contextmanager
    def measured(name):
        if "--measure" in sys.argv:
            torch.cuda.reset_peak_memory_stats()
        yield
        peaks[name] = max(peaks.get(name, 0), torch.cuda.max_memory_allocated())

    small, large = torch.empty(4096, 1024, device="cuda"), torch.empty(50_000, 1024, device="cuda")
    for step in range(1, 31):
        with measured("forward"):
            loss = model(small).square().mean()
        with measured("backward"):
            loss.backward()
        with measured("optimizer"):
            optimizer.step()
        if step == 20:
            model.eval()
            with measured("eval"), torch.no_grad():
                model(large).square().mean()
            model.train()
        if step < 30:
            optimizer.zero_grad()
    sizes = lambda tensors: sum(each.numel() * each.element_size() for each in tensors)
    pause(peaks=peaks, parameters=sizes(model.parameters()), buffers=sizes(model.buffers()))
"""


def by_name(job):
    return {stage.name: stage for stage in job.stages}


def test_an_unedited_script_is_told_that_eval_sets_its_peak(gpu, script):
    truth = script(EVAL_PEAKS, gpu.env(cuda=True), arguments=["--measure"])
    hooked = script(EVAL_PEAKS, gpu.env(cuda=True), launcher=RUN)
    own, _ = truth.next(), hooked.next()
    truth.finish()  # in a container, two jobs of one size cannot be told apart
    document = snapshot(gpu.env(), "--pid", hooked.pid)
    [process] = document["processes"]
    state, [device] = process["torch"], process["torch"]["devices"]

    assert {stage["name"]: stage["peak_allocated_bytes"] for stage in state["stages"]} == own["peaks"]
    assert all(stage["exact"] for stage in state["stages"]) and state["step"] == 30
    last_peak = [event for event in state["events"] if event["kind"] == "peak"][-1]
    assert (last_peak["stage"], last_peak["step"], last_peak["bytes"]) == ("eval", 20, own["peaks"]["eval"])
    assert {name: stage.count for name, stage in by_name(hooked.job()).items()} == dict.fromkeys(own["peaks"], 30) | {
        "eval": 1
    }

    parts = device["breakdown"]
    assert (parts["parameters"], parts["gradients"], parts["buffers"]) == (
        own["parameters"],
        own["parameters"],
        own["buffers"],
    )
    assert parts["optimizer"] == 2 * own["parameters"]
    assert gpu.is_real or parts["outside"] == 414 * MIB
    assert sum(filter(None, parts.values())) == (process["gpus"][0]["used_bytes"] or device["reserved_bytes"])
    assert [each for each in document["findings"] if each["pid"]] == []

    hooked.finish()
    assert hooked.stderr == ""
    assert "eval sets the peak" in tuiwatch("report").stdout


def test_the_users_stages_nest_and_steps_and_marks_are_theirs(gpu, script):
    job = script(
        """
        import torch, tuiwatch
        spike = lambda size: torch.empty(size, dtype=torch.uint8, device="cuda") is None

        @tuiwatch.stage("load")
        def load():
            spike(4 * GIB)
            return "loaded"

        assert load() == "loaded" and load.__name__ == "load"
        with tuiwatch.stage("epoch"):
            spike(GIB)
            with tuiwatch.stage("inner"):
                spike(2 * GIB)
                torch.cuda.reset_peak_memory_stats()
            try:
                with tuiwatch.stage("failing"):
                    raise KeyError
            except KeyError:
                pass
            for _ in range(3):
                time.sleep(0.01)
                tuiwatch.step(samples=128, tokens=torch.tensor(1280))
            tuiwatch.step(samples="many")
            tuiwatch.mark("checkpoint saved")
            pause(peak=tuiwatch.peak_bytes(), own=torch.cuda.max_memory_allocated())
        for number in range(500):
            with tuiwatch.stage(f"epoch {number}"):
                pass
        pause()
        """,
        gpu.env(cuda=True),
    )
    assert job.next() == {"peak": 4 * GIB, "own": 0}
    state = job.job()
    peaks = {name: stage.peak_allocated_bytes for name, stage in by_name(state).items()}
    assert peaks == {"load": 4 * GIB, "epoch": 2 * GIB, "inner": 2 * GIB, "failing": 0}
    assert (state.stage, state.step) == ("epoch", 4)
    assert state.pace.tokens_per_s == pytest.approx(10 * state.pace.samples_per_s, rel=1e-3)
    assert (state.events[-1].kind, state.events[-1].text, state.events[-1].step) == ("mark", "checkpoint saved", 4)
    assert "step() was given" in state.notes[0]
    job.next()
    assert len(job.job().stages) == 101


RANDOM_USE = """
    import contextlib, random, torch, tuiwatch
    from torch.cuda import max_memory_allocated
    tuiwatch.watch(passive="--passive" in sys.argv)
    chance, kept, seen, truth = random.Random(7), [], [], {}
    measure = "--measure" in sys.argv
    for index in range(2):
        torch.empty(1, device=index)
    for turn in range(400):
        name, index = chance.choice("abcde"), chance.randrange(2)
        start = [torch.cuda.memory_allocated(each) for each in range(2)]
        with tuiwatch.stage(name):
            for _ in range(chance.randrange(4)):
                size = chance.choice([300, 70_000, 3 * MIB, 50 * MIB])
                kept.append(torch.empty(size, dtype=torch.uint8, device=index))
                start[index] = max(start[index], torch.cuda.memory_allocated(index))
                while kept and chance.random() < 0.5:
                    kept.pop(chance.randrange(len(kept)))
            api = chance.choice([torch.cuda, torch.accelerator if torch.__version__ >= "2.9" else torch.cuda])
            action = chance.randrange(12)
            if action == 0 and "--no-resets" not in sys.argv:
                api.reset_peak_memory_stats(index)
            elif action == 1:
                api.reset_accumulated_memory_stats(index)
            elif action == 2:
                torch.cuda.empty_cache()
        for each in range(2):
            truth[f"{name} cuda:{each}"] = max(truth.get(f"{name} cuda:{each}", 0), start[each])
        seen.append([repr(api.memory_stats(index)), max_memory_allocated(index), api.max_memory_reserved(index)])
    patched = type(torch._C._cuda_memoryStats) is not type(len)
    pause(seen=[hash(tuple(each)) for each in seen], truth=truth, patched=patched)
"""


def test_the_jobs_own_readings_and_resets_are_what_they_would_be_without_us(machine, script):
    env = machine().env(cuda=True) | {"PYTHONHASHSEED": "0"}
    hooked, bare = script(RANDOM_USE, env), script(RANDOM_USE, env | {"TUIWATCH_DISABLE": "1"})
    ours, theirs = hooked.next(), bare.next()
    assert ours["seen"] == theirs["seen"] and ours["patched"]
    assert {f"{each.name} {each.device}": each.peak_allocated_bytes for each in hooked.job().stages} == theirs["truth"]


def test_a_passive_hook_patches_nothing_and_gives_true_bounds(machine, script):
    job = script(RANDOM_USE, machine().env(cuda=True), arguments=["--passive", "--no-resets"])
    own = job.next()
    stages = job.job().stages
    assert not own["patched"] and not all(stage.exact for stage in stages)
    for stage in stages:
        true_peak = own["truth"][f"{stage.name} {stage.device}"]
        assert stage.peak_allocated_bytes <= true_peak <= (stage.at_most_bytes or stage.peak_allocated_bytes)


def test_an_unknown_reader_of_peaks_makes_the_hook_passive(gpu, script):
    job = script(
        """
        import torch, tuiwatch
        torch._C._cuda_getPeakStatsV2 = torch._C._cuda_memoryStats
        tuiwatch.watch()
        for size in (2 * GIB, GIB):
            with tuiwatch.stage(str(size // GIB)):
                torch.empty(size, dtype=torch.uint8, device="cuda")
        pause(peak=torch._C._cuda_getPeakStatsV2(0)["allocated_bytes"]["all"]["peak"])
        """,
        gpu.env(cuda=True),
    )
    assert job.next() == {"peak": 2 * GIB}
    state = job.job()
    assert [(stage.name, stage.exact) for stage in state.stages] == [("2", True), ("1", False)]
    assert "_cuda_getPeakStatsV2" in state.notes[0]


REPEATING = """
    import random, torch, tuiwatch
    from tuiwatch.hook.tracking.repeated_steps import RepeatedSteps
    from tuiwatch.hook.tracking.stages import Stages
    # The hook's timed readings would also mark highs within a stage, at moments that differ between runs.
    look = Stages.look
    Stages.look = lambda self, may_wait=True: look(self) if may_wait else self.allocator.look(may_wait=False)
    taken, repeats, chance = [], RepeatedSteps.repeats, random.Random(0)
    RepeatedSteps.repeats = lambda *event: taken.append(answer := "long" not in sys.argv and repeats(*event)) or answer
    def spike(device=0):
        if chance.random() < 0.05:
            torch.empty(chance.randint(1, 20 + step) * 2 * MIB, dtype=torch.uint8, device=device)
    tuiwatch.watch(model := torch.nn.Linear(512, 512, bias=False).cuda())
    optimizer, batch, peaks = torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(8, 512, device=0), []
    model.register_forward_hook(lambda *_: spike() or (spike(1) if step > 200 else None))
    model.weight.register_hook(lambda _: spike())
    optimizer.register_step_pre_hook(lambda *_: spike())
    with tuiwatch.stage("all"):
        for step in range(300):
            optimizer.zero_grad()
            for _ in range(chance.choice([1, 1, 1, 2])):
                spike()
                model(batch).sum().backward()
            optimizer.step()
            if step % 70 == 0:
                with torch.no_grad():
                    model(batch)
                torch.cuda.reset_peak_memory_stats()
            peaks.append(torch.cuda.max_memory_allocated())
    pause(peaks=peaks, taken=sum(map(bool, taken)))
"""


def test_the_short_cut_for_repeating_steps_gives_what_the_long_way_does(machine, script):
    env = machine().env(cuda=True)
    short, long = (script(REPEATING, env, arguments=[way]) for way in ("short", "long"))
    (peaks, taken), expected = short.next().values(), long.next()
    assert peaks == expected["peaks"] and taken > 500 and expected["taken"] == 0
    short, long = (
        (
            job.step,
            [(each.name, each.device, each.count, each.peak_allocated_bytes, each.peak_step) for each in job.stages],
            [(each.step, each.stage, each.device, each.bytes) for each in job.events],
            [(each.peak_allocated_bytes, each.gradient_bytes, each.growth) for each in job.devices],
        )
        for job in (short.job(), long.job())
    )
    assert short == long
