import os
from pathlib import Path

from support.frames import NOW, job
from tuiwatch.recording.last_states import latest_launch, read_last_states
from tuiwatch.wire.jobs import message


def test_a_version_1_file_stays_readable():
    (old,), skipped = read_last_states(str(Path(__file__).parent))
    assert not skipped and old.events[-1].oom.cause == "cap" and old.stages[-1].name == "eval"


def test_damaged_and_newer_files_are_skipped_by_name(tmp_path):
    whole = message(job())
    for name, data in {"good": whole, "cut": whole[:99], "junk": b"\xff\n", "new": b'{"version":9}\n'}.items():
        (tmp_path / f"{name}.job.json").write_bytes(data)
    os.mkfifo(tmp_path / "pipe.job.json")
    jobs, skipped = read_last_states(str(tmp_path))
    assert jobs == [job()] and len(skipped) == 4 and "new.job.json: format version 9" in skipped[2]


def test_the_newest_job_comes_with_its_ranks_and_no_stranger():
    ranks = [job(launch="a", rank=0, time=NOW - 9), job(launch="a", rank=1)]
    loners = [job(time=NOW - 5), job(time=NOW - 4)]
    assert latest_launch([*loners, *reversed(ranks)]) == ranks
    assert latest_launch(loners) == loners[1:]
