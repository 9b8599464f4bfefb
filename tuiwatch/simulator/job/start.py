"""This module starts each part of the simulator as a Python of a trial begins."""

from typing import Any

from tuiwatch.simulator.job import generation, kernels, launchers, ranks, side_effects, weights
from tuiwatch.simulator.job.imports import after_import


def start() -> None:
    side_effects.hold_back()
    launchers.install()
    ranks.install()
    after_import("torch", _torch_imported)
    kernels.install()
    generation.install()
    weights.install()


def _torch_imported(torch: Any) -> None:
    # A launcher or a worker that never uses a GPU is spared the time that this takes.
    torch.cuda._lazy_call(lambda: _cuda_started(torch))
    torch.distributions.Distribution.set_default_validate_args(False)


def _cuda_started(torch: Any) -> None:
    from tuiwatch.simulator.job import shapes, values

    values.Values(torch).install()
    shapes.install(torch)
