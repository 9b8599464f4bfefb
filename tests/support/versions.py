"""Marks for tests that old releases of PyTorch and its libraries cannot run."""

from importlib.metadata import PackageNotFoundError, version

import pytest

TORCH = tuple(map(int, version("torch").split(".")[:2]))


def needs_torch(*oldest):
    return pytest.mark.skipif(oldest > TORCH, reason=f"needs PyTorch {'.'.join(map(str, oldest))}")


def needs(*libraries):
    """The dev extra has them all, and the environment of an old PyTorch none."""
    return pytest.mark.skipif(not all(map(_is_installed, libraries)), reason=f"needs {', '.join(libraries)}")


def _is_installed(name):
    try:
        return bool(version(name))
    except PackageNotFoundError:
        return False
