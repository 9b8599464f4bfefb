"""These types hold what `tuiwatch plan` is asked, and what it finds. An estimate's sizes are for one GPU."""

from collections.abc import Mapping
from dataclasses import dataclass

from tuiwatch.analysis.gpu_room import Fit
from tuiwatch.model.layers import Model


@dataclass(frozen=True, slots=True)
class ServingOptions:
    seq: int
    """This counts a request's tokens, prompt and answer together."""
    tensor_parallel: int = 1
    kv_dtype: str | None = None
    """This is `fp8`, `nvfp4` if a checkpoint says so, or None for the model's own."""
    gpu_utilization: float = 1.0
    batch_tokens: int | None = None
    """This is vLLM's `max_num_batched_tokens`, or None for its default on the card."""
    batch_requests: int | None = None
    """This is vLLM's `max_num_seqs`, or None for its default on the card."""
    dtype: str | None = None
    """This is torch's name for the type that the user asked for. Without one, vLLM serves float32 in 16 bits."""
    enforce_eager: bool = False


@dataclass(frozen=True, slots=True)
class ServingChange:
    """A `ServingChange` gives flags with which at least one request would fit."""

    flags: str
    weights_bytes: int
    kv_bytes: int
    requests: int
    verdict: Fit


@dataclass(frozen=True, slots=True)
class Serving:
    options: ServingOptions
    """These have every default filled in."""
    weights_bytes: int
    activations_bytes: int
    graphs_bytes: int
    other_bytes: int
    """This is what libraries take outside PyTorch's allocator, NCCL among them."""
    margin_bytes: int
    """This is what vLLM's share loses to the CUDA context and to the margin that vLLM leaves free."""
    kv_bytes_per_token: int
    request_bytes: int
    """This is one request's cache, in whole blocks."""
    room_bytes: int | None = None
    """This is the size of the smallest GPU used. With no GPU, this and the figures below are None."""
    budget_bytes: int | None = None
    """This is vLLM's share of `room_bytes`."""
    kv_bytes: int | None = None
    tokens: int | None = None
    requests: int | None = None
    verdict: Fit | None = None
    changes: tuple[ServingChange, ...] = ()
    notes: tuple[str, ...] = ()
    vllm_version: str = "0.36"
    """This is the release whose rules the estimate follows."""

    @property
    def needed_bytes(self) -> int:
        """Return the memory that serving one request takes."""
        overhead_bytes = self.activations_bytes + self.graphs_bytes + self.other_bytes + self.margin_bytes
        return self.weights_bytes + overhead_bytes + self.request_bytes


@dataclass(frozen=True, slots=True)
class Recipe:
    """A `Recipe` holds the choices that shape a training step. Each is the option of the same name."""

    batch: int | None = None
    seq: int | None = None
    input_shape: tuple[int, ...] | None = None
    """This is the shape of one sample."""
    loss: str = "full"
    optimizer: str = "adamw"
    autocast: str | None = None
    checkpointing: bool = False
    selective_checkpointing: bool = False
    accumulate: int = 1
    lora: int | None = None
    lora_targets: str = "all-linear"
    lora_dropout: float = 0.0
    lora_dtype: str = "float32"
    dtype: str | None = None
    quantize: str | None = None
    """This and `dtype` are only for trying a change: what the user gives is in the model as it was built."""
    upcast: bool = False
    shard: str | None = None
    ranks: int = 1
    bucket: int | None = None

    @property
    def is_fsdp(self) -> bool:
        return self.shard in ("fsdp", "fsdp1")

    @property
    def fsdp_ranks(self) -> int:
        """Return the number of ranks over which FSDP splits the traced weights, which is 1 without FSDP."""
        return self.ranks if self.is_fsdp else 1


@dataclass(frozen=True, slots=True)
class Parts:
    """`Parts` are the bytes that one rank holds at one moment."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    """These include every other temporary of forward and backward."""
    communication: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.communication


@dataclass(frozen=True, slots=True)
class Change:
    """A `Change` gives flags with which a step would fit."""

    flags: str
    peak_allocated_bytes: int
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Largest:
    of: str
    """This is `batch` or `seq`."""
    value: int
    """This is 0 if none fits."""
    is_model_limit: bool = False
    """This is true if the model's positions ran out before the memory did."""


@dataclass(frozen=True, slots=True)
class Training:
    """A `Training` is the estimate for one rank."""

    recipe: Recipe
    stages: Mapping[str, Parts]
    """These are the parts at each stage's peak."""
    input_shape: tuple[int, ...]
    trainable_parameters: int
    assumptions: tuple[str, ...]
    device: str | None
    """This is the GPU with the most room or, for several ranks, the smallest of those that they would take."""
    room_bytes: int | None
    context_bytes: int
    nccl_bytes: int
    least_cache_bytes: int
    cache_bytes: int
    verdict: Fit | None
    largest: Largest | None = None
    changes: tuple[Change, ...] = ()

    @property
    def peak_allocated_bytes(self) -> int:
        return max(parts.total for parts in self.stages.values())

    @property
    def needed_bytes(self) -> int:
        return self.peak_allocated_bytes + self.context_bytes + self.nccl_bytes + self.cache_bytes

    @property
    def least_needed_bytes(self) -> int:
        return self.needed_bytes - self.cache_bytes + self.least_cache_bytes

    @property
    def fits(self) -> bool | None:
        return None if self.verdict is None else self.verdict == "fits"


@dataclass(frozen=True, slots=True)
class Plan:
    model: Model
    limits: Mapping[str, int]
    """These are the bytes of weights that each GPU may take."""
    device_map: Mapping[str, int | str] | None
    notes: tuple[str, ...]
    quantization: str | None = None
    training: Training | None = None
    serving: Serving | None = None

    @property
    def fits(self) -> bool | None:
        return None if self.device_map is None else "cpu" not in self.device_map.values()
