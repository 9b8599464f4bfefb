"""This module compiles the simulator's libraries into the user's cache, on first use."""

import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from tuiwatch.errors import FAILED, UserError

NATIVE = Path(__file__).with_name("native")

_INSTEAD = "tuiwatch plan MODEL --train needs neither a compiler nor a CUDA build of PyTorch."
# This runs in the job's Python, and does not import torch, which would take seconds.
_PROBE = """
import importlib.util, json, os, sys
spec, found = importlib.util.find_spec("torch"), {}
if spec and spec.origin:
    exec(open(os.path.join(os.path.dirname(spec.origin), "version.py")).read(), found)
print(json.dumps([found.get("__version__"), found.get("cuda"), sys.prefix, sys.path]))
"""


def cuda_headers(python: str, oldest_torch: tuple[int, int]) -> Path:
    """Return the folder with the headers of the CUDA runtime that this Python's PyTorch uses."""
    try:
        probe = subprocess.run([python, "-c", _PROBE], capture_output=True, stdin=subprocess.DEVNULL, cwd="/")
        version, cuda, prefix, path = json.loads(probe.stdout.splitlines()[-1])
    except (OSError, ValueError, IndexError):
        raise UserError(f"cannot run {python}, to see which PyTorch it has.", FAILED) from None
    major = (cuda or "").partition(".")[0]
    if major not in ("12", "13"):
        has = f"PyTorch {version}, built for {f'CUDA {cuda}' if cuda else 'no CUDA'}" if version else "no PyTorch"
        advice = "Activate the job's environment, or install one there with: pip install --force-reinstall torch"
        needs = "a simulated trial needs a CUDA 12 or 13 build of PyTorch, though no GPU or driver"
        raise UserError(f"{needs}, and {python} has {has}.\n{advice}\n{_INSTEAD}", FAILED)
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest_torch:
        needs = f"a simulated trial needs PyTorch {oldest_torch[0]}.{oldest_torch[1]} or later"
        raise UserError(f"{needs}, and {python} has {version}. Try a copy of the environment with a newer one.", FAILED)
    wheel = "nvidia/cuda_runtime/include" if major == "12" else f"nvidia/cu{major}/include"
    toolkits = (Path(each) for each in (prefix, os.environ.get("CUDA_HOME") or "/usr/local/cuda"))
    folders = [
        *(Path(each, wheel) for each in path),
        *(own for each in toolkits for own in each.glob("targets/*/include")),
    ]
    if folder := next((each for each in folders if (each / "driver_types.h").exists()), None):
        return folder
    package = "nvidia-cuda-runtime-cu12" if major == "12" else "nvidia-cuda-runtime"
    advice = f"Install them with: pip install --no-deps {package}, or conda install cuda-cudart-dev"
    raise UserError(f"the PyTorch of {python} came without CUDA's headers.\n{advice}\n{_INSTEAD}", FAILED)


def library(
    source: Path,
    name: str,
    *,
    include: Sequence[Path] = (),
    hidden: Iterable[str] = (),
    tell: Callable[[str], object] = str,
) -> Path:
    """Return a library, compiling it unless the same sources were compiled before. It lacks the `hidden` symbols."""
    exports = "{ local: " + " ".join(f"{symbol};" for symbol in ["_Z*", *hidden]) + " };"
    # The runtime's structures differ between CUDA releases, and machines of several kinds may share a home.
    read = [source, NATIVE / "machine.hpp", *(header for folder in include for header in folder.glob("driver_types.h"))]
    recipe = b"".join(map(Path.read_bytes, read)) + f"{exports}{platform.machine()}{platform.libc_ver()}".encode()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tuiwatch", "simulator").absolute()
    built = cache / hashlib.sha256(recipe).hexdigest()[:16] / name
    if built.exists():
        return built
    if not (compiler := next(filter(None, map(shutil.which, (os.environ.get("CXX") or "g++", "g++", "c++"))), None)):
        advice = "Install g++ 8 or later: apt install g++, dnf install gcc-c++, module load gcc or conda install gxx."
        raise UserError(
            f"the simulator is compiled on first use, and there is no C++ compiler.\n{advice}\n{_INSTEAD}", FAILED
        )
    tell(f"Building the simulator's {name}. That is done once, and takes a few seconds…")
    try:
        built.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            script, draft = Path(scratch, "exports"), Path(scratch, name)
            script.write_text(exports)
            flags = [
                f"-std=c++{17 if source.parent == NATIVE else 20}",
                "-O1",
                "-Wall",
                "-shared",
                "-fPIC",
                *(f"-I{each}" for each in (NATIVE, *include)),
            ]
            link = [f"-Wl,-soname,{name}", "-Wl,--version-script,exports", "-Wl,-Bsymbolic", "-ldl", "-pthread"]
            command = [compiler, *flags, str(source), "-o", str(draft), *link]
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace")
            if done.returncode:
                said = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr[-300:])
                raise UserError(f"{compiler} cannot compile the simulator, which needs g++ 8 or later: {said}", FAILED)
            draft.replace(built)
    except OSError as error:
        advice = "Set XDG_CACHE_HOME to a folder that you can write to."
        raise UserError(f"cannot build the simulator in {cache}: {error.strerror}. {advice}", FAILED) from None
    return built


def cuda_library(python: str, oldest_torch: tuple[int, int] = (2, 2), tell: Callable[[str], object] = str) -> Path:
    return library(NATIVE / "cuda.cpp", "libcuda.so.1", include=[cuda_headers(python, oldest_torch)], tell=tell)
