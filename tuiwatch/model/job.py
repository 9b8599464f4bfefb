"""These types hold PyTorch's view of a job, as its hook reports it."""

from typing import Literal

from tuiwatch.model.ending import Ending, Stall
from tuiwatch.model.frozen import frozen
from tuiwatch.model.holders import AllocationLine, Holders, SourceLine, TensorShape
from tuiwatch.model.layers import Model

DATA, OTHER = "data", "other"
STARVED_SHARE = 0.3
SAME_PEAK_RATIO = 1.01
"""A peak counts as new only if it passes the last one by this factor."""
START_UP_STEPS = 3
SPAWNED = "--multiprocessing-fork"
"""This ends the command of a process that multiprocessing has spawned."""
# Slurm looks at its limits twice a minute, and then gives a job some time to stop. Clocks differ a little too.
_BEFORE_LIMIT_S, _AFTER_LIMIT_S = 10, 180


@frozen
class StageTime:
    name: str
    """This is `data`, `forward`, `backward`, `optimizer`, `eval` if every step has one, or `other`."""
    cpu_s: float = 0.0
    """The job's thread spent this long in the stage, waiting included. The GPU may do the work later."""
    gpu_s: float | None = None
    """This is the stage's length on the GPU's clock, idle gaps included. It is measured only on request."""


@frozen
class Loader:
    """A `Loader` describes the DataLoader that training draws from."""

    workers: int = 0
    batch_size: int | None = None
    cores: int | None = None
    """The job's CPU affinity allows this many cores."""
    busy_cores: float | None = None
    """Loading takes this much CPU: all the workers', or with no workers, the job's own while it waits for a batch."""


@frozen
class Timing:
    """A `Timing` is a typical recent step. Warm-up, an epoch's start and evaluations are left out."""

    step_s: float
    data_wait_s: float = 0.0
    stages: tuple[StageTime, ...] = ()
    """The stages' CPU times sum to the step. There are none if several threads train."""
    samples_per_s: float | None = None
    loader: Loader | None = None
    gpu_device: str | None = None
    """This is the device whose clock was read."""
    starved_steps: int = 0
    """Waiting for data has steadily taken a large share of this many steps. It is 0 if there is no such wait."""
    epoch_start_share: float = 0.0
    """This share of the whole run was spent between epochs, not counting evaluation."""


@frozen
class StepTime:
    """A `StepTime` is the mean time of the steps since the previous point, up to this step."""

    step: int
    seconds: float


@frozen
class Growth:
    """A `Growth` describes memory that rises steadily and is never given back."""

    bytes_each: int
    over: int
    unit: str = "step"
    """This is `step`, or `call` for a loop that calls the model and never steps."""


@frozen
class Held:
    """These are the sizes that were counted on a device at one moment."""

    parameter_bytes: int = 0
    buffer_bytes: int = 0
    gradient_bytes: int = 0
    optimizer_bytes: int = 0
    kept_bytes: int = 0


