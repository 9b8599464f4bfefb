"""The rules that tell a stage from a job's calls, with no torch: the test plays the job and the allocator."""

import random
import sys
from array import array
from types import SimpleNamespace

import pytest

from tuiwatch.allocator_layout import CURRENT, PEAK, STATISTIC_WORDS, Counters
from tuiwatch.hook.allocator.peaks import AllocatorPeaks
from tuiwatch.hook.endings.last_moments import LastMoments
from tuiwatch.hook.models.counting import TensorCounter
from tuiwatch.hook.thread_state import ThreadLocal
from tuiwatch.hook.tracking import repeated_steps
from tuiwatch.hook.tracking.detection import Call, Detector
from tuiwatch.hook.tracking.stages import EventLog, Stages
from tuiwatch.hook.tracking.steps import StepCounter
from tuiwatch.wire.jobs import LONGEST_STAGE


def tensor(*shape, dtype="float32"):
    return SimpleNamespace(shape=shape, dtype=dtype)


TOKENS = tensor(4, 100, dtype="int64")


class Module:
    def __init__(self, has_weights=True):
        self.training, self._parameters = True, {"weight": object()} if has_weights else {}

    def generate(self, job, sizes):
        for size in sizes:
            job.call(self, size, grad=False)


class Reward(Module):
    pass


class Optimizer:
    def __init__(self, module):
        self.param_groups = [{"params": list(module._parameters.values())}]


class NoCounting(TensorCounter):
    def __init__(self):
        tensors = {"is_tensor": bool, "requires_grad": bool, "batch_bytes": lambda inputs: {}}
        tensors["inputs"] = lambda args, _: tuple((0, None, each.shape, each.dtype) for each in args)
        super().__init__(SimpleNamespace(torch=SimpleNamespace(_C=None), **tensors))

    def count(self, context):
        self.needs_count = False
        return True


class Job:
    """Each call takes the bytes that it holds at its peak."""

    def __init__(self, shortcuts=False):
        self.words = array("q", [0] * STATISTIC_WORDS)
        self.words[PEAK] = 1
        cuda = SimpleNamespace(benchmarks_cudnn=bool, ready=bool, in_place=None, capturing=bool)
        cuda.wait_for_counters = lambda index: Counters(self.words[CURRENT], self.words[PEAK])
        self.allocator = AllocatorPeaks(cuda, passive=False)
        self.allocator.words = [(0, memoryview(self.words))]
        self.steps, local = StepCounter(moments := LastMoments()), ThreadLocal()
        self.stages, self.thread = Stages(self.allocator, EventLog(), self.steps, moments), local.thread
        self.grad, self.shortcuts, self.shortened = True, shortcuts, 0
        graphs = None  # These jobs capture no CUDA graph.
        self.detector = Detector(lambda: self.grad, lambda: -1, local, self.stages, self.steps, NoCounting(), graphs)

    def uses(self, size):
        self.words[PEAK] = max(self.words[PEAK], self.words[CURRENT] + size)

    def repeats(self, event, *subject):
        task = self.shortcuts and self.thread.repeater and self.thread.repeater.repeats(event, *subject)
        self.shortened += bool(task)
        return task

    def call(self, module, size=1, grad=True, given=TOKENS):
        self.grad, call = grad, (module, (given,), {})
        answer = self.repeats(repeated_steps.MODEL_CALLED, *call) or self.detector.module_called(*call, sys._getframe())
        self.uses(size)
        if answer is Call.REPORT_RETURN:
            self.detector.module_returned()
        self.grad = True

    def backward(self, size=1):
        self.thread.in_backward = True
        task = self.repeats(repeated_steps.BACKWARD_BEGINS) or self.detector.backward_begins()
        self.uses(size)
        self.thread.in_backward = False
        self.repeats(repeated_steps.BACKWARD_ENDS) or self.detector.backward_ends(task)

    def step(self, optimizer, size=1):
        self.repeats(repeated_steps.STEP_BEGINS, optimizer) or self.detector.step_begins(optimizer)
        self.uses(size)
        self.repeats(repeated_steps.STEP_ENDS, optimizer) or self.detector.step_ends(optimizer)

    def train(self, model, optimizer, sizes=(1, 1, 1)):
        self.call(model, sizes[0])
        self.backward(sizes[1])
        self.step(optimizer, sizes[2])

    def seen(self):
        """Each stage's count and peak."""
        self.stages.switch(self.detector.task(), None)
        return {row.name: (row.count, row.peak_allocated_bytes) for row in self.stages.rows([])}


