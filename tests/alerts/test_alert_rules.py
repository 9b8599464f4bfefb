"""Which frames make an alert, and that each is sent once."""

from dataclasses import replace

import pytest

from support.commands import GIB
from support.frames import NOW, frame, gpu, job, oom, process
from tuiwatch.alerts.alert import program_and_script
from tuiwatch.alerts.delivery import AlertSettings, Delivery, Receiver
from tuiwatch.alerts.events import HostAlerts
from tuiwatch.analysis.selection import Selection
from tuiwatch.cli.alerts import EVENTS
from tuiwatch.masking import mask_command
from tuiwatch.model.ending import Ending, Stall
from tuiwatch.model.frame import Node
from tuiwatch.model.holders import SourceLine
from tuiwatch.model.job import Group

IDLE, BUSY, HOOKED = frame(), frame(processes=[process()]), frame(processes=[process(job=job())])
LOST = frame([gpu(state="lost")])
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory."


def told(*seconds, on=EVENTS):
    """Each is a frame or a cluster, a second after the last."""
    sent = []
    alerts = HostAlerts(Delivery(AlertSettings((Receiver("list", sent.append),), frozenset(on)), pytest.fail))
    for second, each in enumerate(seconds):
        nodes = each if isinstance(each, tuple) else (Node("node-a", each),)
        alerts.pass_through(
            tuple(replace(node, frame=replace(node.frame, time=NOW + second)) for node in nodes), second
        )
    alerts.close()
    return sent


def events(*seconds, **options):
    return ["+".join(alert.events) for alert in told(*seconds, **options)]


def hooked(**fields):
    return frame(processes=[process(job=job(**fields), **({"gpus": ()} if "ending" in fields else {}))])


def test_a_job_with_no_hook_ends_with_no_status_and_frees_its_gpu():
    ended, free = told(BUSY, *[IDLE] * 40)
    assert "How it ended is unknown" in ended.document()["text"]
    assert free.lines == ["GPU 0 on node-a is free."]


def test_what_was_so_at_the_start_is_no_news():
    assert events(*[IDLE] * 20) == events(*[LOST] * 5) == []
    assert events(*[hooked(events=(oom(),), ending=Ending(NOW - 5, OUT_OF_MEMORY))] * 5, *[IDLE] * 5) == []


def test_flicker_and_the_gap_between_two_jobs_are_no_news():
    assert events(BUSY, IDLE, BUSY, IDLE, *[BUSY] * 20) == []
    assert events(BUSY, *[IDLE] * 5, *[frame(processes=[process(101)])] * 20) == ["ended"]
    assert events(IDLE, LOST, IDLE, LOST, LOST) == ["finding"]


@pytest.mark.parametrize(
    "silent",
    [frame([gpu(state="stale")]), frame([]), frame([gpu(processes_listed=False)]), (Node("node-a", IDLE, "silent"),)],
)
def test_silence_is_no_free_gpu_and_no_ended_job(silent):
    assert events(BUSY, *[silent] * 30, BUSY) == []


