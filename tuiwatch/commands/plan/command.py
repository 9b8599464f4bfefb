"""Estimate whether a model fits: to load, to fine-tune or to serve.

It needs no GPU, and downloads no weights.
"""

import argparse
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any

from tuiwatch.cli.console import status_line
from tuiwatch.cli.options import add_output, explained, number
from tuiwatch.cli.output import emit, json_text, needs_ascii
from tuiwatch.commands.plan.config import TRY_YOUR_SCRIPT
from tuiwatch.commands.plan.gpus import local_rooms, parse_gpus
from tuiwatch.commands.plan.output import plan_document, plan_text
from tuiwatch.commands.plan.plan import PlanRequest, plan_model
from tuiwatch.commands.plan.results import Recipe, ServingOptions
from tuiwatch.commands.plan.training.optimizers import ALIASES, OPTIMIZERS
from tuiwatch.commands.plan.training.sharding import ZERO_STAGES
from tuiwatch.errors import FAILED, UserError
from tuiwatch.system import settings

EXAMPLES = """\
  tuiwatch plan config.json --gpus 21GiB,5x23GiB    where each layer goes
  tuiwatch plan gpt2 --train --batch 8 --seq 1024   each stage's peak
  tuiwatch plan MODEL --train --lora 16 --loss chunked --largest seq
  tuiwatch plan MODEL --train --seq 4096 --shard fsdp --ranks 8 --gpus 80GiB
  tuiwatch plan MODEL --serve --seq 8192 --gpus 80GiB
  tuiwatch plan net.py:build --train --input-shape 3x224x224"""

_DTYPES = {
    "float32": ("fp32", "f32", "float"),
    "bfloat16": ("bf16",),
    "float16": ("fp16", "f16", "half"),
    "float64": ("fp64", "f64", "double"),
}
# Each key names the option that the others need, and what they are for.
_BELONG_TO = {
    ("train", "estimating training: add --train"): (
        "batch input_shape largest loss optimizer accumulate autocast checkpointing selective_checkpointing"
        " shard ranks bucket lora lora_targets lora_dropout lora_dtype upcast"
    ),
    ("serve", "estimating serving: add --serve"): (
        "tensor_parallel kv_dtype gpu_utilization batch_tokens batch_requests enforce_eager"
    ),
    ("lora", "adapters: add --lora R"): "lora_targets lora_dropout lora_dtype upcast",
    ("shard", "sharding: add --shard, such as --shard fsdp"): "ranks bucket",
}
_SHARDS = ("ddp", "fsdp", "fsdp1", *ZERO_STAGES)
_count = number(int, lambda count: 0 < count <= 10**8, "a whole number from 1 to 100,000,000")
_ranks = number(int, lambda count: 0 < count <= 16384, "a whole number from 1 to 16,384")
_elements = number(lambda text: int(float(text)), lambda count: 0 < count <= 10**11, "a count such as 5e8")
_dropout = number(float, lambda share: 0 <= share < 1, "a number from 0 to below 1")
_share = number(float, lambda share: 0 < share <= 1, "a number above 0 and up to 1")


def check_options(given: Mapping[str, Any]) -> None:
    """Refuse options that contradict each other. `given` holds only those that the user gave, by argparse's names."""
    if "train" in given and "serve" in given:
        raise UserError("--train and --serve are two questions: ask one at a time.")
    for (needed, purpose), names in _BELONG_TO.items():
        if needed not in given and (name := next((name for name in names.split() if name in given), None)):
            if needed in ("train", "serve") and given.keys() & {"train", "serve"}:
                purpose = f"--{needed}, and has no meaning with --{'serve' if needed == 'train' else 'train'}"
            raise UserError(f"--{name.replace('_', '-')} is for {purpose}.")
    largest, is_trained = given.get("largest"), "train" in given
    faults = {
        "--seq is for estimating training or serving: add --train or --serve.": (
            "seq" in given and not is_trained and "serve" not in given
        ),
        "--serve needs --seq N, the tokens of a request with its answer.": "serve" in given and "seq" not in given,
        f"--largest {largest} finds that value, so leave out --{largest}.": largest in given,
        "--largest seq is for tokens, so leave out --input-shape.": largest == "seq" and "input_shape" in given,
        "--no-double-quant is for --quantize nf4.": "no_double_quant" in given and given.get("quantize") != "nf4",
        "quantised weights cannot be trained themselves: add --lora R, such as 16.": (
            is_trained and "quantize" in given and "lora" not in given
        ),
        "--selective-checkpointing takes the place of --checkpointing: give one.": (
            "checkpointing" in given and "selective_checkpointing" in given
        ),
        "DeepSpeed casts adapters to the weights' dtype, so leave out --lora-dtype.": (
            "lora_dtype" in given and given.get("shard") in ZERO_STAGES
        ),
        "--bucket changes memory only under zero1, zero2 and zero3.": (
            "bucket" in given and given["shard"] not in ZERO_STAGES
        ),
    }
    if fault := next((text for text, holds in faults.items() if holds), None):
        raise UserError(fault)