@pytest.fixture
def job():
    return Job()


@pytest.fixture
def model():
    return Module()


@pytest.fixture
def optimizer(model):
    return Optimizer(model)


def test_each_stage_of_a_training_loop_has_its_own_peak(job, model, optimizer):
    for sizes in [(30, 50, 20), (40, 10, 10), (10, 10, 25)]:
        job.train(model, optimizer, sizes)
    assert job.seen() == {"forward": (3, 40), "backward": (3, 50), "optimizer": (3, 25)}
    assert job.steps.step == 3


def test_a_loss_is_a_part_of_forward(job, model):
    job.call(model, 10)
    job.call(Module(has_weights=False), 70)
    job.backward(5)
    assert job.seen() == {"forward": (1, 70), "backward": (1, 5)}


def test_accumulated_gradients_make_one_step(job, model, optimizer):
    for _ in range(4):
        job.call(model)
        job.backward()
    job.step(optimizer)
    assert (job.seen(), job.steps.step) == ({"forward": (4, 1), "backward": (4, 1), "optimizer": (1, 1)}, 1)


def test_a_loop_without_gradients_is_one_evaluation(job, model, optimizer):
    job.train(model, optimizer)
    model.training = False
    for size in (5, 90, 5):
        job.call(model, size, grad=False)
    assert job.seen()["eval"] == (1, 90)
    assert job.detector.eval_check.result() is None


def test_a_model_in_eval_mode_trains_if_backward_follows(job, model, optimizer):
    model.training = False
    job.train(model, optimizer, (60, 1, 1))
    assert job.seen() == {"forward": (1, 60), "backward": (1, 1), "optimizer": (1, 1)}
    assert job.detector.eval_check.result() is None


def test_evaluation_with_gradients_is_known_once_training_goes_on(job, model, optimizer):
    job.train(model, optimizer)
    model.training = False
    job.call(model, 80)
    model.training = True
    job.train(model, optimizer)
    assert job.seen()["eval"] == (1, 80)
    assert job.detector.eval_check.result().model == "Module"


def test_a_teachers_call_is_a_part_of_forward(job, model, optimizer):
    teacher = Module()
    teacher.training = False
    for _ in range(3):
        job.call(teacher, 45, grad=False)
        job.train(model, optimizer)
    assert job.seen() == {"forward": (3, 45), "backward": (3, 1), "optimizer": (3, 1)}


def test_a_gans_two_optimizers_make_one_step(job):
    pairs = [(module, Optimizer(module)) for module in (Module(), Module())]
    for _ in range(5):
        for pair in pairs:
            job.train(*pair)
    assert (job.seen()["optimizer"], job.steps.step) == ((10, 1), 5)


def test_the_users_stage_holds_those_inside_it(job, model, optimizer):
    job.detector.enter(token := object(), "epoch", counts=True)
    job.train(model, optimizer, (10, 30, 20))
    job.detector.leave(token)
    job.train(model, optimizer, (99, 1, 1))
    assert job.seen() == {"epoch": (1, 30), "forward": (2, 99), "backward": (2, 30), "optimizer": (2, 20)}


def peaks(job):
    return {name: peak for name, (_, peak) in job.seen().items() if name not in ("forward", "backward", "optimizer")}


def test_generation_begins_and_ends_within_one_models_evaluation(job, model):
    job.call(model, 20, grad=False)
    model.generate(job, [30, 40, 10])
    assert (job.stages.current, job.detector.task().detected) == ("generate", "eval")
    job.call(model, 90, grad=False)
    assert job.stages.current == "eval"
    assert job.seen() == {"eval": (1, 90), "generate": (1, 40)}


def test_the_stack_is_not_read_for_each_token(job, model, monkeypatch):
    looks = []
    monkeypatch.setattr("tuiwatch.hook.tracking.detection._is_generating", lambda _: looks.append(1) or True)
    model.generate(job, [1] * 50)
    assert len(looks) == 1


