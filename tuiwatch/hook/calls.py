"""This module holds the functions that a job calls. Set-up refuses bad arguments, and the rest never raises."""

import functools
import importlib
import inspect
import math
import sys
import types
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

from tuiwatch.hook import internals
from tuiwatch.hook.allocator.budget import Budget
from tuiwatch.hook.allocator.cuda import Cuda
from tuiwatch.hook.call_stack import comes_from_the_job, warn, warn_hook_is_off
from tuiwatch.hook.metrics import Metrics, from_hook, from_torch
from tuiwatch.hook.runtime import Hook, runtime
from tuiwatch.masking import shortened
from tuiwatch.system.settings import disabled, trial_cap_bytes
from tuiwatch.units import parse_size

Run = AbstractContextManager[None]
"""A `Run` is one run of a stage, which counts once however often it is entered."""

F = TypeVar("F", bound=Callable[..., Any])

_LONGEST_NAME, _LONGEST_MARK = 60, 200


def staged(function: Callable[..., Any], new_run: Callable[[], Run], compiling: Callable[[], bool]) -> Any:
    """Put a function's body in a stage, and leave it the kind of function that it was.

    A generator's body is in the stage while it runs, and not while its consumer does. No wrapper holds an argument or
    a yielded value for longer than the function itself would.
    """

    def plain(*args: Any, **kwargs: Any) -> Any:
        if compiling():  # An old compiler cannot enter an object that it did not see made.
            return function(*args, **kwargs)
        with new_run():
            return function(*args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        inner = function(*args, **kwargs)
        del args, kwargs
        with new_run():
            return await inner

    def generator(*args: Any, **kwargs: Any) -> Any:
        inner = function(*args, **kwargs)
        del args, kwargs
        return (yield from inner if compiling() else _Resumed(inner, new_run()))

    async def async_generator(*args: Any, **kwargs: Any) -> Any:
        inner, run = function(*args, **kwargs), new_run()
        del args, kwargs
        passed = [_first_step(inner)]
        while True:
            try:
                with run:
                    passed.append(await passed.pop())
            except StopAsyncIteration:
                return
            try:
                passed.append(inner.asend((yield passed.pop())))
            except GeneratorExit:
                with run:
                    await inner.aclose()
                raise
            except BaseException as error:
                passed.append(inner.athrow(error))

    wrapper: Any = plain
    kinds = (function, type(function).__call__)  # An object's kind is that of its __call__.
    if any(map(inspect.iscoroutinefunction, kinds)):
        wrapper = coroutine
    elif any(map(inspect.isasyncgenfunction, kinds)):
        wrapper = async_generator
    elif any(map(inspect.isgeneratorfunction, kinds)):
        is_awaitable = getattr(getattr(function, "__code__", None), "co_flags", 0) & inspect.CO_ITERABLE_COROUTINE
        wrapper = types.coroutine(generator) if is_awaitable else generator
    return functools.wraps(function)(wrapper)


class _Resumed:
    def __init__(self, inner: Generator[Any, Any, Any], run: Run) -> None:
        self._inner, self._run = inner, run

    def __iter__(self) -> "_Resumed":
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: object) -> Any:
        with self._run:
            return self._inner.send(value)

    def throw(self, *error: Any) -> Any:
        try:
            with self._run:
                return self._inner.throw(*error)
        finally:
            del error  # Its traceback holds this frame.

    def close(self) -> None:
        with self._run:
            self._inner.close()