def configure(parser: argparse.ArgumentParser) -> None:
    add, gpus = parser.add_argument, explained(parse_gpus)
    add("model", metavar="MODEL", help="a Hugging Face name, a folder, a config.json, or file.py:function")
    add("--dtype", type=_dtype, help="the weights' type: fp32, bf16, fp16 or fp64 (default: the model's own)")
    add("--quantize", type=str.lower, choices=("nf4", "int8"), help="quantize as bitsandbytes does")
    add("--no-double-quant", action="store_true", help="keep nf4's scales in fp32")
    add(
        "--gpus",
        metavar="SIZES",
        type=gpus,
        help="free memory, such as 21GiB,5x23GiB or 8xh100 (default: this machine's)",
    )
    add("--seq", metavar="N", type=_count, help="tokens per sample, or per request with its answer")
    add("--device-map", metavar="FILE", help="also write the placement as JSON, for from_pretrained")
    add("--trust-remote-code", action="store_true", help="run the Python code that the config names")
    add_output(parser)

    add = parser.add_argument_group("training").add_argument
    add("--train", action="store_true", help="estimate each stage's peak on one GPU")
    add("--batch", metavar="N", type=_count, help="samples a GPU takes at once (default: 1, or the example's)")
    add("--input-shape", metavar="SHAPE", type=_shape, help="shape of one non-text sample, such as 3x224x224")
    add("--largest", choices=("batch", "seq"), help="find the largest --batch or --seq that fits")
    losses = "chunked never holds all the logits, as in TRL, Liger and torchtune (default: full)"
    add("--loss", type=str.lower, choices=("full", "chunked"), help=losses)
    optimizers = f"{', '.join(OPTIMIZERS)} (default: adamw)"
    add("--optimizer", metavar="NAME", type=_optimizer, help=optimizers)
    add("--accumulate", metavar="N", type=_count, help="batches per optimizer step (default: 1)")
    precisions = "use mixed precision, in bf16 unless you give fp16"
    add("--autocast", metavar="DTYPE", nargs="?", const="bf16", type=_half_dtype, help=precisions)
    add("--checkpointing", action="store_true", help="recompute each block in backward")
    add("--selective-checkpointing", action="store_true", help="recompute all but attention and every second matmul")
    add("--shard", type=_shard, choices=_SHARDS, help="train on several GPUs, in this way")
    add("--ranks", metavar="N", type=_ranks, help="GPUs in all (default: those of --gpus)")
    add("--bucket", metavar="N", type=_elements, help="ZeRO's reduce_bucket_size, in elements (default: 5e8)")

    add = parser.add_argument_group("adapters").add_argument
    add("--lora", metavar="R", type=_ranks, help="train adapters of this rank, and freeze the rest")
    add(
        "--lora-targets",
        metavar="NAMES",
        type=_names,
        help="layers to adapt, such as q_proj,v_proj (default: all-linear)",
    )
    add("--lora-dropout", metavar="P", type=_dropout, help="the adapters' dropout (default: 0)")
    add("--lora-dtype", metavar="DTYPE", type=_dtype, help="the adapters' type (default: fp32)")
    add("--upcast", action="store_true", help="make unquantised weights fp32, as prepare_model_for_kbit_training does")

    add = parser.add_argument_group("serving").add_argument
    add("--serve", action="store_true", help="estimate how many requests of --seq tokens fit under vLLM")
    add("--tensor-parallel", metavar="N", type=_ranks, help="GPUs that share each layer (default: 1)")
    add("--kv-dtype", type=str.lower, choices=("fp8",), help="the KV cache's type (default: the model's)")
    add("--gpu-utilization", metavar="SHARE", type=_share, help="vLLM's share of each GPU (default: 1)")
    add("--batch-tokens", metavar="N", type=_count, help="vLLM's max_num_batched_tokens (default: its own)")
    add("--batch-requests", metavar="N", type=_count, help="vLLM's max_num_seqs (default: its own)")
    add("--enforce-eager", action="store_true", help="capture no CUDA graphs, as with vLLM's option")


def run(arguments: argparse.Namespace) -> int:
    os.environ[settings.DISABLE] = "1"  # After `tuiwatch enable`, this process would show as a job.
    request = _request(arguments)
    with status_line() as progress:
        plan = plan_model(request, progress)
    if arguments.device_map and plan.device_map is None:
        raise UserError(plan.notes[-1], FAILED)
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


def _request(arguments: argparse.Namespace) -> PlanRequest:
    given = {name: value for name, value in vars(arguments).items() if value is not None and value is not False}
    check_options(given)
    rooms = arguments.gpus or local_rooms()
    for name in ("device_map", "largest"):
        if name in given and not rooms:
            raise UserError(f"no GPU was found, so --{name.replace('_', '-')} needs --gpus, such as --gpus 2x24GiB.")
    if arguments.shard and not arguments.ranks:
        given["ranks"] = sum(room.free_bytes > 0 for room in rooms)
        if given["ranks"] < 2:
            raise UserError("--shard needs the number of GPUs: add --ranks N.")

    def those_of(kind: Any, *left_out: str) -> dict[str, Any]:
        return {name: given[name] for name in {each.name for each in fields(kind)} & given.keys() - {*left_out}}

    return PlanRequest(
        arguments.model,
        rooms,
        arguments.dtype,
        arguments.trust_remote_code,
        arguments.quantize,
        not arguments.no_double_quant,
        Recipe(**those_of(Recipe, "dtype", "quantize")) if arguments.train else None,
        arguments.largest,
        ServingOptions(**those_of(ServingOptions)) if arguments.serve else None,
    )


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


def _optimizer(text: str) -> str:
    return _one_of(OPTIMIZERS, ALIASES.get(text.lower(), text.lower()))


def _shard(text: str) -> str:
    return _one_of(_SHARDS, text.lower())


def _one_of(known: Collection[str], name: str) -> str:
    if name not in known:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(known)}, not {name[:40]!r}.\n{TRY_YOUR_SCRIPT}")
    return name


def _names(text: str) -> str:
    if not (names := text.replace(",", " ").split()):
        raise argparse.ArgumentTypeError("expected all-linear, or layers' names such as q_proj,v_proj")
    return ",".join(names)


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(_count, re.split("[x×,]", text.lower().strip("()[], "))))
