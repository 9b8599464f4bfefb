import random

import pytest

from support.commands import TUIWATCH, snapshot
from support.frames import layer
from support.timings import timed_job
from tuiwatch.analysis.step_time import slow_rank
from tuiwatch.model.layers import Model

LOADING, WAITING = (80, 30, 70, 12, 8), (2, 30, 148, 12, 8)


def named(*jobs):
    found = slow_rank(enumerate(jobs))
    return found and (found.rank, found.stage, found.clock)


@pytest.mark.parametrize(
    "others", [WAITING, (2, 30, 70, 12, 86), (2, 108, 70, 12, 8)], ids=["in backward", "in item()", "in forward"]
)
@pytest.mark.parametrize("count", [1, 7])
def test_a_rank_that_is_slow_to_load_is_named_wherever_the_others_wait(others, count):
    assert named(*[timed_job(others)] * count, timed_job(LOADING)) == (count, "data", "CPU")


def test_a_slow_gpu_is_found_on_its_own_clock():
    on_cpu = (2, 10, 20, 3, 165)
    slow, quick = timed_job(on_cpu, (1, 65, 120, 12, 2)), timed_job(on_cpu, (1, 30, 155, 12, 2))
    assert named(slow, quick) == (0, "forward", "GPU")
    assert named(timed_job(on_cpu), quick) is None


@pytest.mark.parametrize(
    "splits",
    [
        [LOADING],
        [LOADING, LOADING, WAITING],
        [(9, 30, 141, 12, 8), WAITING],
        [LOADING, (2, 30, 70, 12, 8)],
        [(2, 90, 70, 12, 8), (2, 30, 70, 12, 68)],
    ],
    ids=["alone", "two are slow", "a small share", "not in lockstep", "waiting for one that logs"],
)
def test_none_is_named_unless_it_is_clear(splits):
    assert named(*map(timed_job, splits)) is None


def test_noise_names_none():
    chance = random.Random(0)
    for _ in range(200):
        ranks = ([ms * chance.uniform(0.88, 1.12) for ms in (20, 60, 100, 12, 8)] for _ in range(chance.randint(2, 8)))
        assert named(*map(timed_job, ranks)) is None


def test_the_stages_of_a_pipeline_name_none():
    head = (Model("Net", (layer("head"),)),)
    assert named(timed_job(LOADING), timed_job(WAITING, models=head)) is None
    assert named(timed_job(LOADING, passes_in_flight=2), timed_job(WAITING, passes_in_flight=1)) is None


@pytest.mark.parametrize(("sleeps_s", "expected"), [((0, 0.01), (1, "data")), ((0.01, 0.01), None)])
def test_of_real_ranks_only_one_with_a_slower_dataset_is_named(machine, script, tmp_path, sleeps_s, expected):
    source = f"""
        import torch
        rank = int(sys.argv[1])
        torch.distributed.init_process_group("gloo", "file://{tmp_path}/group", rank=rank, world_size=2)
        class Samples(torch.utils.data.Dataset):
            def __len__(self):
                return 160
            def __getitem__(self, index):
                time.sleep({sleeps_s}[rank])
                return torch.ones(2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        for batch in torch.utils.data.DataLoader(Samples(), batch_size=4):
            model(batch).sum().backward()
            optimizer.step()
        pause()
    """
    env = machine().env()
    ranks = [script(source, env, launcher=(TUIWATCH, "run"), arguments=[rank]) for rank in "01"]
    for rank in ranks:
        rank.next()
        rank.job(lambda job: job.step == 40 and job.timing)
    [job] = snapshot(env)["jobs"]
    slow = job["slow_rank"]
    assert (slow and (slow["rank"], slow["stage"])) == expected and job["samples_per_s"] > 0
