"""Show a model's layers, where they would go and what training would need.

It needs no GPU, and downloads no weights."""

import argparse
import os
import re
from contextlib import suppress

from tuiwatch import settings
from tuiwatch.cli.options import add_output, explained, number
from tuiwatch.cli.output import emit, json_text, needs_ascii
from tuiwatch.errors import UserError
from tuiwatch.export.results import plan_document
from tuiwatch.plan.gpus import local_rooms, parse_gpus
from tuiwatch.plan.plan import plan_model
from tuiwatch.plan.training.recipe import OPTIMIZERS, Recipe
from tuiwatch.render.reports.plan import plan_text

EXAMPLES = """\
  tuiwatch plan gpt2                                on this machine's free GPUs
  tuiwatch plan config.json --gpus 21GiB,5x23GiB    on another machine's
  tuiwatch plan gpt2 --train --batch 8 --seq 1024   each stage's peak
  tuiwatch plan net.py:build --train --input-shape 3x224x224"""

_DTYPES = {
    "float32": ("fp32", "f32", "float"),
    "bfloat16": ("bf16",),
    "float16": ("fp16", "f16", "half"),
    "float64": ("fp64", "f64", "double"),
}
_count = number(int, lambda count: 0 < count <= 10**8, "a whole number from 1 to 100,000,000")
_TRAINING_OPTIONS = ("batch", "seq", "input_shape", "optimizer", "autocast", "checkpointing")


def configure(parser: argparse.ArgumentParser) -> None:
    add, gpus = parser.add_argument, explained(parse_gpus)
    add("model", metavar="MODEL", help="a Hugging Face name, a folder, a config.json, or file.py:function")
    add("--dtype", type=_dtype, help="of the weights: fp32, bf16, fp16 or fp64 (default: the model's own)")
    add("--gpus", metavar="SIZES", type=gpus, help="such as 21GiB,5x23GiB (default: this machine's free memory)")
    add("--device-map", metavar="FILE", help="also write the placement as JSON, for from_pretrained")
    add("--trust-remote-code", action="store_true", help="run the Python code that the config names")
    add_output(parser)
    add = parser.add_argument_group("training").add_argument
    add("--train", action="store_true", help="estimate each stage's peak on one GPU")
    add("--batch", metavar="N", type=_count, help="samples a step (default: 1, or the example's)")
    add("--seq", metavar="N", type=_count, help="tokens a sample")
    add("--input-shape", metavar="SHAPE", type=_shape, help="of one sample that is not tokens, such as 3x224x224")
    optimizers = f"{', '.join(OPTIMIZERS)} (default: adamw)"
    add("--optimizer", metavar="NAME", type=str.lower, choices=OPTIMIZERS, help=optimizers)
    add("--autocast", metavar="DTYPE", nargs="?", const="bf16", type=_half_dtype, help="bf16 (the default) or fp16")
    add("--checkpointing", action="store_true", help="recompute each block in backward")


def run(arguments: argparse.Namespace) -> int:
    os.environ[settings.DISABLE] = "1"  # after `tuiwatch enable`, this would show as a job
    recipe = _recipe(arguments)
    rooms = arguments.gpus or local_rooms()
    if arguments.device_map and not rooms:
        raise UserError("no GPU was found, so --device-map needs --gpus, such as --gpus 2x24GiB.")
    plan = plan_model(arguments.model, arguments.dtype, rooms, recipe, trust_remote_code=arguments.trust_remote_code)
    if arguments.device_map:
        emit(json_text(plan.device_map), arguments.device_map)
    if arguments.output in (None, "-") and arguments.device_map == "-":
        return 0
    if arguments.json:
        text = json_text(plan_document(plan))
    else:
        text = plan_text(plan, arguments.width, needs_ascii(arguments))
    emit(text, arguments.output)
    return 0


def _recipe(arguments: argparse.Namespace) -> Recipe | None:
    given = {name: value for name in _TRAINING_OPTIONS if (value := getattr(arguments, name))}
    if given and not arguments.train:
        raise UserError(f"--{next(iter(given)).replace('_', '-')} is for estimating training: add --train.")
    return Recipe(**given) if arguments.train else None


def _dtype(text: str) -> str | None:
    word = text.lower().removeprefix("torch.")
    name = next((name for name, others in _DTYPES.items() if word in (name, *others)), None)
    if name is None and word != "auto":
        raise argparse.ArgumentTypeError(f"expected fp32, bf16, fp16 or fp64, not {text!r}")
    return name


def _half_dtype(text: str) -> str | None:
    with suppress(argparse.ArgumentTypeError):
        if (name := _dtype(text)) in ("bfloat16", "float16"):
            return name
    raise argparse.ArgumentTypeError(f"expected bf16 or fp16, not {text!r}")


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(_count, re.split("[x×,]", text.lower().strip("()[], "))))