def test_even_a_short_generation_is_not_taken_for_a_teachers_call(job, model, optimizer):
    generator, reward = Module(), Reward()
    generator.generate(job, [30])
    job.call(reward, 20, grad=False)
    job.train(model, optimizer)
    assert peaks(job) == {"eval": 30, "generate": 30, "eval: Reward": 20}


@pytest.mark.parametrize("name", ["generate", "eval"])
def test_the_users_stage_of_the_same_name_counts_once(job, model, name):
    for size in (40, 10):
        job.detector.enter(token := object(), name, counts=True)
        model.generate(job, [size, 5])
        job.detector.leave(token)
    assert job.seen() == {"eval": (2, 40), "generate": (2, 40)}


@pytest.mark.parametrize("width", [64, 8])
def test_an_encoder_and_its_decoder_are_one_evaluation(job, width):
    encoder, decoder, batch = Module(), Reward(), tensor(4, 64)
    for _ in range(5):
        job.call(encoder, 10, grad=False, given=batch)
        job.call(decoder, 20, grad=False, given=tensor(4, width))
    assert job.seen() == {"eval": (1, 20)}


def test_models_that_are_given_the_same_batch_have_a_row_each(job):
    models, batches = [Module(), Module(), Reward()], [tensor(4, 64) for _ in range(3)]
    for batch in batches:
        for model, size in zip(models, (30, 10, 20), strict=True):
            job.call(model, size, grad=False, given=batch)
    assert job.seen() == {"eval": (1, 30), "eval: Module": (3, 30), "eval: Module #2": (3, 10), "eval: Reward": (3, 20)}


def test_models_of_one_class_are_named_as_trained_or_frozen(job, model, optimizer):
    reference = Module()
    job.detector.optimizer_made(optimizer)
    for each in (model, reference):
        job.detector.counter.registry.built(each, None, is_parameter=True)
    job.call(reference, 10, grad=False)
    job.call(model, 20, grad=False)
    assert peaks(job) == {"eval": 20, "eval: frozen Module": 10, "eval: trained Module": 20}


def test_teachers_get_no_rows_beside_their_students_evaluation(job, model, optimizer):
    teachers = [Reward(), Reward()]
    for _ in range(3):
        for teacher in teachers:
            job.call(teacher, 45, grad=False)
        job.train(model, optimizer)
    job.call(model, 20, grad=False)
    assert peaks(job) == {"eval": 20}


def test_the_parts_of_one_model_share_its_row(job, model):
    model._modules = {"text": Module(), "image": Reward()}
    job.detector.counter.registry.name(model)
    for part in model._modules.values():
        job.call(part, 10, grad=False)
    assert peaks(job) == {"eval": 10}


def test_a_model_that_replaces_a_freed_one_adds_no_row(job):
    for size in (10, 30, 20):
        job.call(Module(), size, grad=False)
    assert peaks(job) == {"eval": 30}


def test_the_models_rows_are_bounded(job):
    for size, model in enumerate([type(f"Net{number}" * 30, (Module,), {})() for number in range(300)]):
        job.call(model, size, grad=False)
    found = peaks(job)
    assert (len(found), found["eval: other models"], found["eval"]) == (10, 299, 299)
    assert max(map(len, found)) <= LONGEST_STAGE


def test_generation_does_not_make_the_training_batches_vary(job, model, optimizer):
    for _ in range(3):
        for length in (100, 1, 1):
            job.call(model, grad=False, given=tensor(4, length, dtype="int64"))
        job.train(model, optimizer)
    assert not job.detector.batches().varies


@pytest.mark.parametrize("seed", range(20))
def test_the_short_cut_for_repeated_steps_changes_no_result(seed, model, optimizer):
    def run(job):
        chance = random.Random(seed)
        for _ in range(60):
            job.train(model, optimizer, [chance.choice([10] * 30 + [chance.randrange(100)]) for _ in range(3)])
            if chance.random() < 0.05:
                job.call(model, chance.randrange(100), grad=False)
            if chance.random() < 0.05:
                job.call(model)
                job.backward()
        return job.seen(), job.steps.step, job.allocator.gpus[0].hidden_bytes

    short = Job(shortcuts=True)
    assert run(short) == run(Job())
    assert short.shortened > 50
