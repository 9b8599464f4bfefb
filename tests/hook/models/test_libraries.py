"""Stages are detected in the ways that people really train."""

import json

import pytest

from support.commands import TUIWATCH, tuiwatch
from support.versions import TORCH, needs

RUN = (TUIWATCH, "run")


def counts(job):
    state = job.job()
    assert (state.eval_with_grad, state.notes) == (None, ())
    return {"steps": state.step} | {stage.name: stage.count for stage in state.stages}


def test_accumulation_checkpointing_amp_and_training_in_eval_mode(machine, script):
    job = script(
        """
        import torch
        from torch.utils.checkpoint import checkpoint
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.second, self.third = (torch.nn.Linear(64, 64) for _ in range(3))
            def forward(self, x):
                x = checkpoint(self.second, self.first(x), use_reentrant=True)
                return checkpoint(self.third, x, use_reentrant=False)
        model, criterion = Net().cuda().eval(), torch.nn.MSELoss()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler, x = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)(), torch.zeros(8, 64, device="cuda")
        for _ in range(3):
            for _ in range(4):
                with torch.autocast("cuda"):
                    loss = criterion(model(x), x)
                scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        pause()
        """,
        machine().env(cuda=True),
        launcher=RUN,
    )
    job.next()
    assert counts(job) == {"steps": 3, "forward": 12, "backward": 12, "optimizer": 3}
    assert [model.name for model in job.job().models] == ["Net"]
    assert {event.stage for event in job.job().events} <= {None, "forward", "backward", "optimizer"}


COMPILED = """
    from tuiwatch import mark
    import torch, tuiwatch
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 8)).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    if "--watch" in sys.argv:
        tuiwatch.watch(model, optimizer)
    graphs, x = [], torch.ones(4, 8, device="cuda")
    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    cannot_enter = torch.__version__.startswith(("2.3.", "2.4.", "2.5."))

    @tuiwatch.stage("inside")
    def loss_of(x):
        mark("traced")
        if cannot_enter:
            return model(x).sum()
        with tuiwatch.stage("nested"):
            return model(x).sum()

    def whole_step():
        model(x).mean().backward()
        optimizer.step()
        tuiwatch.mark("stepped")

    as_module = torch.compile(model, backend=backend, fullgraph=True)
    as_function = torch.compile(loss_of, backend=backend, fullgraph=True)
    for forward in (lambda x: as_module(x).sum(), as_function):
        for _ in range(3):
            forward(x).backward()
            optimizer.step()
    with torch.no_grad():
        as_module(x)
    pause(graphs=graphs)
    with_breaks = torch.compile(whole_step, backend=backend)
    for _ in range(3):
        with_breaks()
    exported = torch.export.export(model, (x,))
    pause(graphs=len(graphs), exported=exported.graph_module.code, traced=torch.fx.symbolic_trace(model).code)
"""


@pytest.mark.fresh_python
def test_torch_compile_makes_the_same_graphs_and_stages_are_still_seen(gpu, script):
    env = gpu.env(cuda=True)
    bare = script(COMPILED, env | {"TUIWATCH_DISABLE": "1"})
    hooked = [script(COMPILED, env, launcher=RUN), script(COMPILED, env, arguments=["--watch"])]
    expected = bare.next()
    # In 2.2, the compiler takes the hooks off every optimizer.
    stepping = {"steps": 6, "optimizer": 6} if TORCH >= (2, 3) else {"steps": 0}
    for job in hooked:
        assert job.next() == expected
        assert counts(job) == {"forward": 6, "backward": 6, "eval": 1, **stepping}
        assert [model.name for model in job.job().models] == ["Sequential"]
    expected = bare.next()
    for job in hooked:
        assert job.next() == expected
        assert (counts(job)["backward"], counts(job)["eval"]) == (9, 1)
        assert job.stderr.count("\n") == bare.stderr.count("\n"), job.stderr