def _first_step(inner: AsyncGenerator[Any, Any]) -> Any:
    """Start an async generator unknown to the event loop, which would close it. The wrapper does that instead."""
    hooks = sys.get_asyncgen_hooks()
    try:
        sys.set_asyncgen_hooks(None, lambda _: None)
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def watch(
    model: Any = None,
    optimizer: Any = None,
    *,
    layers: bool = False,
    passive: bool = False,
    trace: bool = False,
    timing: bool = False,
) -> None:
    """Let tuiwatch see this job. Call it again for each further model.

    The model is not changed, and is not kept alive. With `layers`, one step's activations are measured
    layer by layer. With `passive`, nothing in the allocator is patched or reset, and most stage peaks
    are only bounds. With `trace`, the line that made each tensor is kept, so that an OOM can list them.
    With `timing`, stages are timed on the GPU's clock too.
    """
    if not (torch := _torch()):
        return
    if model is not None and not isinstance(model, torch.nn.Module):
        raise TypeError(f"tuiwatch.watch: model must be a torch.nn.Module, not {type(model).__name__}")
    optimizers = optimizer if isinstance(optimizer, list | tuple) else [] if optimizer is None else [optimizer]
    for each in optimizers:
        if not hasattr(each, "param_groups"):
            raise TypeError(f"tuiwatch.watch: optimizer must be a torch.optim.Optimizer, not {type(each).__name__}")
    if hook := runtime.ensure(torch, passive=bool(passive)):
        if layers:
            hook.state.detector.layer_activations.request()
        if trace:
            hook.guarded(hook.answers.keep_lines)
        if timing:
            hook.state.read_gpu_clock(hook.guarded)
        for each in optimizers:
            hook.guarded(hook.state.counter.add_optimizer, each)
        if model is not None:
            hook.guarded(hook.state.counter.add, model, runtime.local.thread)
        hook.guarded(hook.wake)


class stage:
    """A `stage` names a part of the job, as a context manager or a decorator. Stages may nest."""

    def __init__(self, name: str) -> None:
        if callable(name):
            raise TypeError('tuiwatch.stage needs a name, as in @tuiwatch.stage("eval")')
        self.name = name

    def __enter__(self) -> None:
        if not is_compiling():
            runtime.between_graphs(_enter, self)

    def __exit__(self, *_: object) -> None:
        if not is_compiling():
            runtime.between_graphs(_leave, self)

    def __call__(self, function: F) -> F:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(self(function.__func__))
        return cast(F, staged(function, lambda: _Run(self.name), is_compiling))


class _Run(stage):
    """A `_Run` is one call of a decorated function. A generator enters it each time that it resumes."""

    counted = False


def step(samples: float | None = None, tokens: float | None = None) -> None:
    """Count a step, in place of the optimizer's. `samples` and `tokens` give the job's throughput."""
    if not is_compiling():
        runtime.between_graphs(_step, samples, tokens)


def mark(text: str) -> None:
    """Put a note on the job's time line."""
    if not is_compiling():
        runtime.between_graphs(_mark, text)


def budget(reserve: str | int = "1GiB", fraction: float | None = None, device: Any = None) -> Budget:
    """Cap PyTorch at the memory that is really free, less `reserve`, and at most `fraction` of the card.

    The cap is set on `device`, or else on each device as the job first uses it.
    """
    reserve_bytes = _reserve_bytes(reserve)
    if fraction is not None and (isinstance(fraction, bool | str) or not 0 < fraction <= 1):
        raise ValueError(f"tuiwatch.budget: fraction must be above 0 and at most 1, not {fraction!r}")
    torch = _torch()
    hook = runtime.ensure(torch) if torch else None
    # A cap that was asked for holds even if the hook has had to turn itself off.
    cuda = hook.state.cuda if hook else Cuda(torch) if torch else None
    if cuda is None or not cuda.exists():
        return Budget(None, reserve_bytes, fraction, None)
    made = Budget(cuda, reserve_bytes, fraction, _device_index(torch, device), trial_cap_bytes())
    if hook:
        hook.state.budgets.add(made)
        if cuda.ready():
            hook.guarded(hook.state.budgets.begin)
    if device is not None or not hook or torch.cuda.device_count() == 1:
        _ = made.cap_bytes
    return made


def peak_bytes() -> int | None:
    """Return the most that this job has had allocated on one GPU, or None without a GPU."""
    torch = sys.modules.get("torch")
    if torch is None or disabled():
        return None
    if not torch.cuda.is_initialized():
        return 0 if torch.cuda.device_count() else None
    hook = runtime.current()
    if hook and (devices := hook.guarded(lambda: hook.state.devices(may_wait=True))):
        return max(device.peak_allocated_bytes for device in devices)
    if torch.cuda.get_allocator_backend() != "native":
        return None
    return max(int(torch.cuda.max_memory_allocated(index)) for index in range(torch.cuda.device_count()))


