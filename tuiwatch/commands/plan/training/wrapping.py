"""This module wraps a model as a training script would: with peft's LoRA, with checkpointing, and with FSDP."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

from tuiwatch.commands.plan import internals
from tuiwatch.commands.plan.config import as_user_error, require
from tuiwatch.commands.plan.quantization.applying import unsharded_scales
from tuiwatch.commands.plan.results import Recipe
from tuiwatch.errors import UserError

_MOST_NAMES = 12
# peft finds these in a mixture, though they are no modules there.
_OF_EXPERTS = ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3", "gate")
# peft trains these heads in full, beside the adapters.
_TASKS = {
    "SequenceClassification": "SEQ_CLS",
    "TokenClassification": "TOKEN_CLS",
    "QuestionAnswering": "QUESTION_ANS",
}


def check_targets(module: Any, recipe: Recipe) -> None:
    """Refuse a target that matches no layer. peft would pass over it, as long as another matches."""
    kinds = "in_features", "nf", "in_channels", "num_embeddings"
    names = [f".{name}" for name, part in module.named_modules() if any(hasattr(part, each) for each in kinds)]
    has_experts = any(name.endswith("experts") for name, _ in module.named_modules())
    for target in _targets(recipe):
        if not (any(name.endswith(f".{target}") for name in names) or (has_experts and target in _OF_EXPERTS)):
            known = ", ".join(list(dict.fromkeys(name.rpartition(".")[2] for name in names))[:_MOST_NAMES])
            raise UserError(f"--lora-targets: the model has no layer {target!r} to adapt. It has: {known or 'none'}.")


def names_single_blocks(recipe: Recipe) -> bool:
    return any(word.isdigit() for target in _targets(recipe) for word in target.split("."))


def add_adapters(torch: Any, module: Any, recipe: Recipe) -> None:
    """Add LoRA adapters in place, on the meta device, and freeze everything else."""
    # That module imports torch, which must wait until the options' and the config's mistakes have been told.
    from tuiwatch.commands.plan.quantization.layers import adapting_packed_layers

    peft = require("peft")
    task = next((task for ending, task in _TASKS.items() if type(module).__name__.endswith(ending)), None)
    with as_user_error(f"peft cannot add adapters to {type(module).__name__}"), torch.device("meta"):
        targets = _targets(recipe) or "all-linear"
        config = peft.LoraConfig(
            r=recipe.lora, target_modules=targets, lora_dropout=recipe.lora_dropout, task_type=task
        )
        with adapting_packed_layers(module), _without_bitsandbytes():
            peft.get_peft_model(module, config)
    _check_routers(torch, module)
    for name, parameter in module.named_parameters():
        if "lora_" in name:
            parameter.data = parameter.data.to(getattr(torch, recipe.lora_dtype))
        elif recipe.upcast and parameter.dtype in (torch.float16, torch.bfloat16):
            parameter.data = parameter.data.float()


def _check_routers(torch: Any, module: Any) -> None:
    """Refuse an adapter on a router that is a Linear, as in Llama 4. peft's layer fails on the tuple it returns."""
    for part in module.modules():
        base = getattr(part, "base_layer", None)
        is_router = isinstance(base, torch.nn.Linear) and type(base).__name__.endswith("Router")
        if is_router and not hasattr(part, "parameter_name"):
            raise UserError(
                f"peft puts an adapter on {type(base).__name__}, and a real step would fail there. "
                "Name the layers to adapt, such as --lora-targets q_proj,k_proj,v_proj,o_proj."
            )


@contextmanager
def _without_bitsandbytes() -> Iterator[None]:
    """Hide bitsandbytes. peft would load it, and PyTorch's compiler too, only to find that no layer is its own."""
    hidden = sys.modules.setdefault("bitsandbytes", cast(Any, None)) is None
    try:
        yield
    finally:
        if hidden:
            del sys.modules["bitsandbytes"]


def _targets(recipe: Recipe) -> list[str]:
    return [] if recipe.lora_targets == "all-linear" else recipe.lora_targets.split(",")


