"""This module prepares the folder and the environment of one simulated trial, and reads what the trial noted there."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tuiwatch.simulator import build
from tuiwatch.simulator.cards import CardModel
from tuiwatch.simulator.job.notes import NOTES_FILE, Note
from tuiwatch.system import settings

_BOOT = Path(__file__).with_name("boot")
# A script may choose any GPU by its number, so more exist than are visible.
_FEWEST_GPUS = 8
MOST_GPUS = 32
# A host runs ahead of a busy GPU until CUDA's queue is full. Memory that another stream has used is freed that late.
_QUEUED_LAUNCHES = 1024
# `job/operators.py` needs `torch.library.get_kernel`.
_OLDEST_TORCH = (2, 9)


class Simulator(NamedTuple):
    cuda: Path
    nvml: Path
    files: Path

    @classmethod
    def for_python(cls, python: str, tell: Callable[[str], object]) -> "Simulator":
        """Return the libraries that suit this Python's PyTorch, or raise UserError with what to install."""
        cuda = build.cuda_library(python, _OLDEST_TORCH, tell)
        nvml = build.library(build.NATIVE / "nvml.cpp", "libnvidia-ml.so.1", tell=tell)
        return cls(cuda, nvml, build.library(build.NATIVE / "files.cpp", "libfiles.so", tell=tell))

    def environment(self, given: Mapping[str, str], folder: Path, card: CardModel, gpus: int) -> dict[str, str]:
        """Describe the machine in an empty `folder`, and return the environment of a job that runs on it."""
        (libraries := folder / "lib").mkdir()
        for name, built in {"libcuda.so.1": self.cuda, "libcuda.so": self.cuda, self.nvml.name: self.nvml}.items():
            (libraries / name).symlink_to(built)
        figures = {
            "count": max(_FEWEST_GPUS, gpus),
            "name": card.title,
            "memory_mib": card.total_mib,
            "reserved_mib": card.reserved_mib,
            "context_mib": card.context_mib,
            "cuda_capability": card.capability,
        }
        (folder / "machine.ini").write_text(
            f"[driver]\nqueued_launches = {_QUEUED_LAUNCHES}\n[gpu]\n"
            + "".join(f"{key} = {value}\n" for key, value in figures.items())
        )

        def first(name: str, *entries: Path) -> str:
            return os.pathsep.join(filter(None, [*map(str, entries), given.get(name)]))

        return {
            # On a busy machine, OpenMP's threads would spin for seconds over a trial's many small CPU operators.
            "OMP_WAIT_POLICY": "PASSIVE",
            **given,
            **{name: "0" for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID", "SLURM_LOCALID") if name in given},
            settings.SIMULATED: str(folder),
            "GPUSIM_DIR": str(folder),
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
            "LD_PRELOAD": first("LD_PRELOAD", libraries / "libcuda.so.1"),
            "LD_LIBRARY_PATH": first("LD_LIBRARY_PATH", libraries),
            "PYTHONPATH": first("PYTHONPATH", _BOOT),
        }


def read_notes(folder: Path) -> list[Note]:
    """Return what the trial's processes have noted, each note once."""
    notes = []
    with suppress(OSError), open(folder / NOTES_FILE, "rb") as file:
        for line in file:
            with suppress(ValueError, TypeError):  # A process may have been killed as it wrote.
                notes.append(Note(*json.loads(line)))
    return list(dict.fromkeys(notes))
