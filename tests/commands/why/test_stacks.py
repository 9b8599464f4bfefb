"""Where real jobs are stuck."""

import json
import signal
import sys
from contextlib import closing

from support.commands import tuiwatch
from support.jobs import Script
from support.programs import program
from support.sshd import Site
from support.terminal import Terminal

RANK = """
    import os, threading, torch, tuiwatch
    kept = torch.empty(MIB, device="cuda")
    tuiwatch.watch()
    def save():
        pause()
    def wait_for_the_others():
        pause()
    threading.Thread(target=time.sleep, args=(99,), name="loader", daemon=True).start()
    save() if os.environ["RANK"] == "1" else wait_for_the_others()
"""


def as_rank(rank):
    return {"RANK": str(rank), "WORLD_SIZE": "3", "MASTER_ADDR": "a", "MASTER_PORT": "1"}


def test_the_rank_that_differs_comes_first(gpu, script):
    ranks = [script(RANK, gpu.env(cuda=True) | as_rank(rank)) for rank in range(3)]
    for each in ranks:
        each.next()
    text = tuiwatch("stacks", env=gpu.env()).stdout
    parts = (f"Rank 1, PID {ranks[1].pid}", "differs", "save()", "loader", "Ranks 0,2", "wait_for_the_others()")
    places = [text.index(part) for part in parts]
    assert places[:5] == sorted(places[:5]) and "wait_for_the_others()" in text[places[4] :] and "tuiwatch" not in text


def test_a_rank_that_is_stopped_or_missing_is_named(gpu, script):
    ranks = [script(RANK, gpu.env(cuda=True) | as_rank(rank)) for rank in (0, 2)]
    for each in ranks:
        each.next()
    ranks[1].process.send_signal(signal.SIGSTOP)
    text = tuiwatch("stacks", env=gpu.env()).stdout
    assert "Not seen from here: rank 1." in text and "stopped" in text.partition("Rank 2")[2]


def test_with_no_job_or_several_it_asks_for_a_pid(gpu, script):
    result = tuiwatch("stacks")
    assert result.returncode == 2 and "No hooked job is running" in result.stderr
    jobs = [script(RANK, gpu.env(cuda=True) | as_rank(0) | {"MASTER_PORT": port}) for port in "12"]
    for each in jobs:
        each.next()
    result = tuiwatch("stacks")
    assert result.returncode == 2 and all(f"\n  {each.pid}  " in result.stderr for each in jobs)


def test_a_job_with_no_hook_is_read_by_py_spy(script, monkeypatch):
    monkeypatch.setenv("PATH", f"{sys.prefix}/bin", prepend=":")
    program("py-spy")
    job = script("def stuck():\n    pause()\nstuck()")
    job.next()
    [process] = json.loads(tuiwatch("stacks", job.pid, "--json").stdout)["processes"]
    assert process["by_py_spy"] and [each["function"] for each in process["threads"][0]["frames"]][:2] == [
        "pause",
        "stuck",
    ]
    result = tuiwatch("stacks", 4194303)
    assert result.returncode == 1 and "no such process" in result.stderr


def test_the_monitor_groups_the_ranks_of_all_hosts(tmp_path, spawn):
    with closing(Site(tmp_path)) as site:
        for server in site.servers:
            server.start()
        envs = (site.servers[rank // 2].job_env() | as_rank(rank) for rank in range(3))
        for each in [Script(RANK, env, tmp_path, spawn) for env in envs]:
            each.next()
        with Terminal("--hosts", "node1,node2", *site.options, size=(100, 40)) as terminal:
            terminal.wait_for("3/3")
            terminal.press("tab", "enter", "S")
            terminal.wait_for("Ranks 0,2")
            terminal.press("escape", "enter", "S")
            terminal.wait_for(lambda text: "differs from the others" in text and "RAM" in text)
