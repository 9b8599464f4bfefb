"""The guide to recordings does what it shows."""

from support.commands import tuiwatch

# The layout is that of nccl-tests, and the figures are our own.
LOG = """\
# Collective test starting: all_reduce_perf
#  Rank  0 Group  0 Pid   311 on  node-a device  0 [0000:1b:00] NVIDIA A800
#  Rank  1 Group  0 Pid   312 on  node-b device  0 [0000:1b:00] NVIDIA A800
#  size count type redop root time algbw busbw #wrong   time algbw busbw #wrong
   1048576 262144 float sum -1 51.5 20.36 20.36 0   50.0 20.97 20.97 0
node-a:311:311 [0] NCCL INFO Connected all rings
   2097152 524288 float sum -1 {}
# Out of bounds values : 0 OK
# Avg bus bandwidth    : {}
"""


def test_recording_and_comparing(read):
    reader = read("docs/recording-and-comparing.md", "rtx3090x6")
    recorder = reader.start("tuiwatch record")
    reader.run("--record runs/a")
    assert "exit status 0" in reader.run("report runs/a")
    reader.run("--record runs/b")
    reader.run("compare runs/a runs/b")
    reader.run("--markdown", status=1)
    assert "| Peak in eval, MiB" in (reader.folder / "comparison.md").read_text()

    (train := reader.folder / "train").write_text("#!/bin/sh\necho epoch 1: 1132.6 samples/s\n")
    train.chmod(0o755)
    reader.run("--metric")
    assert "samples/s 1132.6" in tuiwatch("report", reader.folder / "runs/c").stdout

    reader.run("report runs/machine")
    reader.screen("replay", "RTX 3090", "n", "examples/")
    assert reader.stop(recorder) == 0

    (reader.folder / "before.log").write_text(LOG.format("70.0 29.96 29.96 0   69.0 30.39 30.39 0", 25.42))
    (reader.folder / "after.log").write_text(LOG.format("99.0 21.18 21.18 0   98.0 21.40 21.40 0", 20.98))
    reader.run("report before.log")
    reader.run("compare before.log", status=1)
