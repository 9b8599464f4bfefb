"""Ranks are gathered into jobs, and one that is out of line is named."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.commands import GIB, TUIWATCH, eventually, snapshot
from support.frames import NOW, allocator, frame, job, process, values
from support.monitor import Monitor
from support.terminal import Terminal
from tuiwatch.analysis.findings import findings, summarise_cluster
from tuiwatch.analysis.jobs import distributed_jobs
from tuiwatch.collect.jobs.evidence import Stalls
from tuiwatch.model.ending import Ending, Stall
from tuiwatch.model.frame import Node
from tuiwatch.model.holders import SourceLine
from tuiwatch.model.job import Group, Pace
from tuiwatch.model.layers import Layer, Model
from tuiwatch.render.documents import cluster_document
from tuiwatch.render.snapshot import cluster_text
from tuiwatch.system.ranks import group_of, rank_of

GROUP = Group("head:29500", 4)
WAITING = Stall(NOW - 99, SourceLine("train.py", 30))


IN_A_COLLECTIVE = Stall(NOW - 99, innermost=SourceLine("torch/distributed/distributed_c10d.py", 9))


def rank(number, gib=10, group=GROUP, **fields):
    state = {
        "step": 7,
        "stage": "backward",
        "pace": Pace(NOW, 0.1, 25.0),
        "devices": (allocator(peak_allocated_bytes=gib * GIB),),
    }
    return process(100 + number, gib * GIB, rank=number, group=group, job=job(**state | fields))


def cluster(*ranks, skew_s=0):
    return Node("a", frame(processes=ranks[:2])), Node("b", frame(processes=ranks[2:], time=NOW + skew_s))


def rank_messages(nodes):
    return [(each.kind, each.message) for each in summarise_cluster(nodes).findings if each.kind.startswith("rank-")]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("RANK=3 WORLD_SIZE=8 MASTER_ADDR=head MASTER_PORT=1 SLURM_PROCID=0 SLURM_NTASKS=2", (3, Group("head:1", 8))),
        ("RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=localhost", (1, Group("localhost", 2, True))),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1", (1, Group("127.0.0.1", 2, True))),
        ("SLURM_PROCID=5 SLURM_NTASKS=16 SLURM_JOB_ID=42 SLURM_STEP_ID=0", (5, Group("42:0", 16))),
        ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=77", (2, Group("77", 4))),
        ("PMI_RANK=2 PMI_SIZE=4 PMI_KVSNAME=kvs_9", (2, Group("kvs_9", 4))),
        ("SLURM_PROCID=0 SLURM_NTASKS=1", (None, None)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=42", (None, None)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=42 SLURM_STEP_ID=4294967291", (None, None)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=42 SLURM_STEP_ID=0", (0, Group("42:0", 8))),
        ("RANK=0 WORLD_SIZE=1", (0, None)),
    ],
)
def test_each_launchers_variables_give_a_rank_and_a_group(variables, expected):
    given_variables = dict(pair.split("=") for pair in variables.split())
    assert (rank_of(given_variables), group_of(given_variables)) == expected


def test_ranks_on_two_hosts_are_one_healthy_job_whatever_their_clocks_say():
    nodes = cluster(rank(0), rank(1), rank(2, 11), rank(3), skew_s=-86400)
    [found] = distributed_jobs(nodes)
    assert (found.memory_bytes, found.worst.rank, found.samples_per_s, found.hosts) == (
        (10 * GIB, 11 * GIB),
        2,
        100,
        ["a", "b"],
    )
    assert summarise_cluster(nodes).findings == []


def test_two_jobs_that_each_keep_to_a_host_stay_two():
    local = Group("localhost:29500", 2, one_host=True)
    assert len(distributed_jobs(cluster(*(rank(number % 2, group=local) for number in range(4))))) == 2


def test_a_rank_that_holds_much_more_is_named():
    [(kind, message)] = rank_messages(cluster(rank(0, 14), rank(1), rank(2), rank(3)))
    assert kind == "rank-imbalance" and message.startswith("Rank 0 on a peaks at 14.00 GiB, 40% more")
    assert rank_messages(cluster(rank(0, 14), rank(1, step=0), rank(2), rank(3))) == []


@pytest.mark.parametrize(
    "differs",
    [
        lambda number: {"passes_in_flight": 4 - number},
        lambda number: {"models": (Model("Stage", (Layer(f"blocks.{number}", "Block", 9, 9, {"cuda:0": 36}),)),)},
        lambda number: {"is_unrelated_task": True},
    ],
)
def test_the_stages_of_a_pipeline_and_unrelated_tasks_may_hold_what_they_like(differs):
    assert rank_messages(cluster(*(rank(number, 10 if number else 20, **differs(number)) for number in range(4)))) == []


@pytest.mark.parametrize(
    ("sizes", "fields", "is_named"),
    [
        ((20, 10, 10, 10), {}, True),
        ((20, 16, 13, 10), {}, False),
        ((20, 10, 10, 10), {"command": ("pretrain.py", "--pipeline-model-parallel-size", "4")}, False),
        ((20, 10, 10, 10), {"command": ("pretrain.py", "--pipeline-model-parallel-size", "1")}, True),
        ((20, 10, 10, 10), {"numbered_by_srun": True}, False),
    ],
)
def test_without_hooks_a_pipeline_is_known_by_its_slope_or_its_command(sizes, fields, is_named):
    ranks = (replace(rank(number, gib), job=None, started=NOW - 99, **fields) for number, gib in enumerate(sizes))
    assert len(rank_messages(cluster(*ranks))) == is_named


@pytest.mark.parametrize(
    ("odd", "others", "said"),
    [
        ({"stage": "forward", "stall": WAITING}, {"stall": WAITING}, "has stopped at step 7, in forward"),
        (
            {"stall": Stall(NOW, SourceLine("data.py", 5))},
            {"stall": WAITING},
            "has stopped at step 7, in backward, at data.py:5",
        ),
        (
            {"ending": Ending(NOW, killed=True)},
            {},
            "was killed at step 7, in backward, while 3 others are still running",
        ),
        ({"ending": Ending(NOW), "step": 5}, {"stall": WAITING}, "ended at step 5"),
        ({"ending": Ending(NOW), "step": 5}, {}, None),
        ({"ending": Ending(NOW - 70, "an earlier run's error")}, {}, None),
        ({"stage": "forward", "stall": WAITING}, {"stage": None, "stall": IN_A_COLLECTIVE}, "has stopped"),
        ({"ending": Ending(NOW)}, {}, None),
        ({"step": 6}, {}, None),
        ({"stage": "eval", "step": 6}, {"stall": WAITING}, None),
    ],
)
def test_a_rank_that_keeps_the_others_waiting_is_named_with_its_stage(odd, others, said):
    found = rank_messages(cluster(rank(0, **others), rank(1, **others), rank(2, **odd), rank(3, **others)))
    assert [(kind, f"Rank 2 on b {said}" in message) for kind, message in found] == [("rank-behind", True)] * bool(said)


def stalls(nodes):
    return [(each.pid, each.severity) for each in summarise_cluster(nodes).findings]


def test_ranks_that_wait_for_one_that_works_are_not_stalled_on_any_host():
    waiting = [rank(number, stall=IN_A_COLLECTIVE) for number in (1, 2, 3)]
    saving_with_the_gil = replace(rank(0), hook_error="silent", cpu_percent=99.0)
    for worker in (rank(0), saving_with_the_gil):
        assert stalls(cluster(worker, *waiting)) == []
    assert stalls(cluster(rank(0), waiting[0], waiting[1], rank(3, ending=Ending(NOW)))) == []
    assert stalls(cluster(rank(0), *waiting)[1:]) == [(102, "warning"), (103, "warning")]
    assert (101, "serious") in stalls(cluster(rank(0, stall=IN_A_COLLECTIVE), *waiting))


def test_a_rank_whose_own_gpu_a_filter_hides_is_not_compared():
    hidden = [replace(rank(number, 1), hidden_gpus=(number,)) for number in (1, 2, 3)]
    assert rank_messages(cluster(rank(0, 40), *hidden)) == []


@pytest.mark.parametrize(("cpu_percent", "is_hung"), [(0.0, True), (90.0, False)])
def test_a_rank_that_never_steps_excuses_the_others_only_while_it_works(cpu_percent, is_hung):
    scorer = replace(rank(1, step=0, devices=()), cpu_percent=cpu_percent)
    assert ((100, "serious") in stalls(cluster(rank(0, stall=IN_A_COLLECTIVE), scorer))) == is_hung


def test_a_rank_that_the_others_have_left_behind_is_stalled():
    assert stalls(cluster(rank(0, step=90), rank(1, stall=WAITING), rank(2, step=90))) == [(101, "serious")]


def test_a_host_that_does_not_answer_accuses_none_of_its_ranks():
    first, second = cluster(rank(0, stall=WAITING), rank(1, stall=WAITING), rank(2, 40, step=1), rank(3, step=1))
    assert rank_messages((first, replace(second, error="Connection refused"))) == []


def test_a_job_opens_into_its_ranks_and_a_rank_into_its_own_panes(monitor):
    after = monitor(cluster(rank(0), rank(1), rank(2, 11), rank(3))).press
    assert any(line.split()[:5] == ["4/4", "2", "10240–11264", "rank", "2"] for line in after().splitlines())
    assert "Rank 2  host b  PID 102" in after("tab", "enter", "right", "right")
    assert "▸102" in after("enter") and "blocks.0-3" in after("l")
    assert "▲ holds most" in after("escape", "escape") and "Hosts" in after("escape")


def test_the_cursor_stays_on_its_rank_when_an_earlier_one_goes(monitor):
    screens = monitor(cluster(*map(rank, range(4))))
    screens.press("tab", "enter", "right", "right")
    assert "Rank 2  host" in screens.show(cluster(*map(rank, range(1, 4))))


def test_a_double_click_opens_a_job_and_then_a_rank(monitor):
    screens = monitor(cluster(rank(0), rank(1), rank(2, 11), rank(3)))
    assert "holds most" in screens.click("4/4", times=2)
    assert "Rank 2  host" in screens.click("11264▲") and "▸102" in screens.click("11264▲", times=2)


KEYS = [*"?frslp/ x[", "enter", "escape", "tab", "up", "down", "left", "right", "end"]
CLUSTERS = st.lists(values(Node), min_size=1, max_size=2).map(tuple) | st.just(cluster(*map(rank, range(4))))


@settings(max_examples=15)
@given(st.lists(st.sampled_from(KEYS) | CLUSTERS, min_size=6, max_size=20), st.sampled_from([1, 9, 80, 160]))
def test_no_cluster_and_no_key_breaks_the_screen(happenings, width):
    with Monitor(cluster(*map(rank, range(4))), size=(width, 1 + width // 4)) as screens:
        for happening in happenings:
            text = screens.burst(happening) if isinstance(happening, str) else screens.show(happening)
            assert text.replace("\n", "").isprintable()


@given(CLUSTERS)
def test_no_cluster_breaks_a_snapshot(nodes):
    assert all(line.isprintable() for line in cluster_text(nodes).split("\n"))
    assert len(cluster_document(nodes)["hosts"]) == len(nodes)


def test_a_real_rank_that_hangs_while_the_other_waits_is_found(machine, script):
    node = machine()
    source = """
        import torch, tuiwatch.hook.tracking.steps
        tuiwatch.hook.tracking.steps.STALL_S = 0.5
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        for step in range(9):
            loss = model(torch.ones(2)).sum()
            if step == 5 and torch.distributed.get_rank() == 1:
                time.sleep(120)
            loss.backward(), optimizer.step()
    """
    torchrun = [TUIWATCH.replace("bin/tuiwatch", "bin/torchrun"), "--standalone", "--local-addr=127.0.0.1"]
    launched = script(source, node.env(), launcher=(TUIWATCH, "run", *torchrun, "--nproc-per-node=2"))
    try:
        [finding] = eventually(
            lambda: [each for each in snapshot(node.env())["findings"] if each["kind"] == "rank-behind"], 120
        )
        assert "Rank 1" in finding["message"] and "step 5, in forward" in finding["message"]
        with Terminal(env=node.env(), size=(100, 30)) as terminal:
            terminal.wait_for("2/2")
            terminal.press("r")
            terminal.wait_for("1 stalled")
            terminal.press("escape")
            terminal.wait_for("Processes")
    finally:
        launched.process.terminate()
        launched.process.wait(60)


@pytest.mark.parametrize(("age_s", "found"), [(600, []), (1900, ["warning"])])
def test_a_job_whose_only_sign_of_work_is_its_cpu_is_a_warning_after_half_an_hour(age_s, found):
    spinning = frame(processes=[process(job=job(step=7, stall=Stall(NOW - age_s, is_cpu_busy=True)))])
    assert [each.severity for each in findings(Stalls().judged(spinning)) if each.kind == "stalled"] == found