@needs("transformers")
def test_the_hugging_face_trainer(machine, script):
    job = script(
        """
        import torch, transformers
        config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=100, bos_token_id=0, eos_token_id=0)
        model = transformers.GPT2LMHeadModel(config)
        data = [{"input_ids": torch.arange(16), "labels": torch.arange(16)}] * 16
        options = transformers.TrainingArguments(
            "out", max_steps=4, per_device_train_batch_size=2, gradient_accumulation_steps=2, eval_strategy="steps",
            eval_steps=2, save_strategy="no", report_to=[], skip_memory_metrics=False, disable_tqdm=True,
            gradient_checkpointing=True,
        )
        trainer = transformers.Trainer(model, options, train_dataset=data, eval_dataset=data)
        trainer.train()
        pause()
        """,
        machine().env(cuda=True) | {"CUDA_VISIBLE_DEVICES": "0"},
        launcher=RUN,
    )
    job.next()
    assert counts(job) == {"steps": 4, "forward": 8, "backward": 8, "optimizer": 4, "eval": 2}
    state = job.job()
    assert [model.name for model in state.models] == ["GPT2LMHeadModel"]
    assert state.devices[0].optimizer_bytes >= 2 * state.models[0].bytes


@needs("lightning")
def test_lightning(gpu, script):
    job = script(
        """
        import lightning, torch
        class Net(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.encoder, self.head = torch.nn.Linear(8, 8), torch.nn.Linear(8, 1)
            def training_step(self, batch):
                return self.head(self.encoder(batch)).mean()
            def validation_step(self, batch):
                self.head(self.encoder(batch))
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        loader = torch.utils.data.DataLoader(torch.ones(12, 8), batch_size=4)
        trainer = lightning.Trainer(
            max_epochs=2, devices=1, logger=False, enable_checkpointing=False, enable_progress_bar=False
        )
        trainer.fit(model := Net(), loader, loader)
        pause()
        """,
        gpu.env(cuda=True),
        launcher=RUN,
    )
    job.next()
    assert counts(job) == {"steps": 6, "forward": 6, "backward": 6, "optimizer": 6, "eval": 3}
    assert [(model.name, model.parameters) for model in job.job().models] == [("Net", 81)]
    job.finish()
    [model] = json.loads(tuiwatch("report", "--json").stdout)["ranks"][0]["models"]
    assert model["devices"] == {"cuda:0": 4 * 81} and "moved them off the GPU" in model["note"]


def test_transforms_losses_and_frozen_helpers_belong_to_the_stage_that_they_serve(gpu, script):
    job = script(
        """
        import threading, torch
        class Slow(torch.nn.Module):
            forward = staticmethod(time.sleep)
        encoder, student, teacher = (torch.nn.Linear(8, 8).cuda() for _ in range(3))
        class Listing(torch.nn.Linear):
            parameters = lambda self: [self.weight]
        never_called = Listing(1, 1)
        transform, criterion, x = torch.nn.ReLU(), torch.nn.MSELoss(), torch.ones(8, device="cuda")
        optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
        for step in range(6):
            with torch.no_grad():
                latent = encoder(transform(x))
            output = student(latent)
            with torch.no_grad():
                target = teacher(latent)
            criterion(output, target).backward()
            optimizer.step()
            if step == 0:
                threading.Thread(target=Slow(), args=[999], daemon=True).start()
        pause()
        for _ in range(5):
            batch = transform(x)
            with torch.no_grad():
                output = student(batch)
            criterion(output, x)
        pause()
        def fail():
            raise KeyError
        try:
            optimizer.step(fail)
        except KeyError:
            import tuiwatch
            with tuiwatch.stage("load"):
                pass
        pause()
        """,
        gpu.env(cuda=True),
        launcher=RUN,
    )
    job.next()
    assert counts(job) == {"steps": 6, "forward": 6, "backward": 6, "optimizer": 6}
    job.next()
    assert counts(job) == {"steps": 6, "forward": 6, "backward": 6, "optimizer": 6, "eval": 1}
    job.next()
    assert job.job().stage is None
