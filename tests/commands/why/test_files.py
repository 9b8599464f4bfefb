"""`tuiwatch why FILE`, on what PyTorch writes and on what it does not."""

import json
import os
import pickle
import subprocess
import sys

import pytest

from support.commands import GIB, MIB, tuiwatch

DUMPS = """
    import torch
    model = torch.nn.Linear(4096, 4096).cuda()
    torch.cuda.memory._record_memory_history(stacks=sys.argv[1])
    pieces = [torch.empty(300_000, dtype=torch.uint8, device="cuda") for _ in range(20)][::2]
    loss = model(torch.empty(65536, 4096, device="cuda")).square().sum()
    loss.backward()
    try:
        torch.empty(900 * GIB, dtype=torch.uint8, device="cuda")
    except torch.cuda.OutOfMemoryError:
        torch.cuda.memory._dump_snapshot("a b.pickle")
    stats = torch.cuda.memory_stats()
    pause(peak=stats["requested_bytes.all.peak"], split=stats["inactive_split_bytes.all.current"])
"""


@pytest.mark.parametrize("stacks", ["python", "all"])
def test_a_real_snapshot_gives_the_allocators_own_figures_with_no_torch(gpu, script, stacks):
    job = script(DUMPS, gpu.env(cuda=True), arguments=[stacks])
    truth, path = job.next(), job.path.with_name("a b.pickle")
    source = "import sys; sys.modules['torch'] = None; from tuiwatch.cli.main import main; sys.exit(main())"
    [device] = json.loads(subprocess.check_output([sys.executable, "-c", source, "why", path, "--json"]))["devices"]
    assert (device["peak_bytes"], device["segments"]["split_bytes"]) == (truth["peak"], truth["split"])
    assert [(line["code"], line["stage"]) for line in device["lines"][:1]] == [("loss.backward()", "backward")]
    assert [line["bytes"] // MIB for line in device["lines"] if line["file"] is None] == [64]
    assert [(each["bytes"], "900 * GIB" in each["code"]) for each in device["ooms"]] == [(900 * GIB, True)]
    text = tuiwatch("why", path).stdout
    assert all(words in text for words in ("High of this file on cuda:0", "Asked for 900.0 GiB", "┤", "Fragmentation"))
    top = json.loads(tuiwatch("why", path, "--json", "--top", 1).stdout)["devices"][0]["lines"]
    assert len(top) == 2 and sum(line["bytes"] for line in top) == truth["peak"]


def snapshot(file, line=1):
    """As PyTorch 2.1 writes one: with no times."""
    frames = [{"filename": "/env/site-packages/torch/nn/a.py", "line": 3, "name": "f"}]
    frames += [{"filename": str(file), "line": line, "name": "\x1b[2J"}]
    events = [{"action": each, "addr": 512, "size": GIB, "frames": frames} for each in ("alloc", "free_requested")]
    block = {"size": GIB, "requested_size": GIB, "state": "inactive"}
    return {
        "segments": [{"device": 0, "address": 512, "total_size": GIB, "blocks": [block]}],
        "device_traces": [events],
    }


def test_a_files_words_stay_text_and_it_can_have_only_python_read(tmp_path):
    (secret := tmp_path / "secret").write_text("hunter2")
    (path := tmp_path / "s.pickle").write_bytes(pickle.dumps(snapshot(secret)))
    text = tuiwatch("why", path).stdout
    assert "secret:1 \\e[2J()" in text and "hunter2" not in text and "over 2 events" in text


def test_a_project_in_a_folder_named_torch_is_the_users(tmp_path):
    (path := tmp_path / "s.pickle").write_bytes(pickle.dumps(snapshot("/home/ml/torch/project/train.py")))
    assert json.loads(tuiwatch("why", path, "--json").stdout)["devices"][0]["lines"][0]["file"].endswith("train.py")


def test_with_no_frame_of_the_users_the_librarys_is_named(tmp_path):
    (path := tmp_path / "s.pickle").write_bytes(pickle.dumps(snapshot("/env/site-packages/vllm/worker.py", 9)))
    assert "vllm/worker.py:9" in tuiwatch("why", path).stdout


def lines_of(path, content):
    path.write_bytes(pickle.dumps(content))
    return json.loads(tuiwatch("why", path, "--json").stdout)["devices"][0]["lines"]


def frames(*files):
    return [{"filename": file, "line": 7, "name": "f"} for file in files]


def segment(*blocks):
    return {
        "device": 0,
        "address": 512,
        "total_size": GIB,
        "blocks": [{"state": "active_allocated"} | b for b in blocks],
    }


@pytest.mark.parametrize(
    "library",
    [
        r"C:\work\.venv\Lib\site-packages\torch\functional.py",
        r"d:\conda\envs\ml\lib\site-packages\timm\layers\mlp.py",
        r"C:\Program Files\Python312\Lib\contextlib.py",
        r"C:\conda\lib\concurrent\futures\thread.py",
        r"C:\work\.venv\Scripts\accelerate.exe\__main__.py",
        r"C:\work\torch_cuda.dll",
    ],
)
def test_in_a_snapshot_from_windows_the_users_line_is_named(tmp_path, library):
    own = r"C:\work\lib\code\model.py"
    block = {"size": GIB, "requested_size": GIB, "frames": frames(library, own, r"C:\work\train.py")}
    assert [line["file"] for line in lines_of(tmp_path / "s.pickle", {"segments": [segment(block)]})] == [own]
    assert " model.py:7 " in tuiwatch("why", tmp_path / "s.pickle").stdout


@pytest.mark.parametrize("whole", [lambda segments: {"segments": segments, "device_traces": [[]]}, list])
def test_an_older_snapshots_frames_are_found_in_each_blocks_history(tmp_path, whole):
    made = {"size": 2 * MIB, "history": [{"addr": 512, "real_size": MIB + 4, "frames": frames("/w/train.py")}]}
    freed = made | {"state": "inactive"}
    lines = lines_of(tmp_path / "s.pickle", whole([segment(made, freed, {"size": 512})]))
    assert [(line["file"], line["bytes"]) for line in lines] == [("/w/train.py", MIB + 4), (None, 512)]


class Runs:
    def __reduce__(self):
        return os.system, ("touch ran",)


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (pickle.dumps({"segments": [Runs()]}), "no class is ever loaded"),
        (b"", "not a memory snapshot"),
        (b"PK\x03\x04" + bytes(99), "not a memory snapshot"),
        (b'{"segments": []}', "not a memory snapshot"),
        (pickle.dumps([1, 2]), "not a memory snapshot"),
        (pickle.dumps(snapshot("a.py"))[:-40], "cut short"),
        (pickle.dumps({"segments": [{"device": 0}]}), "damaged"),
        (pickle.dumps(snapshot("a.py", "one")), "damaged"),
        (b"\x80\x04Nr\xff\xff\xff\x7f.", "more memory or time|not a memory snapshot"),
        (b"\x80\x04}N" + b"\x85" * 2_000_000 + b"Ns.", "more memory or time"),
    ],
    ids=range(10),
)
def test_any_other_file_is_refused_with_its_cause(tmp_path, content, told):
    (tmp_path / "file").write_bytes(content)
    result = tuiwatch("why", "file", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "") and any(each in result.stderr for each in told.split("|"))
    assert result.stderr.count("\n") == 1 and not (tmp_path / "ran").exists()


def test_what_is_too_large_or_no_file_is_refused(tmp_path):
    with open(tmp_path / "large", "wb") as file:
        file.truncate(GIB + 1)
    os.mkfifo(tmp_path / "pipe")
    for name, told in (("large", "over 1.00 GiB"), ("pipe", "not a regular file"), ("none", "No such file")):
        result = tuiwatch("why", tmp_path / name)
        assert result.returncode == 2 and told in result.stderr
