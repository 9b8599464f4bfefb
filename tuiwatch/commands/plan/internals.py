"""This module holds every private name of torch and transformers that `plan` uses, and its walks over a module."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tuiwatch.commands.plan.config import require

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def from_config(kind: Any, config: Any, dtype: Any) -> Any:
    return kind._from_config(config, dtype=dtype)


def classes_by_config(auto_class: Any) -> Any:
    return auto_class._model_mapping


def no_split_classes(module: Any) -> list[str]:
    return sorted({name for part in module.modules() for name in getattr(part, "_no_split_modules", None) or ()})


def tensor_tables(module: Any) -> tuple[dict[str, Any], ...]:
    return module._parameters, module._buffers, vars(module)


def own_tensors(module: Any) -> list[tuple[str, Any]]:
    """Return the module's parameters, its buffers, and the tensors that are its plain attributes."""
    tensor = sys.modules["torch"].Tensor
    return [(name, each) for table in tensor_tables(module) for name, each in table.items() if isinstance(each, tensor)]


def local_shard(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def called_by_fsdp() -> bool:
    """Tell whether FSDP is on the stack. It works in hooks, so it is never above a model's own operators."""
    return any("_fully_shard" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))


@contextmanager
def one_rank_of(torch: Any, ranks: int) -> Iterator[None]:
    """Join, as rank 0, a process group whose collectives do nothing."""
    store = require("torch.testing._internal.distributed.fake_pg").FakeStore()
    torch.distributed.init_process_group("fake", store=store, rank=0, world_size=ranks)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def leaves(tree: Any) -> list[Any]:
    return list(require("torch.utils._pytree").tree_leaves(tree))


def map_tensors(torch: Any, convert: Callable[[Any], Any], tree: Any) -> Any:
    return require("torch.utils._pytree").tree_map_only(torch.Tensor, convert, tree)


def fake_mode() -> Any:
    return require("torch._subclasses.fake_tensor").FakeTensorMode(allow_non_fake_inputs=True)


def fake_tensor_class() -> Any:
    return require("torch._subclasses.fake_tensor").FakeTensor


def fake_like(torch: Any, mode: Any, tensor: Any) -> Any:
    """Return a fake CPU tensor of this shape. Asking the mode for one takes several times as long."""
    with on_meta(mode):
        return fake_tensor_class()(mode, torch.empty_like(tensor, device="meta"), torch.device("cpu"))


def on_meta(mode: Any) -> Any:
    """Return a context in which fake tensors are the meta tensors that they wrap, and no mode sees an operator."""
    return sys.modules["torch._subclasses.fake_tensor"].in_kernel_invocation_manager(mode)


def known_value(fake: Any) -> bool:
    return getattr(fake, "constant", None) is not None


def reads_a_value(torch: Any, operator: Any) -> bool:
    return operator is torch.ops.aten._local_scalar_dense.default


def is_grouped_product(operator: Any) -> bool:
    return bool(operator._schema.name == "aten::_grouped_mm")


def dispatch_mode(handler: Handler) -> Any:
    """Return a mode in which `handler` is called in place of each operator, in backward too."""

    def dispatch(_: Any, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return handler(operator, args, kwargs or {})

    base = require("torch.utils._python_dispatch").TorchDispatchMode
    members = {"__torch_dispatch__": dispatch, "_should_skip_dynamo": classmethod(lambda _: False)}
    return type("Handled", (base,), members)()


@contextmanager
def kernel_overrides(torch: Any) -> Iterator[Any]:
    """Yield a library whose kernels replace aten's until the block ends."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        yield library


def flash_attention(torch: Any, query: Any, key: Any, value: Any, dropout: float, causal: bool) -> Any:
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, dropout, causal)[0]


def efficient_attention(torch: Any, query: Any, key: Any, value: Any, bias: Any, dropout: float, causal: bool) -> Any:
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, dropout, causal)[0]


def math_attention(torch: Any, query: Any, key: Any, value: Any, bias: Any, dropout: float, causal: bool) -> Any:
    operator = torch.ops.aten._scaled_dot_product_attention_math
    return operator(query, key, value, bias, dropout, causal, enable_gqa=query.size(-3) != key.size(-3))[0]


@contextmanager
def unpacked_sequences(masking: Any) -> Iterator[None]:
    """Stop transformers from taking fake positions for packed sequences, whose mask would rule out flash attention."""
    original = getattr(masking, "find_packed_sequence_indices", None)
    if original is None:
        yield
        return
    masking.find_packed_sequence_indices = lambda *_, **__: None
    try:
        yield
    finally:
        masking.find_packed_sequence_indices = original


class _Labelling(dict[str, Any]):
    """This dictionary labels each packed parameter as it enters, since a copy of one loses its attributes."""

    labels: dict[str, Any]

    def __setitem__(self, name: str, parameter: Any) -> None:
        if name in self.labels and parameter is not None:
            parameter.quant_state = self.labels[name]
        super().__setitem__(name, parameter)


def store_packed(module: Any, name: str, packed: Any, label: Any) -> None:
    """Store a packed weight. Its label goes where bitsandbytes keeps the true shape, and the layer map looks."""
    if not isinstance(module._parameters, _Labelling):
        module._parameters = _Labelling(module._parameters)
        module._parameters.labels = {}
    module._parameters.labels[name] = label
    module._parameters[name] = packed


def packing_of(module: Any, name: str) -> Any:
    return module._parameters.labels[name]


def packed_names(module: Any) -> list[str]:
    return list(module._parameters.labels) if isinstance(module._parameters, _Labelling) else []


def own_parameters(module: Any) -> dict[str, Any]:
    return {name: parameter for name, parameter in module._parameters.items() if parameter is not None}


def kept_in_float32(module: Any) -> list[str]:
    return list(getattr(module, "_keep_in_fp32_modules", None) or ())


def apply_gate(experts: Any, gate_and_up: Any) -> Any:
    return experts._apply_gate(gate_and_up)


def apply_norm(experts: Any, output: Any, expert_ids: Any) -> Any:
    return experts._apply_post_expert_norm(output, expert_ids)


def replace_tensors(torch: Any, module: Any, convert: Callable[[Any], Any]) -> None:
    """Convert every tensor. Unlike `Module.to`, this keeps tied weights tied, and reaches plain attributes."""
    done: dict[int, tuple[Any, Any]] = {}
    for part in module.modules():
        for table in tensor_tables(part):
            for name, old in table.items():
                if not isinstance(old, torch.Tensor):
                    continue
                if id(old) not in done:
                    new = convert(old)
                    is_parameter = isinstance(old, torch.nn.Parameter)
                    # The old tensor is kept, or a new one could take its id.
                    done[id(old)] = old, torch.nn.Parameter(new, old.requires_grad) if is_parameter else new
                table[name] = done[id(old)][1]


def blocks(torch: Any, module: Any) -> Iterator[Any]:
    """Yield the outermost members of lists and sequences that are themselves made of layers."""
    containers = torch.nn.ModuleList, torch.nn.Sequential
    for child in module.children():
        if isinstance(module, containers) and not isinstance(child, torch.nn.ModuleList) and list(child.children()):
            yield child
        else:
            yield from blocks(torch, child)
