"""How accelerate, DeepSpeed and bitsandbytes keep weights, known by their attributes and never imported."""

from typing import Any

from tuiwatch.hook import internals


def stand_ins(tensor: Any) -> list[Any]:
    """The tensors that really hold a parameter which is partitioned or quantized; none for a plain one."""
    own = tensor.__dict__
    if own.get("ds_tensor") is not None:
        return [own["ds_tensor"]]
    if (state := own.get("quant_state")) is not None:
        states = (state, getattr(state, "state2", None))
        return [tensor, *(getattr(each, name, None) for each in states for name in ("absmax", "code", "offset"))]
    return [tensor, own["SCB"]] if own.get("SCB") is not None else []


def companions(module: Any, name: str) -> list[Any]:
    """At its first call, an 8-bit layer moves its scales from the weight to itself."""
    scales = getattr(module.__dict__.get("state"), "SCB", None) if name == "weight" else None
    return [] if scales is None or module.weight.__dict__.get("SCB") is not None else [scales]


def logical_form(tensor: Any) -> tuple[Any, str | None]:
    """The shape that a parameter stands for, and the name of its packing; each None if it is the tensor's own."""
    own = tensor.__dict__
    if (state := own.get("quant_state")) is not None:
        return getattr(state, "shape", None), getattr(state, "quant_type", None)
    return own.get("ds_shape", internals.unsharded_shape(tensor)), None


def accelerate_offload(module: Any, name: str) -> str | None:
    """`cpu` or `disk`, if a hook of accelerate's loads this tensor for each call."""
    top = getattr(module, "__dict__", {}).get("_hf_hook")
    for hook in getattr(top, "hooks", None) or [top]:
        if getattr(hook, "offload", False):
            weights = hook.weights_map
            on_disk = getattr(getattr(weights, "dataset", None), "index", None) or ()
            return "disk" if getattr(weights, "prefix", "") + name in on_disk else "cpu"
    return None
