"""This module gives a simulated GPU's tensors the values on which a script's shapes and branches depend.

Kernels do nothing. But the GPU's memory is ordinary memory, so after PyTorch's own kernel has allocated the result,
the same operator can fill it on the CPU. That is done for token ids, masks and other small tensors. Activations have
no values, and where a script asks for some they are made up so as to need the most memory.
"""

from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

from tuiwatch.simulator.job.imports import after_import
from tuiwatch.simulator.job.notes import note
from tuiwatch.simulator.job.operators import replace_kernel, tensors_in, with_tensors

_MOST_FLOATS, _MOST_INTEGERS, _MOST_FLAGS = 1 << 16, 1 << 22, 1 << 28
_LARGEST_WEIGHT_BYTES, _LARGEST_DATA_BYTES = 2 << 20, 128 << 20
_MOST_EXPERTS = 1024
_PLAUSIBLE = 63 / 64
"""This is a valid probability in every type, and as a score it passes nearly any threshold."""
_LEFT_ALONE = (
    "_foreach_",
    "_fused_",
    "_amp_",
    "empty",
    "resize",
    "set_",
    "record_stream",
    "is_set_to",
    "cudnn",
    "sparse",
    # Code such as `2 ** tensor` calls this with a number on the GPU, which Python cannot be given.
    "pow.Tensor_Tensor_out",
)
_OVERWRITE = {"copy_", "fill_", "zero_", "random_", "uniform_", "normal_", "bernoulli_", "exponential_"}
_CHOOSE = {"argmax", "argmin", "max", "min", "topk", "sort", "multinomial"}
# The shape of these operators' results depends on their values, which PyTorch's own kernels would read from the GPU.
_SHAPED_BY_VALUES = {
    "nonzero",
    "bincount",
    "repeat_interleave",
    "_unique",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
}
_COMPARE = {"gt", "ge", "lt", "le"}
_ONLY_READ = {"_local_scalar_dense", "equal"}
_SPREAD = (
    "A choice among experts or classes depends on values. Tokens were spread evenly, and a real run may be uneven."
)
_ALL_KEPT = "A tensor's shape depends on values that are not computed. It was given the largest shape that it can have."
_COUNTS_UNKNOWN = (
    "The script read counts that depend on values which are not computed. A shape made from them may differ."
)
_DATA_LOST = "it read a number that comes from over 128 MiB of integers, which are not computed"
_UNBOUNDED = "repeat_interleave was given counts that are not computed, so its result could have any size"


class Origin(IntEnum):
    """An `Origin` says how far a tensor's values can be trusted. A result has the worst origin of its inputs."""

    REAL = 0
    CHOSEN = 1
    MADE_UP = 2
    NONE = 3


class _Schema(NamedTuple):
    name: str
    written: tuple[int, ...]
    """These are the positions of the arguments that the operator changes."""
    outs: tuple[str, ...]
    tensors: tuple[int, ...]


@cache
def _schema(operator: Any) -> _Schema:
    changed = [(place, each) for place, each in enumerate(operator._schema.arguments) if each.is_write]
    written = tuple(place for place, each in changed if not each.kwarg_only)
    outs = tuple(each.name for _, each in changed if each.kwarg_only)
    kinds = (str(each.type) for each in operator._schema.arguments if not each.kwarg_only)
    return _Schema(operator._opname, written, outs, tuple(at for at, kind in enumerate(kinds) if kind == "Tensor"))


def origin_of(tensor: Any) -> Origin:
    """Return the origin that the tensor's storage carries. A new storage carries none, so has no values."""
    return getattr(tensor.untyped_storage(), "tuiwatch_origin", Origin.NONE) if tensor.is_cuda else Origin.REAL


def _is_small(tensor: Any) -> bool:
    """Tell whether a tensor may have values. Ids and masks may be large, but narrower integers are often weights."""
    if tensor.is_floating_point():
        return bool(tensor.numel() <= _MOST_FLOATS)
    return bool(tensor.numel() <= _MOST_INTEGERS or (_is_data(tensor) and tensor.nbytes <= _LARGEST_DATA_BYTES))