def why_no_chunked_loss(module: Any, recipe: Recipe) -> str | None:
    """Return the reason why this model cannot be given a chunked loss, or None if it can."""
    kind = type(module).__name__
    if not hasattr(module, "get_output_embeddings"):
        return f"needs a get_output_embeddings() method to find the layer that makes logits, and {kind} has none"
    head = None if kind.endswith("Classification") else module.get_output_embeddings()
    if head is None:
        return f"is for a language model's logits, and {kind} makes none"
    name = next((name for name, part in module.named_modules() if part is head), "")
    if hasattr(head, "lora_A") or any(f".{name}".endswith(f".{target}") for target in _targets(recipe)):
        return f"reads the weight of {name} directly, so it cannot train an adapter there"
    return None


def can_checkpoint(module: Any) -> bool:
    has_blocks = any(True for _ in internals.blocks(require("torch"), module))
    return bool(getattr(module, "supports_gradient_checkpointing", has_blocks))


def checkpoint_blocks(torch: Any, module: Any, *, selective: bool) -> None:
    options = {"use_reentrant": False} | ({"context_fn": _selective_contexts} if selective else {})
    if hasattr(module, "gradient_checkpointing_enable"):
        module.gradient_checkpointing_enable(gradient_checkpointing_kwargs=options)
        return
    found = set(internals.blocks(torch, module))
    if not found:
        raise UserError("--checkpointing needs blocks of layers in a ModuleList or Sequential; this model has none.")
    for block in found:
        block.forward = partial(require("torch.utils.checkpoint").checkpoint, block.forward, **options)


def _selective_contexts() -> Any:
    """Keep attention's output and every second matrix product, which is torchtitan's choice."""
    checkpoint = require("torch.utils.checkpoint")
    products: Counter[bool] = Counter()

    def is_kept(context: Any, operator: Any, *_: Any, **__: Any) -> bool:
        if str(operator) in ("aten.mm.default", "aten.addmm.default"):
            products[context.is_recompute] += 1
            return products[context.is_recompute] % 2 == 1
        return "scaled_dot_product" in str(operator)

    return checkpoint.create_selective_checkpoint_contexts(is_kept)


@contextmanager
def device_mesh(torch: Any, device: str, ranks: int) -> Iterator[Any]:
    with internals.one_rank_of(torch, ranks):
        yield require("torch.distributed.device_mesh").init_device_mesh(device, (ranks,))


def shard(torch: Any, module: Any, mesh: Any, recipe: Recipe) -> None:
    """Shard the model with FSDP2, with a unit for each block and one for the rest."""
    fsdp = require("torch.distributed.fsdp")
    low = getattr(torch, recipe.autocast) if recipe.autocast else None
    policy = fsdp.MixedPrecisionPolicy(param_dtype=low)
    scales = unsharded_scales(module)
    blocks = dict.fromkeys(block for block in internals.blocks(torch, module) if list(block.parameters()))
    for unit in (*blocks, module):
        fsdp.fully_shard(unit, mesh=mesh, mp_policy=policy, ignored_params=scales)


def keeps_block_inputs(recipe: Recipe) -> bool:
    return recipe.shard == "fsdp1" and bool(recipe.lora) and recipe.checkpointing


def keep_block_inputs(torch: Any, module: Any) -> list[Any]:
    """Return a list that will hold each block's input and its gradient, for the caller to clear when backward ends.

    FSDP1 does so for a frozen block that a reentrant checkpoint calls: it hooks the recomputed input to learn when to
    free the weights, and drops its hooks only at the end. In all else it takes about what FSDP2 does.
    """
    kept: list[Any] = []

    def keep(_: Any, args: tuple[Any, ...]) -> None:
        for tensor in internals.leaves(args[:1]):
            if getattr(tensor, "requires_grad", False):
                kept.append(tensor)
                tensor.register_hook(kept.append)

    for block in internals.blocks(torch, module):
        block.register_forward_pre_hook(keep)
    return kept


@contextmanager
def watching_resizes(torch: Any, resized: Callable[[Any], None]) -> Iterator[None]:
    original = torch.UntypedStorage.resize_

    def resize(storage: Any, size_bytes: int) -> Any:
        original(storage, size_bytes)
        resized(storage)
        return storage

    torch.UntypedStorage.resize_ = resize
    try:
        yield
    finally:
        del torch.UntypedStorage.resize_
