"""This script makes screenshots/*.png from the real command, watching real jobs on the simulator.

Name scenes to make only those: `PYTHONPATH=tests python screenshots/make.py overview`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from gpusim import Machine
from support.commands import TUIWATCH, eventually
from support.models import PLACED_70B
from support.picture import DARK, LIGHT, Theme, save_picture
from support.terminal import Terminal

HERE = Path(__file__).resolve().parent
HOST = "node-a"
PROJECT = Path(tempfile.gettempdir(), "tiny-lm")
"""The jobs run here, since the monitor shows their directory."""
# A namespace of its own gives the monitor a neutral host name.
MONITOR = ("unshare", "--uts", *(["--map-root-user"] if os.geteuid() else []))
MONITOR += ("sh", "-c", f'hostname {HOST} && exec "$0" "$@"', TUIWATCH)


def start(stack, command, cwd=PROJECT, **options):
    if not PROJECT.exists():
        shutil.copytree(HERE.parent / "examples", PROJECT / "examples")
        stack.callback(shutil.rmtree, PROJECT)
    process = stack.enter_context(subprocess.Popen(command, cwd=cwd, **options))
    stack.callback(process.kill)
    return process


def bystander(stack, command_line):
    """Start an idle process that goes by this command line, and return its PID."""
    return start(stack, [command_line], executable=shutil.which("cat"), stdin=subprocess.PIPE).pid


def training(stack, directory):
    """Run examples/train.py on GPU 0 of a workstation that others use too."""
    machine = Machine("rtx3090x6", directory)
    machine.set("gpu", "count", 4)
    server = bystander(stack, "python -m vllm.entrypoints.openai.api_server --model llama-8b")
    notebook = bystander(stack, "python -m ipykernel_launcher -f kernel-7f3a.json")
    readings = {
        "gpu 0": {"utilization": "96 99 87 100 72 98 93", "power_w": "318 341 296 344", "temperature": 71, "fan": 68},
        "gpu 1": {
            "utilization": "12 48 66 31 5 0 22 74 58",
            "power_w": "148 212 255 171",
            "temperature": 58,
            "fan": 47,
        },
    }
    for section, values in readings.items():
        for key, value in (values | {"pstate": 2, "clock_mhz": 1905, "memory_clock_mhz": 9501, "throttle": 0}).items():
            machine.set(section, key, value)
    machine.set("gpu 0", "kernel_us", 400)
    machine.set("gpu 1", "processes", f"{server} C 21480 41")
    machine.set("gpu 2", "processes", f"{notebook} C 3172 0")

    log = directory / "train.log"
    env = machine.env(cuda=True) | {"CUDA_VISIBLE_DEVICES": "0"}
    # Python finds its environment by looking for its short name on PATH.
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    command = ["tuiwatch", "run", "python", "examples/train.py"]
    job = start(stack, command, env=env, stdout=stack.enter_context(log.open("w")))
    eventually(lambda: job.poll() is not None or "step" in log.read_text(), timeout=180)
    assert job.poll() is None, "examples/train.py failed"
    return machine


def titanx4(stack, directory):
    """Start one job that works on GPU 0, and holds an idle context on the other three."""
    machine = Machine("titanx4", directory)
    pid = bystander(stack, "python train.py --batch-size 64")
    machine.set("gpu", "processes", f"{pid} C 195")
    machine.set("gpu 0", "processes", f"{pid} C 7252 39")
    return machine


def shared_server(stack, directory):
    """Set up eight busy GPUs, and thirty processes with no hook."""
    machine = Machine("busy", directory)
    pids = [bystander(stack, f"python train.py --config sweeps/lr-{n:02}.yaml --seed {n % 3}") for n in range(30)]
    for index in range(8):
        uses = (f"{pid} C {2400 + place * 1731 % 17000} {20 + place * 7 % 50}" for place, pid in enumerate(pids))
        machine.set(f"gpu {index}", "processes", ", ".join(list(uses)[index::8]))
    return machine


def large_model(stack, directory):
    """Load a 70B model that accelerate has spread over six cards."""
    machine = Machine("rtx3090x6", directory)
    (directory / "serve.py").write_text(f"import json\n{PLACED_70B}\nprint(flush=True)\ninput()")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    job = start(stack, [sys.executable, "serve.py"], cwd=directory, env=machine.env(cuda=True), **pipes)
    assert job.stdout.readline(), "the model did not load"
    return machine


@dataclass(frozen=True)
class Scene:
    name: str
    setting: Callable[[ExitStack, Path], Machine]
    size: tuple[int, int]
    keys: tuple[str, ...] = ()
    theme: Theme = DARK
    arguments: tuple[str, ...] = ()
    sooner_s: int = 0
    """The shot is taken this much earlier than usual, so that a narrow graph still holds the first peaks."""


SCENES = [
    Scene("overview", training, (80, 24), sooner_s=45),
    Scene("first", training, (120, 35), sooner_s=35),
    Scene("wide", training, (160, 50), sooner_s=25),
    Scene("job", training, (120, 40), keys=("enter",)),
    Scene("map", training, (100, 30), keys=("l",)),
    Scene("peaks", training, (100, 30), keys=("p",)),
    Scene("why", training, (120, 36), keys=("w",)),
    Scene("light", training, (100, 30), theme=LIGHT),
    Scene("titanx4", titanx4, (80, 24)),
    Scene("replay", titanx4, (120, 32), keys=("O",), arguments=("demo",)),
    Scene("shared", shared_server, (80, 24)),
    Scene("layers", large_model, (80, 24), keys=("l",)),
    Scene("tree", large_model, (100, 30), keys=("l", "down", *["right"] * 5, "down")),
]
WATCH_S = {training: 85, large_model: 1, titanx4: 12, shared_server: 12}


def shoot(setting, scenes):
    """Shoot a setting's scenes side by side, so that their graphs fill together."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ.pop("NO_COLOR", None)
        os.environ.update(TUIWATCH_DIR=str(directory / "sockets"), XDG_STATE_HOME=str(directory / "state"))
        env = setting(stack, directory).env()
        terminals = [
            stack.enter_context(Terminal(*scene.arguments, env=env, size=scene.size, command=MONITOR, cwd=directory))
            for scene in scenes
        ]
        for terminal in terminals:
            terminal.wait_for(HOST)
        if setting is training:  # Opening the layer map measures the job, for every monitor that watches it.
            terminals[0].wait_for("examples/train.py")
            terminals[0].press("l")
            time.sleep(2)
            terminals[0].press("escape")
        usual = time.monotonic() + WATCH_S[setting]
        for scene, terminal in zip(scenes, terminals, strict=True):
            time.sleep(max(0, usual - scene.sooner_s - time.monotonic()))
            if scene.keys:
                terminal.press(*scene.keys)
                time.sleep(2.5)  # Rates that are read only while shown need two samples.
            terminal.wait_until_quiet()
            terminal.stall()
            save_picture(terminal.screen, HERE / f"{scene.name}.png", scene.theme)
            print(f"screenshots/{scene.name}.png")


def main(names):
    if unknown := set(names) - {scene.name for scene in SCENES}:
        sys.exit(f"no such scene: {', '.join(sorted(unknown))}")
    wanted = [scene for scene in SCENES if not names or scene.name in names]
    for setting in dict.fromkeys(scene.setting for scene in wanted):
        shoot(setting, [scene for scene in wanted if scene.setting is setting])


if __name__ == "__main__":
    main(sys.argv[1:])
