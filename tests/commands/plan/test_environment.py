"""`plan` as pipx installs it, with no torch of its own, in a project whose environment has no tuiwatch."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import tuiwatch
from support.commands import TUIWATCH, eventually
from tuiwatch.system import procfs

INSTALLED = Path(sysconfig.get_path("purelib"))
TORCH = "torch torchgen functorch nvidia* typing_extensions.py sympy mpmath networkx jinja2 markupsafe filelock fsspec"
PRETEND_TORCH = """
from contextlib import nullcontext as device
__version__ = "{}"
"""
NET = """
import importlib.util, torch, only_here
from src.sizes import WIDTH
from .depth import DEPTH

def build():
    print("sees", [name for name in ("rich", "pynvml", "accelerate") if importlib.util.find_spec(name)])
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))), torch.zeros(2, WIDTH)
"""


def environment(folder, packages=""):
    venv.create(folder, symlinks=True)
    site = next(folder.glob("lib/*/site-packages"))
    for package in (found for pattern in packages.split() for found in INSTALLED.glob(pattern)):
        (site / package.name).symlink_to(package)
    return site


@pytest.fixture
def plan(tmp_path, monkeypatch, spawn):
    """`plan(words)` starts the command, with the environment `project` active."""
    site = environment(tmp_path / "pipx", "pynvml.py psutil rich tomli")
    (site / "tuiwatch").symlink_to(Path(tuiwatch.__file__).parent)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "project"))
    for name in ("CONDA_PREFIX", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)

    def start(words, command=(tmp_path / "pipx/bin/python", "-m", "tuiwatch")):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return spawn([*command, "plan", "--gpus", "8G", *words.split()], start_new_session=True, **pipes)

    return start


@pytest.fixture
def pretend_torch(tmp_path):
    """The project's torch is a file that loads at once, which is enough to reach the user's code."""
    file = environment(tmp_path / "project") / "torch.py"
    file.write_text(PRETEND_TORCH.format("2.9.0+cu128"))
    return file


def ending(process):
    out, err = process.communicate(timeout=120)
    assert not (process.returncode and out)
    return process.returncode, err


def test_a_project_with_torch_alone_is_planned_with_its_own_packages(plan, tmp_path):
    site = environment(tmp_path / "project", TORCH)
    (site / "only_here.py").touch()
    (site / "tuiwatch.py").write_text("raise SystemExit('an older tuiwatch')")
    Path("src/models").mkdir(parents=True)
    Path("src/sizes.py").write_text("WIDTH = 8")
    Path("src/models/depth.py").write_text("DEPTH = 2")
    Path("src/models/net.py").write_text(NET)
    status, err = ending(plan("src/models/net.py:build --train --json -o plan.json --device-map map.json"))
    assert (status, set(err.splitlines())) == (0, {"sees []"})
    document = json.loads(Path("plan.json").read_text())
    assert (document["model"]["parameters"], document["fits"], document["training"]["fits"]) == (144, True, True)
    assert json.loads(Path("map.json").read_text()) == {"": 0}
    assert f"uv pip install -p {tmp_path}/project/bin/python accelerate" in document["notes"][0]


def test_without_accelerate_a_model_is_placed_whole_or_not_at_all(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "accelerate", None)
    assert run("nets.py:tied", "--gpus 0,2x1G --json")["model"]["devices"] == {"cuda:1": 3200}
    assert run("nets.py:net", "--gpus 2x1MiB --json")["fits"] is False
    assert "plan needs accelerate" in run("nets.py:net", "--gpus 2x6MiB", status=1)
    assert run("nets.py:with_example", "--gpus 2x6MiB --train --json")["fits"] is None


def test_a_missing_or_old_library_is_named_with_the_environment_s_own_installer(plan, pretend_torch, tmp_path):
    python = tmp_path / "project/bin/python"
    (pretend_torch.parent / "pip.py").touch()
    Path("config.json").write_text('{"model_type": "gpt2"}')
    status, err = ending(plan("config.json"))
    assert status == 1
    assert err.endswith(f"Run: {python} -m pip install transformers\n")
    pretend_torch.write_text(PRETEND_TORCH.format("2.2.2"))
    assert ending(plan("config.json")) == (
        1,
        f"tuiwatch: plan needs torch>=2.7 ({python} has 2.2.2). Run: {python} -m pip install 'torch>=2.7'\n",
    )


def test_with_no_torch_anywhere_and_no_active_environment_the_extra_is_named(plan, tmp_path, monkeypatch):
    environment(tmp_path / "system")
    monkeypatch.delenv("VIRTUAL_ENV")
    monkeypatch.setenv("PATH", str(tmp_path / "system/bin"))
    Path("config.json").write_text('{"model_type": "gpt2"}')
    status, err = ending(plan("config.json"))
    assert (status, "tuiwatch[plan]" in err) == (1, True)


def test_our_own_process_plans_if_the_active_environment_is_ours_or_has_no_torch(run, tmp_path):
    Path("pid.py").write_text("import os, torch\nbuild = lambda: torch.nn.Linear(os.getpid(), 1, bias=False)")
    environment(tmp_path / "base")
    for prefix in (sys.prefix, str(tmp_path / "base")):
        os.environ["VIRTUAL_ENV"] = prefix
        assert run("pid.py:build", "--json")["model"]["parameters"] == os.getpid()


def test_an_import_error_names_the_module_the_line_and_the_python(plan, pretend_torch, tmp_path):
    Path("model.py").write_text("import torch\nimport rich")
    status, err = ending(plan("model.py:build", [TUIWATCH]))
    assert status == 2
    assert "failed on an import: model.py, line 2: ModuleNotFoundError: No module named 'rich'" in err
    assert f"The Python was {tmp_path}/project/bin/python." in err
    assert "meta" not in err


@pytest.mark.parametrize(
    ("line", "cause", "is_meta"),
    [
        ("x = = 1", "SyntaxError", False),
        ("cuda", "NameError", False),
        ("{}['meta']", "KeyError", False),
        ("torch.nn.MultiheadAttention(5, 2)", "", False),
        ("torch.ones(1).item()", "RuntimeError", True),
        ("torch.ones(1).numpy()", "TypeError", True),
        ("assert torch.cuda.device_count() > 99", "AssertionError", True),
    ],
)
def test_the_meta_device_is_blamed_only_if_it_may_be_the_cause(run, line, cause, is_meta):
    Path("model.py").write_text(f"import torch\ndef build():\n    {line}")
    err = run("model.py:build", status=2)
    assert f"model.py, line 3: {cause}" in err
    assert ("on the meta device" in err, err.count("fit --simulate")) == (is_meta, is_meta)


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("os.kill(os.getpid(), 9)", 1, "was killed (Killed) before the plan was made"),
        ("os._exit(0)", 1, "ended with status 0 before the plan was made"),
        ("raise RuntimeError('no GPU')", 2, "RuntimeError: no GPU\nTo size your own script"),
    ],
)
def test_a_failure_in_the_other_python_is_told_once(plan, pretend_torch, line, status, cause):
    Path("model.py").write_text(f"import os\n{line}")
    result, err = ending(plan("model.py:build"))
    assert (result, err.count(cause), "Traceback" in err) == (status, 1, False)


@pytest.mark.parametrize(
    ("send", "number", "status"), [(os.killpg, signal.SIGINT, 130), (os.kill, signal.SIGTERM, -15)]
)
def test_a_signal_ends_both_processes_quietly(plan, pretend_torch, send, number, status):
    Path("model.py").write_text("import os, signal\nprint(os.getpid(), flush=True)\nsignal.pause()")
    process = plan("model.py:build")
    child = int(process.stderr.readline())
    send(process.pid, number)
    assert ending(process) == (status, "")
    assert eventually(lambda: procfs.is_gone(child))
