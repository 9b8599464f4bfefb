"""The commands and keys of the monitor's guide do what it says."""

import getpass
import re
import subprocess
from pathlib import Path

from support.commands import TUIWATCH
from support.manual import blocks
from support.programs import program
from support.sshd import Site


def test_the_monitor(read, tmp_path):
    reader = read("docs/monitor.md", "rtx3090x6")
    reader.env |= {"USER": getpass.getuser(), "CUDA_VISIBLE_DEVICES": "0"}
    reader.machine.set("gpu", "count", 4)
    job = reader.start("tuiwatch run", until="step 1")
    pages = ("enter", "At the peak", "p", "Events, newest first", "l", "Layers, Transformer", "escape", "FREE")
    reader.screen("tuiwatch", "examples/train.py", *pages, "/gpu:3\r", lambda text: "train.py" not in text)
    reader.screen("--gpu 0,1", lambda text: "train.py" in text and text.count("FREE") == 1)
    reader.stop(job)

    (tmp_path / "site").mkdir()
    site = Site(tmp_path / "site")
    try:
        site.servers[0].start()
        reader.screen("ssh", "A800", swap={"tuiwatch": TUIWATCH, "ssh -tC node-a": f"{site.options[1]} -tC node1"})
    finally:
        site.close()

    [(_, settings)] = blocks(reader.page, "toml")
    file = Path(reader.env["XDG_CONFIG_HOME"], "tuiwatch/config.toml")
    file.parent.mkdir(parents=True)
    file.write_text(settings)
    assert "RTX 3090" in reader.output_of("tuiwatch")
    file.write_text(re.sub(r"interval = \d+", "interval = 0", settings))
    reader.run("tuiwatch", status=2)

    reader.env["HOME"] = str(reader.folder)
    for shell, name in (("bash", "tuiwatch"), ("zsh", "_tuiwatch"), ("fish", "tuiwatch.fish")):
        reader.run("mkdir")
        reader.run(f"completion {shell}")
        [script] = reader.folder.rglob(name)
        assert "max-load" in script.read_text()
        subprocess.run([program(shell), "-n", script], env=reader.env, check=True)
