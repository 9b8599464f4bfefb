import json
import os
import sys
from pathlib import Path

import pytest

from tuiwatch.cli.main import main

NETS = """
import torch
from torch import nn

def net():
    print("building")
    return nn.Sequential(*(nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in range(4)))

def with_example():
    return net(), torch.zeros(2, 512, 256)

class Branching(nn.Linear):
    def forward(self, x):
        return x if x.sum() > 1 else super().forward(x)

def branching():
    return Branching(4, 4), {"x": torch.ones(1, 4)}

def tied():
    model = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 100, bias=False))
    model[1].weight = model[0].weight
    return model

def broken():
    raise KeyError("width")

def nothing():
    pass
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """The command in this process, which then imports torch only once, on a machine with no GPU."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {**os.environ, "VIRTUAL_ENV": sys.prefix, "CONDA_PREFIX": ""})
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("tuiwatch.commands.plan.command.local_rooms", tuple)
    Path("nets.py").write_text(NETS)

    def call(model, options="", status=0):
        if not isinstance(model, str):
            Path("model.json").write_bytes(model if isinstance(model, bytes) else json.dumps(model).encode())
            model = "model.json"
        result = main(["plan", model, *options.split()])
        out, err = capfd.readouterr()
        assert result == status, err
        assert not (status and out)
        return err if status else json.loads(out) if "--json" in options else " ".join(out.split())

    return call