def _is_data(tensor: Any) -> bool:
    return str(tensor.dtype) in ("torch.int64", "torch.bool")


class Values:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._has_lost_data = False

    def install(self) -> None:
        torch = self._torch
        on_the_cpu = set(torch._C._dispatch_get_registrations_for_dispatch_key("CPU"))
        on_a_gpu = set(torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"))
        for name in (on_the_cpu & on_a_gpu) | {"aten::copy_"}:
            if name.startswith("aten::") and not any(word in name for word in _LEFT_ALONE):
                replace_kernel(torch, name, self._run)
        after_import("torchvision", lambda _: replace_kernel(torch, "torchvision::nms", self._keep_every_box))

    def _keep_every_box(self, _: object, native: Callable[[], Any], args: tuple[Any, ...], __: object) -> Any:
        native()
        note("unseen", _ALL_KEPT)
        return self._torch.arange(len(args[0]), device=args[0].device)

    def _run(self, operator: Any, native: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        torch, schema = self._torch, _schema(operator)
        if schema.name in _SHAPED_BY_VALUES:
            return self._shaped_by_values(operator, args, kwargs)
        if schema.name in _ONLY_READ:
            native()  # This waits for the GPU.
            if args[0].dtype in (torch.int32, torch.int64) and origin_of(args[0]) >= Origin.MADE_UP:
                note(*("doubt", _DATA_LOST) if self._has_lost_data else ("unseen", _COUNTS_UNKNOWN))
            return operator(*with_tensors(torch, args, self._readable))
        result = native()
        if not (schema.written or schema.outs) and args and self._are_activations(args[0], result):
            result.untyped_storage().tuiwatch_origin = Origin.NONE
            return result
        changed = [
            *tensors_in(torch, [args[place] for place in schema.written], [kwargs[name] for name in schema.outs])
        ]
        outputs = changed or [*tensors_in(torch, result)]
        if not changed and not any(map(_is_small, outputs)):
            return result
        skipped = schema.name in _OVERWRITE
        inputs = [
            *tensors_in(torch, args[skipped:], [each for name, each in kwargs.items() if name not in schema.outs])
        ]
        if not changed and any(each.is_cuda and _shares(each, inputs) for each in outputs):
            return result
        origin = self._fill(operator, args, kwargs, inputs, outputs)
        for each in outputs:
            if each.is_cuda:
                storage = each.untyped_storage()
                is_whole = each.nbytes >= storage.nbytes()
                before = getattr(
                    storage, "tuiwatch_origin", Origin.REAL if storage.nbytes() <= _MOST_FLOATS else Origin.NONE
                )
                is_a_score = schema.name in _CHOOSE and origin == Origin.CHOSEN and each.is_floating_point()
                storage.tuiwatch_origin = Origin.NONE if is_a_score else origin if is_whole else max(origin, before)
        if schema.name == "scatter_" and len(args) == 4 and origin == Origin.NONE:
            self._keep_one_hot(*args)
        return result

    def _are_activations(self, given: Any, result: Any) -> bool:
        """Tell quickly whether an operator has made floats from a tensor without values, as most operators do."""
        are_tensors = isinstance(result, self._torch.Tensor) and isinstance(given, self._torch.Tensor)
        return are_tensors and result.is_cuda and result.is_floating_point() and origin_of(given) == Origin.NONE

    def _keep_one_hot(self, mask: Any, axis: int, indices: Any, value: Any) -> None:
        """Keep the values of a large one-hot mask, by which tokens find their experts, at one byte each."""
        torch, storage = self._torch, mask.untyped_storage()
        is_one_hot = type(value) is int and value == 1 and mask.dtype == torch.long and mask.nbytes == storage.nbytes()
        if is_one_hot and mask.numel() <= _MOST_FLAGS and origin_of(indices) <= Origin.CHOSEN:
            flags = torch.empty_strided(mask.shape, mask.stride(), dtype=torch.bool, device="cpu").zero_()
            storage.tuiwatch_flags = flags.scatter_(axis, self._readable(indices), True)
            storage.tuiwatch_origin = origin_of(indices)

    def _fill(self, operator: Any, args: Any, kwargs: Any, inputs: list[Any], outputs: list[Any]) -> Origin:
        """Write the outputs' values if they are worth having, and return their origin."""
        schema = _schema(operator)
        origin = max(map(origin_of, inputs), default=Origin.REAL)
        counts = [each for each in outputs if not (each.is_floating_point() or each.is_complex())]
        if origin >= Origin.MADE_UP and schema.name in _CHOOSE and counts and inputs[0].is_floating_point():
            self._choose(schema.name, args, kwargs, counts[0])
            return Origin.CHOSEN
        if origin == Origin.NONE and schema.name in _COMPARE and self._is_a_filter(args, outputs[0]):
            self._on_cpu(outputs[0]).fill_(True)
            return Origin.MADE_UP
        leaves_the_gpu = not all(each.is_cuda for each in outputs)
        is_of_counts = schema.name == "copy_" and inputs[0].is_cuda and not inputs[0].is_floating_point()
        is_wanted = all(map(_is_small, outputs)) or (is_of_counts and _is_small(inputs[0].expand_as(outputs[0])))
        # Quantised weights are integers too, and would fill RAM.
        loaded = [each for each in inputs if not each.is_cuda and each.nbytes > _LARGEST_WEIGHT_BYTES]
        is_loaded = not all(map(_is_data, loaded))
        self._has_lost_data |= not is_wanted and any(map(_is_data, loaded))
        # Only real data is worth the time and the RAM of a large tensor.
        is_wanted &= origin == Origin.REAL or all(each.numel() <= _MOST_INTEGERS for each in outputs)
        if not is_wanted or is_loaded or (origin == Origin.NONE and not (counts or leaves_the_gpu)):
            return Origin.NONE
        if all(each.numel() <= _MOST_INTEGERS or (origin == Origin.REAL and _is_small(each)) for each in inputs):
            with suppress(Exception):  # The CPU may lack this type, or refuse an index that was made up.
                self._compute(operator, args, kwargs, outputs)
                return min(origin, Origin.MADE_UP)
        for each in counts:
            # A large mask is taken to be true throughout, and so its sum is its size.
            size = (
                max((own.numel() for own in inputs), default=0) // max(1, each.numel()) if schema.name == "sum" else 0
            )
            is_of_a_mask = schema.name in ("all", "any") and origin_of(inputs[0]) < Origin.NONE
            self._on_cpu(each).fill_(size or is_of_a_mask)
        return Origin.MADE_UP if counts and len(counts) == len(outputs) else Origin.NONE

    def _compute(self, operator: Any, args: Any, kwargs: dict[str, Any], outputs: list[Any]) -> None:
        torch, schema = self._torch, _schema(operator)

        def on_cpu(tensor: Any) -> Any:
            if not any(tensor is each for each in outputs):
                return self._readable(tensor)
            view = self._on_cpu(tensor)
            is_read = schema.written and schema.name not in _OVERWRITE
            return view.copy_(self._readable(tensor)) if is_read and origin_of(tensor) == Origin.NONE else view

        options = {name: None if name == "generator" else each for name, each in kwargs.items()}
        options |= {"device": "cpu"} if "device" in options else {}
        # In `ids & 1` a number stands for a tensor, and only another overload takes it as a number.
        has_number = any(not isinstance(args[place], torch.Tensor) for place in schema.tensors)
        overload = operator.overloadpacket if has_number else operator
        result = overload(*with_tensors(torch, args, on_cpu), **with_tensors(torch, options, on_cpu))
        if not (schema.written or schema.outs):
            for output, own in zip(outputs, tensors_in(torch, result), strict=True):
                self._on_cpu(output).copy_(own)

    def _is_a_filter(self, args: Any, mask: Any) -> bool:
        """Tell whether scores are compared with a threshold that any of them could pass. Then all of them do."""
        is_in_range = isinstance(args[1], self._torch.Tensor) or 0 < args[1] < 1
        return bool(args[0].is_floating_point() and is_in_range and 1 < mask.numel() <= _MOST_INTEGERS)

    def _choose(self, name: str, args: Any, kwargs: dict[str, Any], indices: Any) -> None:
        """Spread the choices evenly. In a vocabulary, avoid both ends, where the tokens that stop a text lie."""
        scores, place = args[0], {"topk": 2, "multinomial": 9}.get(name, 1)
        axis = kwargs.get("dim", args[place] if len(args) > place and type(args[place]) is int else None)
        axis = -1 if axis is None and name in ("topk", "sort", "multinomial") else axis
        among = scores.numel() if axis is None or not scores.dim() else scores.shape[axis]
        view = self._on_cpu(indices)
        if name in ("topk", "sort") and view.dim():
            view = view.movedim(axis, -1)
        if view.numel() > _MOST_INTEGERS:
            view = view[..., :1]
        each_row = view.shape[-1] if name in ("topk", "sort") and view.dim() else 1
        turns = self._torch.arange(view.numel(), device="cpu")
        if name == "sort":
            turns = turns + turns // each_row
        is_among_experts = among <= _MOST_EXPERTS and view.numel() >= among
        first, span = (0, among) if is_among_experts or each_row > among // 4 else (among // 3, among // 4)
        view.copy_((first + turns % max(1, span)).view(view.shape))

    def _shaped_by_values(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        torch, (given, *rest) = self._torch, args
        origin = max(map(origin_of, tensors_in(torch, args)))
        out = kwargs.pop("out", None)
        if operator._opname == "nonzero" and origin >= Origin.MADE_UP:
            note("unseen", _ALL_KEPT)
            origin = Origin.MADE_UP if given.numel() <= _MOST_INTEGERS else Origin.NONE
            shape = (given.dim(), given.numel())
            own = torch.ones(given.shape, dtype=torch.bool, device="cpu").nonzero() if origin < Origin.NONE else None
            result = torch.empty(shape, dtype=torch.long, device="meta").t() if own is None else own
        else:
            values = self._readable(given)
            if origin >= Origin.MADE_UP and "unique" in operator._opname:
                note("unseen", _ALL_KEPT)
                values = torch.arange(given.numel(), device="cpu").view(given.shape).to(given.dtype)
            elif origin >= Origin.MADE_UP and operator._opname == "repeat_interleave" and not kwargs.get("output_size"):
                note("doubt", _UNBOUNDED)
            elif origin != Origin.REAL:
                note("unseen", _SPREAD if origin == Origin.CHOSEN else _COUNTS_UNKNOWN)
            plain = operator.overloadpacket.default if out is not None else operator
            result = plain(values, *with_tensors(torch, rest, self._readable), **kwargs)

        def on_gpu(tensor: Any) -> Any:
            made = torch.empty_like(tensor, device=given.device) if out is None else out.resize_(tensor.shape)
            if not tensor.is_meta:
                self._on_cpu(made).copy_(tensor)
                made.untyped_storage().tuiwatch_origin = min(origin, Origin.MADE_UP)
            return made

        return with_tensors(torch, result, on_gpu)

    def _on_cpu(self, tensor: Any) -> Any:
        """Return a CPU tensor over the same memory."""
        if not tensor.is_cuda:
            return tensor
        torch, storage = self._torch, tensor.untyped_storage()
        same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
        view = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return view.set_(same, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _readable(self, tensor: Any) -> Any:
        """Return the tensor's values on the CPU. Without any, a number lies between 0 and 1, and a mask is true."""
        if origin_of(tensor) < Origin.NONE:
            if tensor.is_cuda and (flags := getattr(tensor.untyped_storage(), "tuiwatch_flags", None)) is not None:
                return flags.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).to(tensor.dtype)
            return self._on_cpu(tensor)
        value = _PLAUSIBLE if tensor.is_floating_point() else tensor.dtype == self._torch.bool
        return self._torch.full((), value, dtype=tensor.dtype, device="cpu").expand(tensor.shape)


def _shares(output: Any, inputs: list[Any]) -> bool:
    """Tell whether an operator has only returned a view of an input."""
    return any(each.is_cuda and each.untyped_storage() is output.untyped_storage() for each in inputs)