def test_a_filter_hides_jobs_but_does_not_free_their_gpus():
    mine = Selection(users=frozenset({"ml"})).apply
    other = process(101, GIB // 2, user="bob")
    shared = [mine(frame(processes=[process(), other])), *[mine(frame(processes=[other]))] * 20]
    assert events(*shared) == ["ended"]
    assert events(*shared, *[IDLE] * 12) == ["ended", "free"]


@pytest.mark.parametrize("on", ["oom", "failed", "oom failed finding"])
def test_a_fatal_oom_is_one_alert(on):
    errors = (oom(time=NOW + 1),)
    dead = hooked(events=errors, ending=Ending(NOW + 2, OUT_OF_MEMORY))
    assert events(HOOKED, hooked(events=errors), *[dead] * 8, on=on.split()) == ["failed+oom"]


def test_a_row_of_caught_ooms_is_one_alert():
    assert events(HOOKED, *(hooked(events=(oom(time=NOW + second),)) for second in range(1, 20))) == ["oom"]


def test_an_oom_that_was_told_is_not_told_again_with_the_end():
    errors = (oom(time=NOW + 1),)
    seconds = [HOOKED, *[hooked(events=errors)] * 6, hooked(events=errors, ending=Ending(NOW + 7, OUT_OF_MEMORY))]
    assert events(*seconds) == ["oom", "failed"]
    assert events(*seconds, on=["oom"]) == ["oom"]


def test_the_oom_that_ends_a_job_is_told_though_an_earlier_one_was():
    caught, fatal = oom(time=NOW + 1), oom(time=NOW + 7)
    dead = hooked(events=(caught, fatal), ending=Ending(NOW + 7, OUT_OF_MEMORY))
    assert events(HOOKED, *[hooked(events=(caught,))] * 6, dead, on=["oom"]) == ["oom", "failed+oom"]


@pytest.mark.parametrize(
    ("ending", "sent"), [({"killed": True}, ["ended"]), ({}, ["ended"]), ({"error": "KeyError"}, ["failed", "ended"])]
)
def test_a_worker_that_ends_while_its_job_goes_on_is_news_only_if_it_failed(ending, sent):
    def both(main=None, worker=None):
        jobs = job(launch="a", ending=main), job(launch="a", ending=worker)
        return frame(processes=[process(100 + n, started=NOW - 9 + n, job=each) for n, each in enumerate(jobs)])

    gone = Ending(NOW + 1, **ending)
    assert events(both(), *[both(worker=gone)] * 15, both(Ending(NOW + 16), gone)) == sent


def test_a_ranks_helper_that_ends_is_no_news():
    def both(ending=None):
        rank = process(rank=0, group=Group("g", 2), job=job(launch="a"))
        return frame(processes=[rank, process(101, job=job(launch="a", is_helper=True, ending=ending))])

    assert events(both(), *[both(Ending(NOW + 1))] * 15) == []


def test_each_run_of_a_sweep_under_srun_has_its_own_end():
    def tasks(ending=None):
        shared = {"launch": "slurm-1-0", "is_unrelated_task": True}
        jobs = job(**shared), job(started=NOW - 9, ending=ending, **shared)
        return frame(processes=[process(n, rank=n, group=Group("1:0", 2), job=each) for n, each in enumerate(jobs)])

    assert events(tasks(), *[tasks(Ending(NOW + 1))] * 3) == ["ended"]


def test_a_finding_about_a_rank_is_sent_for_its_own_host_whatever_its_words_say():
    def cluster(**late):
        jobs = job(step=7, stall=Stall(NOW - 99) if late else None), job(step=6, **late)
        ranks = (process(9, rank=n, group=Group("g", 2), job=each) for n, each in enumerate(jobs))
        return tuple(Node(name, frame(processes=[each])) for name, each in zip("ab", ranks, strict=True))

    first, *_ = told(cluster(), cluster(stage="wait on a lock", stall=Stall(NOW - 99)))
    assert (first.finding.kind, first.host) == ("rank-behind", "b")


@pytest.mark.parametrize(
    "words",
    [
        ["--notify", "curl -u ann:s3cr3t -d @- host/s3cr3t"],
        ["--notify=mail s3cr3t"],
        ["--slack-webhook", "http://host/s3cr3t"],
        ["--webhook_url=http://host/s3cr3t"],
        ["https://hooks.slack.com/services/T0/B0/s3cr3t"],
        ["https://discord.com/api/webhooks/12/s3cr3t"],
    ],
)
def test_a_receiver_s_arguments_and_a_job_s_own_webhook_are_masked(words):
    assert "s3cr3t" not in " ".join(mask_command(["program", *words]))


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("/opt/env/bin/python3.12 -u -X utf8 /home/ann/train.py --config x.py", "python3.12 train.py"),
        ("python -W ignore ./train x", "python train"),
        ("python -um package.train x.py", "python -m package.train"),
        ("python -mtrain x", "python -mtrain"),
        ("python -c x", "python"),
        ("python -uc x", "python"),
        ("python - x", "python"),
        ("torchrun --rdzv-id x --standalone train.py x", "torchrun train.py"),
        ("accelerate launch -m package.train x", "accelerate -m package.train"),
        ("env KEY=x.py srun -c 8 -m x python train.py x", "env train.py"),
        ("bash sweep.sh x", "bash sweep.sh"),
        ("wandb login x", "wandb"),
        ("curl -m x https://host/x.sh", "curl"),
    ],
)
def test_an_alert_names_the_program_and_its_script_and_no_other_argument(command, said):
    assert program_and_script(command.split()) == program_and_script([command]) == said


def test_an_alert_holds_an_errors_type_and_a_lines_place_but_the_text_of_neither():
    stall = Stall(NOW - 900, SourceLine("/home/ann/train.py", 7, "main", "login(s3cr3t)"))
    stalled, failed = told(HOOKED, hooked(stall=stall), hooked(ending=Ending(NOW + 2, "KeyError: s3cr3t")))
    assert "train.py:7" in stalled.document()["finding"]["message"] and failed.lines[-1].endswith("failed: KeyError")
    assert "s3cr3t" not in f"{stalled.document()}{failed.document()}"


@pytest.mark.parametrize("other_works", [True, False])
def test_rank_0_sends_no_alert_while_it_waits_for_a_rank_on_another_host(other_works):
    def cluster(*stalls):
        ranks = (process(9, rank=n, group=Group("g", 2), job=job(step=7, stall=each)) for n, each in enumerate(stalls))
        return tuple(Node(f"n{n}", frame(processes=[each])) for n, each in enumerate(ranks))

    stall = Stall(NOW - 900)
    assert bool(told(cluster(None, None), cluster(stall, None if other_works else stall))) != other_works


def test_128_ranks_end_as_one_job_and_the_cause_is_named():
    def cluster(ending_of):
        def rank(n):
            return process(100 + n, rank=n, group=Group("g", 128), job=job(rank=n, ending=ending_of(n)))

        return tuple(Node(f"n{h}", frame(processes=map(rank, range(8 * h, 8 * h + 8)))) for h in range(16))

    cause = Ending(NOW + 1, killed=True, oom_killed=True, oom_evidence="cgroup")
    first = cluster(lambda n: cause if n == 77 else None)
    rest = cluster(lambda n: cause if n == 77 else Ending(NOW + 3, "RuntimeError: Connection reset"))
    [alert] = told(cluster(lambda _: None), first, first, rest, rest)
    assert (alert.events, alert.host, alert.oom_killer, len(alert.members)) == (("killed",), "n9", True, 128)
    assert events(cluster(lambda _: None), *[first] * 15, rest, rest) == ["killed"]


@pytest.mark.parametrize(
    "words",
    [
        ["--notify", "https://ann:s3cr3t@host/s3cr3t?a=s3cr3t"],
        ["--notify=https://host?s3cr3t"],
        ["-c", "tuiwatch --notify 'https://s3cr3t@host/a&b=s3cr3t'"],
    ],
)
def test_our_own_command_line_hides_the_url(words):
    masked = " ".join(mask_command(["program", *words]))
    assert "s3cr3t" not in masked
    assert "host/***" in masked or "host?***" in masked
