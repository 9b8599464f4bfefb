"""Jobs come and go while GPUs fail and recover, and the collector holds on to nothing."""

import json
import random
import time

from support.jobs import hook_sockets

# Forks of one process that has torch, so that each job starts in milliseconds.
JOBS = """
    import os, random, signal, torch, tuiwatch, warnings
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    chance = random.Random(0)
    pause()
    for _ in range(14):
        if (job := os.fork()) == 0:
            tuiwatch.watch(model := torch.nn.Linear(2, 2))
            kept = torch.empty(GIB, dtype=torch.uint8, device="cuda")
            if os.fork() == 0:
                time.sleep(0.1)
                os._exit(0)
            time.sleep(0.2)
            sys.exit()
        time.sleep(chance.uniform(0, 0.3))
        if chance.random() < 0.5:
            os.kill(job, signal.SIGKILL)
        os.waitpid(job, 0)
    pause()
"""
VIEWER = """
    import os, select, threading
    from tuiwatch.collect.collector import Collector
    held = lambda: [len(os.listdir("/proc/self/fd")), threading.active_count()]
    before, jobs, states = held(), set(), set()
    with Collector() as collector:
        collector.sample()
        pause()
        while not select.select([sys.stdin], [], [], 0.02)[0]:
            frame = collector.sample(0.2)
            jobs |= {each.pid for each in frame.processes if each.job}
            states |= {gpu.state for gpu in frame.gpus}
        while any(gpu.state != "ok" for gpu in collector.sample().gpus):
            time.sleep(0.05)
    for _ in range(200):
        if threading.active_count() > before[1]:
            time.sleep(0.05)
    print(json.dumps({"before": before, "after": held(), "jobs": len(jobs), "states": sorted(states)}))
"""


def test_nothing_leaks(machine, script):
    node, chance = machine(), random.Random(0)
    jobs, viewer = script(JOBS, node.env(cuda=True)), script(VIEWER, node.env())
    jobs.next(), viewer.next()
    jobs.process.stdin.write(b"\n"), viewer.process.stdin.write(b"\n")
    for turn in range(12):
        section, fault = f"gpu {chance.randrange(1, 8)}", [("fail.*", "GPU_IS_LOST"), ("delay_ms.*", 60000)][turn % 2]
        node.set(section, *fault)
        time.sleep(0.5)
        node.set(section, fault[0], None)
    assert jobs.process.stdout.readline().startswith(b"paused")
    seen = json.loads(viewer.finish())
    assert seen["jobs"] >= 2 and seen["states"] == ["lost", "ok", "stale"]
    # The simulator keeps its ledger open.
    assert seen["after"] == [seen["before"][0] + 1, seen["before"][1]]
    assert hook_sockets() == [] and jobs.stderr == ""