@frozen
class Allocator:
    """An `Allocator` is PyTorch's caching allocator on one device. Its peaks are the job's lifetime peaks."""

    device: str
    uuid: str | None = None
    """This is in CUDA's form: lower case, without NVML's `GPU-` or `MIG-`."""
    allocated_bytes: int = 0
    reserved_bytes: int = 0
    peak_allocated_bytes: int = 0
    peak_reserved_bytes: int = 0
    cap_bytes: int | None = None
    """This is the limit on reserved bytes, if the job has set one."""
    total_bytes: int | None = None
    """CUDA can use this much of the card."""
    retries: int = 0
    ooms: int = 0
    gpu_index: int | None = None
    """This is NVML's index. The viewer fills in this field and `driver_bytes`."""
    driver_bytes: int | None = None
    recent_peak_bytes: int | None = None
    """This is the most that was allocated in about the last second."""
    split_bytes: int = 0
    """This cache lies between live tensors, and so cannot be given back."""
    parameter_bytes: int = 0
    buffer_bytes: int = 0
    gradient_bytes: int = 0
    optimizer_bytes: int = 0
    growth: Growth | None = None
    budget: str | None = None
    """This says how the cap was derived, if tuiwatch set it."""
    outside_bytes: int | None = None
    """This is the driver's figure less reserved. The hook reads it at the end of a trial or a recorded job."""
    kept_bytes: int | None = None
    """These tensors belong to no model or optimizer, and stay from one step or call to the next."""
    at_peak: Held | None = None
    pool_bytes: int = 0
    """The private pools of CUDA graphs hold this much for replays to work in. It is neither allocated nor cache."""
    peak_without_trials_bytes: int | None = None
    """With `cudnn.benchmark` on, this is the most that was seen while cuDNN could not have been trying workspaces."""
    peak_with_pools_bytes: int = 0
    """This is the most that `allocated_bytes` and `pool_bytes` were seen to come to together."""
    card: str | None = None
    """This is the card's name, such as `NVIDIA H100 80GB HBM3`."""

    @property
    def cache_bytes(self) -> int:
        return max(0, self.reserved_bytes - self.allocated_bytes - self.pool_bytes)

    @property
    def needed_bytes(self) -> int:
        """Return the most that the job is known to have needed, for its tensors and its CUDA graphs."""
        return max(self.needed_for_tensors_bytes, self.peak_with_pools_bytes)

    @property
    def needed_for_tensors_bytes(self) -> int:
        return self.peak_allocated_bytes if self.peak_without_trials_bytes is None else self.peak_without_trials_bytes


@frozen
class Stage:
    """A `Stage` is one stage on one device. A job on no GPU has rows for `cpu`, with no peak."""

    name: str
    """`eval` includes `generate`, and each model's own row, such as `eval: RewardModel`."""
    device: str
    peak_allocated_bytes: int | None = None
    at_most_bytes: int | None = None
    """This is set if the peak is only known to lie between `peak_allocated_bytes` and this."""
    peak_step: int | None = None
    count: int = 0
    seconds: float = 0.0

    @property
    def exact(self) -> bool:
        return self.peak_allocated_bytes is not None and self.at_most_bytes is None


@frozen
class Neighbour:
    pid: int
    used_bytes: int | None = None
    name: str | None = None
    is_sibling: bool = False
    """This is true if the job's own parent started the neighbour."""


@frozen
class Weights:
    """These are the sizes of the models in use on one device, and what training them would add."""

    models: int = 0
    bytes: int = 0
    float32_bytes: int = 0
    gradient_bytes: int = 0
    state_bytes: int = 0
    unoptimized_bytes: int = 0
    """These parameters need gradients, though no optimizer has them."""


@frozen
class ForwardPass:
    """A `ForwardPass` sizes a model's call by the elements of its layers' outputs, without any logits."""

    share_done: float
    elements: int
    largest_elements: int
    backward_elements: int = 0
    """Backward holds at most this many more than the forward pass has kept."""
    blocks: int = 0
    blocks_done: int = 0
    block_elements: int = 0
    """This is the largest block's part of `elements`."""
    layers_in_block: int = 0
    tokens: int = 0
    """If the last layer makes logits over a vocabulary, it does so for this many positions."""
    vocabulary: int = 0


@frozen
class Batches:
    """`Batches` describes what the job has given to its model."""

    largest: tuple[TensorShape, ...] = ()
    """These are the inputs of the largest call that has passed."""
    size: int | None = None
    """This is that call's batch size, as the DataLoader counts it if there is one."""
    varies: bool = False
    """This is true if samples have had different lengths or sizes."""
    accumulates: bool = False
    """This is true if gradients have been alive at the start of a forward pass."""
    carried_bytes: int = 0
    """This much stays between calls now and did not at the first, as the last call's outputs do."""