def metrics() -> Metrics:
    """Return this job's figures for a logger, such as `gpu0/allocated_mib`. What is not known is left out.

    Stage peaks and times need the hook, which this does not start. In compiled code the result is empty.
    """
    return {} if is_compiling() else cast(Metrics, runtime.between_graphs(_metrics))


def refresh(*, waits_for_variables: bool = False) -> None:
    """Bring this process's hook, if it has one, up to date."""
    if hook := runtime.current():
        if waits_for_variables:
            hook.guarded(hook.oom_variables.wait)
        hook.guarded(hook.state.count)


def _torch() -> Any:
    try:
        return None if disabled() else importlib.import_module("torch")
    except ImportError as error:
        warn_hook_is_off(error)
        return None


def is_compiling() -> bool:
    return "torch.compiler" in sys.modules and internals.compiling_test(sys.modules["torch"])()


def woken_hook() -> Hook | None:
    """Return the hook, starting it if the job has not called `watch()`."""
    hook = runtime.current()
    if hook is None and "torch" in sys.modules and not disabled():
        hook = runtime.ensure(sys.modules["torch"])
    if hook and not hook.awake:
        hook.guarded(hook.wake)
    return hook


def _enter(own: stage) -> None:
    counts = True
    if isinstance(own, _Run):
        counts, own.counted = not own.counted, True
    if hook := woken_hook():
        hook.guarded(lambda: hook.state.detector.enter(own, shortened(str(own.name), _LONGEST_NAME), counts))
        hook.notify_listener()


def _leave(own: stage) -> None:
    if hook := runtime.current():
        hook.guarded(hook.state.detector.leave, own)
        hook.notify_listener()


def _step(samples: object, tokens: object) -> None:
    if hook := woken_hook():
        hook.guarded(lambda: hook.state.detector.user_steps(_amount(hook, samples), _amount(hook, tokens)))
        hook.notify_listener()


def _mark(text: object) -> None:
    if hook := woken_hook():
        hook.guarded(lambda: hook.state.mark(shortened(str(text), _LONGEST_MARK)))


def _metrics() -> Metrics:
    if (hook := runtime.current()) and (figures := hook.guarded(from_hook, hook.state)) is not None:
        return figures
    try:
        return from_torch(torch) if (torch := sys.modules.get("torch")) else {}
    except Exception as error:
        if comes_from_the_job(error):
            raise
        return {}


def _amount(hook: Hook, value: Any) -> float:
    if value is None:
        return 0
    # Reading a tensor on a GPU would synchronise.
    readable = hasattr(value, "__float__") and not getattr(value, "is_cuda", False)
    if readable and math.prod(getattr(value, "shape", ())) == 1 and 0 <= float(value) < 1e15:
        return float(value)
    hook.state.notes["step() was given something other than a number on the CPU, and ignored it."] = None
    return 0


def _reserve_bytes(reserve: object) -> int:
    if isinstance(reserve, str):
        try:
            return parse_size(reserve)
        except ValueError as error:
            raise ValueError(f"tuiwatch.budget: reserve {error}") from None
    if isinstance(reserve, float) and 0 < reserve < 1:
        warn(f"budget() reserves 0 bytes. For a share of the card, write fraction={reserve}")
    if isinstance(reserve, int | float) and not isinstance(reserve, bool) and 0 <= reserve < math.inf:
        return int(reserve)
    raise ValueError(f'tuiwatch.budget: reserve must be a size such as "1GiB", or bytes, not {reserve!r}')


def _device_index(torch: Any, device: Any) -> int | None:
    if device is None:
        return None
    name = str(device)
    if name == "cuda":
        return int(torch.cuda.current_device())
    number, count = name.removeprefix("cuda:"), torch.cuda.device_count()
    if not number.isdecimal() or int(number) >= count:
        raise ValueError(f"tuiwatch.budget: device must be one of cuda:0 to cuda:{count - 1}, not {name}")
    return int(number)
