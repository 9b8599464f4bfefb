"""What `make run` does: start train.py, watch it, and end it on quitting. Options go to the monitor."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TUIWATCH = [sys.executable, "-m", "tuiwatch"]
PR_SET_PDEATHSIG = 1


def say(message):
    print(message, file=sys.stderr, flush=True)


def has_gpus():
    result = subprocess.run([*TUIWATCH, "snapshot", "--json"], stdout=subprocess.PIPE, check=True)
    return any(gpu["state"] == "ok" for gpu in json.loads(result.stdout)["gpus"])


def simulated_environments(directory):
    """The job's environment and the monitor's, on a simulated workstation."""
    sys.path.insert(0, str(ROOT / "tests"))
    from gpusim import Machine

    machine = Machine("rtx3090x6", directory)
    machine.set("gpu", "count", 2)
    machine.set("gpu", "name", "Simulated RTX 3090")
    busy = {"utilization": "96 99 87 100 72 98 93", "power_w": "318 341 296 344 262", "temperature": "68 69 69 70"}
    for key, value in (busy | {"fan": 64, "pstate": 2, "clock_mhz": 1905, "throttle": 0, "kernel_us": 400}).items():
        machine.set("gpu 0", key, value)
    return machine.env(cuda=True) | {"CUDA_VISIBLE_DEVICES": "0"}, machine.env()


def end_with_parent():
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


def start(stack, command, **options):
    process = subprocess.Popen(command, preexec_fn=end_with_parent, **options)
    stack.callback(end, process)
    return process


def end(process):
    process.terminate()
    try:
        process.wait(5)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def main():
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="watch-training-")))
        job_environment = monitor_environment = None
        if not has_gpus():
            say("No NVIDIA GPU here, so this runs on the simulator: PyTorch's allocator is real, the GPUs are not.")
            job_environment, monitor_environment = simulated_environments(scratch / "machine")

        say("Starting examples/train.py ...")
        log = scratch / "train.log"
        with log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            command = [*TUIWATCH, "run", sys.executable, "examples/train.py"]
            job = start(stack, command, cwd=ROOT, env=job_environment, start_new_session=True, **streams)
        while job.poll() is None and b"step 3 " not in log.read_bytes():
            time.sleep(0.1)

        if job.poll() is None:
            monitor = start(stack, [*TUIWATCH, *sys.argv[1:]], env=monitor_environment)
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            if job.poll() is None:
                return monitor.wait()
            end(monitor)
        say("\n".join(log.read_text(errors="replace").splitlines()[-30:]))
        say(f"examples/train.py ended with status {job.returncode}.")
        return 1


if __name__ == "__main__":
    sys.exit(main())