@frozen
class Circumstances:
    """These facts tell how the memory came to be full."""

    clues: tuple[str, ...] = ()
    """Each clue names something that the job was doing, such as `loading-checkpoint`."""
    detected_stage: str | None = None
    batch_size: int | None = None
    calls_with_graph: int = 0
    """This many calls of the model have built a graph since the last backward."""
    usual_calls: int = 0
    grown_bytes: int = 0
    growth: Growth | None = None
    keeping_hook: SourceLine | None = None
    old_models: int = 0
    old_model_bytes: int = 0
    pinned_bytes: int = 0
    pinned_by: str | None = None
    """This says what keeps an earlier error alive: an `except` block, a `prompt` or a `variable`."""
    weights: Weights = Weights()
    share_of_blocks: float | None = None
    """Only a stored OOM has this in place of `forward`: the share of the blocks that the pass had come through."""
    module: str | None = None
    """This is the path of the innermost module that was running."""
    operation: str | None = None
    calls: tuple[SourceLine, ...] = ()
    """These are the user's frames, the outermost first."""
    call_site: SourceLine | None = None
    """This is the user's line that called into the model."""
    method: str | None = None
    """This is the model's method that the line called, such as `decode`, unless it called the model itself."""
    inputs: tuple[TensorShape, ...] = ()
    module_inputs: tuple[TensorShape, ...] = ()
    """These are the tensors that the innermost running modules were given, the innermost first."""
    largest_before: tuple[TensorShape, ...] = ()
    peak_before_bytes: int = 0
    """This is the highest peak of the forward and backward passes that have ended."""
    forward: ForwardPass | None = None
    held_at_call_bytes: int = 0
    """If the pass has several calls, this much was allocated as the last began."""
    held_at_backward_bytes: int = 0
    calls_to_come: int = 0
    """The source calls the same model this many more times before its backward."""


@frozen
class Oom:
    """An `Oom` is the state of one device when a request failed."""

    NO_ROOM_BYTES = 1 << 30
    """With less than this free, a context or a library may well find no room."""

    cause: str
    """This says what stood in the way of this one request. `diagnose` judges whether that is the job's real trouble."""
    allocator: Allocator
    free_bytes: int
    others_bytes: int = 0
    neighbours: tuple[Neighbour, ...] = ()
    place: SourceLine | None = None
    circumstances: Circumstances | None = None
    holders: Holders | None = None
    """Holders are looked for once a minute, so their time may be that of an earlier OOM."""
    lines: tuple[AllocationLine, ...] = ()
    """These are found along with the holders, if the job traces its allocations."""
    holders_error: str | None = None
    """This says why there are no holders."""
    holders_pending: bool = False
    """This is true while the search for the holders is still running."""
    requester: str | None = None
    """This asked for memory outside PyTorch's allocator: a `context`, `CUDA` itself, or a library such as `NCCL`."""
    was_rejected: bool = False
    """Under `throw_on_cudamalloc_oom`, PyTorch refused the request without emptying its cache."""


@frozen
class Event:
    kind: str
    """This is `peak`, `mark` or `oom`."""
    time: float
    step: int | None = None
    stage: str | None = None
    device: str | None = None
    bytes: int | None = None
    text: str | None = None
    oom: Oom | None = None
    inputs: tuple[TensorShape, ...] = ()
    """At a peak, these are the tensors that the model was given."""


@frozen
class Reading:
    """A `Reading` is one device's counters at a moment before the viewer attached."""

    time: float
    device: str
    allocated_bytes: int
    reserved_bytes: int


@frozen
class Pace:
    """A `Pace` is how fast a job steps. Its rates leave out the first steps, which warm up."""

    first_step_time: float
    step_s: float | None = None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    samples_from_loader: bool = False
    """The job gave no count, so its loader's batch size stands for one."""


@frozen
class EvalWithGrad:
    model: str
    kept_bytes: int | None = None
    """One call left this much allocated."""
    place: SourceLine | None = None
    device: str | None = None


@frozen
class TrialReadings:
    """Only a trial of `tuiwatch fit` takes these readings."""

    start_bytes: int | None = None
    loaded_bytes: int | None = None
    stopped: bool = False
    """The trial has taken its steps, and waits to be ended."""
    ranks_here: int = 1
    idle_optimizers: int = 0


@frozen
class Group:
    """A `Group` is what the ranks of one distributed job have in common."""

    key: str
    size: int
    one_host: bool = False
    """If the job keeps to one host, another job on another host may have the same key."""


