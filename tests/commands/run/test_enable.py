"""`enable`, `disable` and `%load_ext`, in a real environment and a real kernel."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import tuiwatch as package
from support.commands import MIB, TUIWATCH, eventually, tuiwatch
from support.jobs import read_job


def test_enable_hooks_every_job_of_an_environment_and_disable_undoes_it_exactly(gpu, script, tmp_path):
    home = tmp_path / "an env"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    python, [packages] = home / "bin/python", home.glob("lib/*/site-packages")
    (packages / "torch.pth").write_text(sysconfig.get_path("purelib"))
    before = sorted(home.rglob("*"))
    source = "import torch\nmodel = torch.nn.Linear(8, 8).cuda()\nmodel(torch.ones(8).cuda())\npause()"

    for _ in range(2):
        assert str(packages) in tuiwatch("enable", "--python", python).stdout
    for launcher in ((python,), (TUIWATCH, "run", python)):
        job = script(source, gpu.env(cuda=True), launcher=launcher)
        job.next()
        assert job.job(lambda state: state.models).stages[0].count == 1 and job.finish() == job.stderr == ""
    loaded = subprocess.check_output([python, "-c", "import sys; print([n for n in sys.modules if 'tuiwatch' in n])"])
    assert loaded == b"[]\n"

    assert "Removed" in tuiwatch("disable", "--python", python).stdout and sorted(home.rglob("*")) == before
    assert "not enabled" in tuiwatch("disable", "--python", python).stdout
    assert "does not answer as a Python" in tuiwatch("enable", "--python", "true").stderr


def test_python_still_starts_once_tuiwatch_is_gone(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    python, [packages] = tmp_path / "env/bin/python", tmp_path.glob("env/lib/*/site-packages")
    shutil.copytree(Path(package.__file__).parent, packages / "tuiwatch")
    subprocess.run([python, "-m", "tuiwatch", "enable"], check=True, cwd=tmp_path, env={}, capture_output=True)
    finders = [python, "-c", "import sys; print(sum('Tuiwatch' in repr(each) for each in sys.meta_path))"]
    assert subprocess.check_output(finders) == b"1\n"
    tuiwatch("enable", "--python", python)
    where = subprocess.check_output([python, "-c", "import tuiwatch; print(tuiwatch.__file__)"], cwd=tmp_path, env={})
    assert where.startswith(bytes(packages))
    subprocess.run([python, "-m", "tuiwatch", "enable"], check=True, cwd=tmp_path, env={}, capture_output=True)
    shutil.rmtree(packages / "tuiwatch")
    assert subprocess.check_output(finders, stderr=subprocess.STDOUT) == b"0\n"


def test_a_running_notebook_is_hooked_with_its_models_and_its_cells_are_named(gpu, tmp_path):
    from jupyter_client import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"), connection_file=str(tmp_path / "k.json"))
    manager.start_kernel(env=gpu.env(cuda=True) | {"IPYTHONDIR": str(tmp_path)}, cwd=tmp_path)
    client = manager.client()

    def output_of(cell):
        messages = []
        client.execute_interactive(cell, timeout=120, output_hook=lambda message: messages.append(message["content"]))
        return "".join(each.get("text") or each.get("data", {}).get("text/plain", "") for each in messages)

    try:
        client.start_channels()
        client.wait_for_ready(60)
        pid = manager.provisioner.pid
        for cell in (
            "import time, torch\nmodel = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.ReLU()).cuda()",
            "optimizer = torch.optim.Adam(model.parameters()); torch.empty(1 << 28, device=0);",
            "%load_ext tuiwatch",
            "%reload_ext tuiwatch",
            "x = 1\ntorch.empty(1 << 40, device='cuda')",
        ):
            output_of(cell)
        job = eventually(lambda: (job := read_job(pid)) and job.devices[0].ooms and job)
        assert [(each.bytes // MIB, len(each.layers)) for each in job.models] == [(4, 1)] and job.devices[0].ooms == 1
        assert [(each.oom.place.file, each.oom.place.line) for each in job.events if each.oom] == [("Cell In[5]", 2)]
        assert job.devices[0].at_peak is None
        told = output_of("%tuiwatch")
        assert "Cell In[5]:2" in told and told.count("Variables holding memory on cuda:0") == 1
        told = output_of("import tuiwatch\nkept = torch.empty(1 << 20, device=0)\ntuiwatch.why()")
        assert told.startswith("tuiwatch: PID") and told.count("1  kept  grew by 4.0 MiB\n") == 1
        assert "takes no arguments" in output_of("%tuiwatch report")
        client.execute("while True:\n  model(torch.empty(9999, 1024).cuda()).sum().backward()\n  optimizer.step()")
        eventually(lambda: read_job(pid).step > 3)
        first = json.loads(tuiwatch("why", pid, "--json").stdout)["devices"][0]["lines"][0]
        assert (first["file"], first["line"]) == ("Cell In[9]", 2) and "backward()" in first["code"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
