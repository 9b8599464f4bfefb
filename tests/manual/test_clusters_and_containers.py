"""The guide to clusters does what it shows, with a real torchrun and real ssh servers."""

import os
import shlex
from contextlib import closing

import pytest

from support.commands import eventually
from support.programs import program
from support.sshd import Site

# The launcher must take a free port, whatever else runs here.
LOCAL = {"torchrun": "torchrun --standalone --local-addr=127.0.0.1"}


@pytest.fixture
def site(tmp_path_factory):
    with closing(Site(tmp_path_factory.mktemp("site"))) as made:
        for server in made.servers:
            server.start()
        yield made


def test_clusters_and_containers(read, site, tmp_path):
    reader = read("docs/clusters-and-containers.md")
    # The reader sits at node1, with an ssh that knows only the test's own servers, and a stand-in for squeue.
    ssh = shlex.join([str(program("ssh")), *site.options[1].split()[1:]])
    (programs := tmp_path / "programs").mkdir()
    for name, body in (("ssh", f'exec {ssh} "$@"'), ("squeue", "echo 'node[1-2]'")):
        (programs / name).write_text(f"#!/bin/sh\n{body}\n")
        (programs / name).chmod(0o755)
    own = {"PATH": f"{programs}{os.pathsep}{reader.env['PATH']}", "LANG": "C.UTF-8", "GLOO_SOCKET_IFNAME": "lo"}
    reader.env |= site.servers[0].job_env() | own | {"SLURM_NODELIST": "node[1-2]"}

    job = reader.start("examples/ranks.py", swap=LOCAL)
    # The slow rank is named once both ranks have timed some steps.
    reader.run_until_shown("tuiwatch snapshot")
    reader.screen("tuiwatch", "2/2", "r", "Rank 0")

    reader.run("snapshot --hosts")
    for text in ("--hosts 'node", "SLURM_NODELIST", "squeue"):
        reader.screen(text, lambda screen: "2/2" in screen and screen.count("8× A800") == 2)
    (reader.folder / "hostfile").write_text("node1 slots=8\nnode2 slots=8\n")
    recorder = reader.start("--hostfile", until="a file a host")
    eventually(lambda: len(list(reader.folder.glob("runs/tonight/node[12].*.gz"))) == 2, timeout=120)
    assert reader.stop(recorder) == 0
    reader.stop(job)

    reader.run("--fail-at", status=1, swap=LOCAL)
    reader.run("tuiwatch report")
    for text in ("srun", "srun", "docker run", "sudo", "kubectl"):
        reader.parse(text)