@frozen
class Job:
    pid: int
    """This is the PID that the job sees, which in a container is not the host's."""
    started: float
    time: float
    torch_version: str | None = None
    rank: int | None = None
    stage: str | None = None
    step: int | None = None
    devices: tuple[Allocator, ...] = ()
    events: tuple[Event, ...] = ()
    models: tuple[Model, ...] = ()
    trail: tuple[Reading, ...] = ()
    notes: tuple[str, ...] = ()
    """Each note says what the hook cannot see, and why."""
    host: str = ""
    command: tuple[str, ...] = ()
    launch: str | None = None
    """The processes that were launched together share this."""
    stages: tuple[Stage, ...] = ()
    pace: Pace | None = None
    expandable_segments: bool = False
    stall: Stall | None = None
    eval_with_grad: EvalWithGrad | None = None
    ending: Ending | None = None
    group: Group | None = None
    trial: TrialReadings | None = None
    hook_fault: str | None = None
    """This error turned the hook off, and nothing later is known."""
    hook_traceback: str | None = None
    is_unrelated_task: bool = False
    """This is true if srun has numbered the process, and it has joined no process group."""
    passes_in_flight: int = 0
    """At most this many forward calls have waited for a backward. In a pipeline, each stage has its own number."""
    timing: Timing | None = None
    step_times: tuple[StepTime, ...] = ()
    """These cover the whole run, in at most 64 points."""
    has_paused: bool = False
    """In about the last second the job has done something other than step, such as save a checkpoint."""
    oom_counter: str | None = None
    """The job's cgroup counts OOM kills in this file."""
    oom_kills_at_start: int | None = None
    is_helper: bool = False
    """A helper is started by another process of the job, which may terminate it at any time. It has no rank."""
    start_ticks: int | None = None
    """This is when its process began, in the kernel's ticks since boot."""
    parent_is_hooked: bool = False
    """If its parent terminates it, the parent's hook says so in its last state."""
    batches: Batches | None = None
    time_limit: float | None = None
    """This is when Slurm was to end the job."""
    step_is_exact: bool = False
    """This is true if the step and the stage are known to be the last, even if the job was killed."""
    notices_crashes: bool = False
    """This is true if a crash or a SIGTERM would have left a trace. It is false under the job's own handlers."""

    @property
    def is_starting(self) -> bool:
        return (self.step or 0) < START_UP_STEPS

    @property
    def last_stall(self) -> Stall | None:
        """Return the stall that the job was in as something ended it."""
        stall, ending = self.stall, self.ending
        if not (stall and ending and (ending.state != "ended" or ending.traceback)):
            return None
        return stall.doubted(self.time) if stall.is_cpu_busy else stall

    @property
    def outran_its_state(self) -> bool:
        """Tell whether it died so soon after its first step that it had saved neither its stages nor its models."""
        return bool(self.ending and self.ending.killed and self.step and not (self.stages or self.models))

    @property
    def met_time_limit(self) -> bool:
        """Tell whether the job was stopped from outside just as its time under Slurm ran out."""
        if not ((ending := self.ending) and self.time_limit) or ending.oom_killed:
            return False
        was_stopped = "SIGTERM" in (ending.signal, ending.handled_signal) or ending.may_be_sigkill
        return was_stopped and -_BEFORE_LIMIT_S < ending.time - self.time_limit < _AFTER_LIMIT_S

    @property
    def may_be_terminated(self) -> bool:
        """Tell whether it is ordinary for its own job to end it with a signal."""
        return self.is_helper or (not self.step and self.rank is None)

    @property
    def is_killed_if_gone(self) -> bool:
        """Tell whether to call it killed if it leaves no ending. A parent with no hook may have ended its helper."""
        return not self.is_helper or self.parent_is_hooked

    @property
    def state(self) -> Literal["running", "ended", "failed", "killed"]:
        return self.ending.state if self.ending else "running"

    @property
    def peak_allocated_bytes(self) -> int | None:
        """Return the sum of its devices' peaks."""
        return sum(device.peak_allocated_bytes for device in self.devices) if self.devices else None

    def on_gpu(self, index: int) -> Allocator | None:
        return next((device for device in self.devices if device.gpu_index == index), None)

    def device(self, name: str | None) -> Allocator | None:
        return next((device for device in self.devices if device.device == name), None)
