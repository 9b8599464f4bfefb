from support.commands import GIB, MIB, snapshot
from support.models import PLACED_70B
from support.terminal import Terminal
from support.versions import needs


def test_counters_are_the_allocators_own_and_a_peak_between_samples_is_caught(machine, script):
    job = script(
        """
        import torch, tuiwatch
        tuiwatch.watch()
        kept = torch.empty(300 * MIB, dtype=torch.uint8, device="cuda:1")
        torch.empty(2 * GIB, dtype=torch.uint8, device="cuda:1")
        torch.cuda.set_per_process_memory_fraction(0.25, 1)
        try:
            torch.empty(40 * GIB, dtype=torch.uint8, device="cuda:1")
        except torch.cuda.OutOfMemoryError:
            pass
        pause(stats=torch.cuda.memory_stats(1), total=torch.cuda.mem_get_info(1)[1], peak=tuiwatch.peak_bytes())
        """,
        machine().env(cuda=True),
    )
    own = job.next()
    state = job.job()
    [device] = state.devices
    assert device.device == "cuda:1"
    assert device.allocated_bytes == own["stats"]["allocated_bytes.all.current"] == 300 * MIB
    assert device.reserved_bytes == own["stats"]["reserved_bytes.all.current"]
    assert device.peak_allocated_bytes == own["peak"] == 300 * MIB + 2 * GIB
    assert device.peak_reserved_bytes == own["stats"]["reserved_bytes.all.peak"]
    assert (device.retries, device.ooms) == (own["stats"]["num_alloc_retries"], 1)
    assert device.cap_bytes == own["total"] // 4
    assert [event.bytes for event in state.events if event.kind == "peak"][-1] == own["peak"]


def test_devices_are_joined_to_nvml_by_uuid_however_cuda_orders_them(machine, script):
    node = machine()
    node.set("driver", "fastest_first", "5 3")
    source = """
        import torch, tuiwatch
        tuiwatch.watch()
        kept = [torch.empty((n + 1) * GIB, dtype=torch.uint8, device=n) for n in range(2)]
        pause()
    """
    job = script(source, node.env(cuda=True) | {"CUDA_VISIBLE_DEVICES": "1,0"})
    job.next()
    [process] = snapshot(node.env())["processes"]
    joined = {each["device"]: (each["gpu_index"], each["allocated_bytes"]) for each in process["torch"]["devices"]}
    assert joined == {"cuda:0": (3, GIB), "cuda:1": (5, 2 * GIB)}


def test_a_job_on_the_cpu_shows_its_layers_and_follows_its_models(script):
    job = script("""
        import gc, torch, tuiwatch, weakref
        first = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))
        first[0].requires_grad_(False)
        second = torch.nn.Embedding(10, 3)
        tuiwatch.watch(first), tuiwatch.watch(second), tuiwatch.watch(first)
        pause(peak=tuiwatch.peak_bytes())
        first.half()
        gone = weakref.ref(second)
        del second
        pause(freed=gone() is None)
    """)
    assert job.next() == {"peak": None}
    [process] = snapshot()["processes"]
    assert process["rss_bytes"] > 0 and process["gpus"] == [] and process["torch"]["devices"] == []
    first, second = process["torch"]["models"]
    assert (first["parameters"], first["trainable_parameters"], first["devices"]) == (46, 10, {"cpu": 184})
    assert [layer["name"] for layer in first["layers"]] == ["0", "2"]
    assert (second["name"], second["bytes"]) == ("Embedding", 120)
    assert job.next() == {"freed": True}
    [model] = job.job(lambda state: len(state.models) == 1).models
    assert (model.bytes, model.layers[0].dtypes) == (92, ("float16",))


@needs("accelerate", "transformers")
def test_a_70b_model_on_six_cards_is_mapped_to_the_byte_on_a_small_screen(machine, script):
    node = machine("rtx3090x6")
    job = script(PLACED_70B + "pause()", node.env(cuda=True))
    job.next()
    [process] = snapshot(node.env())["processes"]
    [model] = process["torch"]["models"]
    block = 855_654_400 * 2
    assert (model["parameters"], model["bytes"]) == (70_553_706_496, 141_107_412_992)
    assert model["devices"] == {
        "cuda:0": 2004 * MIB + 10 * block,
        **{f"cuda:{index}": 14 * block for index in range(1, 5)},
        "cuda:5": 14 * block + 16384,
        "cpu": 2004 * MIB,
    }
    names = ["model.embed_tokens", *(f"model.layers.{n}" for n in range(80)), "model.norm", "lm_head"]
    assert [layer["name"] for layer in model["layers"]] == names
    with Terminal(env=node.env()) as terminal:
        terminal.wait_for("Layer map")
        terminal.press("l")
        terminal.wait_for("model.norm")
        lines = terminal.text.splitlines()
        terminal.press("end")
        terminal.wait_for("134570.52")
        lines += terminal.text.splitlines()
    for words in (
        ["model.embed_tokens", "cuda:0", "1,050,673,152", "2004.00"],
        ["model.layers.0-9", "×10", "cuda:0"],
        ["model.layers.66-79", "×14", "cuda:5", "22848.44"],
        ["model.norm", "cuda:5", "8,192", "0.02"],
        ["lm_head", "cpu", "2004.00", "offloaded"],
        ["cuda:0", "layers.0-9", "18324"],
        ["cuda:5", "layers.66-79", "22848"],
        ["Total", "134570.52"],
    ):
        assert any(set(words) <= set(line.split()) for line in lines), (words, lines)


def test_wrong_arguments_are_named_and_disabling_makes_everything_a_no_op(script, monkeypatch):
    source = """
        import threading, torch, tuiwatch
        try:
            tuiwatch.watch("model")
            error = None
        except TypeError as caught:
            error = str(caught)
        tuiwatch.watch(torch.nn.Linear(1, 1))
        pause(error=error, threads=[thread.name for thread in threading.enumerate()])
    """
    assert script(source).next()["error"] == "tuiwatch.watch: model must be a torch.nn.Module, not str"
    monkeypatch.setenv("TUIWATCH_DISABLE", "1")
    assert script(source).next() == {"error": None, "threads": ["MainThread"]}


def test_stage_decorates_static_and_class_methods_and_wrong_arguments_fail_as_the_body_starts(script):
    source = """
        import torch, tuiwatch
        class Steps:
            @tuiwatch.stage("static")
            @staticmethod
            def double(x): return 2 * x
            @tuiwatch.stage("class")
            @classmethod
            def names(cls): yield cls.__name__
        wrong = Steps.names("too many")
        try:
            next(wrong)
        except TypeError:
            pause(results=[Steps().double(2), *Steps.names()])
    """
    job = script(source)
    assert job.next() == {"results": [4, "Steps"]}
    assert {each.name for each in job.job(lambda state: len(state.stages) == 2).stages} == {"static", "class"}
