"""This module holds the private names that the hook uses of PyTorch, apart from those of its allocator."""

import functools
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from types import FrameType, FunctionType
from typing import Any

from tuiwatch.hook.models.modules import attributes, members

# torch keeps copies of Module.__call__ here, to tell an ordinary module from one with its own.
_COPIES_OF_CALL = (
    ("torch._dynamo.utils", "unpatched_nn_module_call"),
    ("torch._dynamo.variables.nn_module", "unpatched_nn_module_call"),
    ("torch.fx._symbolic_trace", "_orig_module_call"),
)
_MOST_OUTPUTS = 4
_NATIVE_FRAMES = ("TORCH_FR_CPP_STACK", "TORCH_NCCL_TRACE_CPP_STACK")


def skip_frame(torch: Any, function: Any, *, callees: bool = False) -> bool:
    """Keep torch.compile from taking a function between its graphs. Return whether its callees are safe too."""
    frames = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    if frames and hasattr(frames, "set_code_exec_strategy"):
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if callees else default))
        return callees
    if frames and hasattr(frames, "skip_code"):
        frames.skip_code(function.__code__)
        return False
    return True


def never_compiled(torch: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function in a form such that torch.compile takes neither it nor anything that it calls."""
    if skip_frame(torch, function, callees=True):
        return function
    set_compiler = torch._C._dynamo.eval_frame.set_eval_frame

    # Before torch 2.8, callees can be spared only by turning the compiler off.
    def uncompiled(*arguments: object, **options: object) -> Any:
        compiler = set_compiler(None)
        try:
            return function(*arguments, **options)
        finally:
            set_compiler(compiler)

    skip_frame(torch, uncompiled)
    return uncompiled


def compiling_test(torch: Any) -> Callable[[], bool]:
    """Return a function that torch.compile reads as True, and that is False otherwise."""
    # The compiler may be reading this too, and that of 2.2 cannot follow getattr.
    is_new = "is_dynamo_compiling" in torch.compiler.__all__
    test: Callable[[], bool] = torch.compiler.is_dynamo_compiling if is_new else torch._utils.is_compiling
    return test


def call_after_graph(torch: Any, function: Any, subject: Any, cancels: Any = None, instead: Any = None) -> None:
    """Make the code that torch.compile is now tracing call `function(subject)` each time that its graph has run.

    The call joins those that the compiler postpones for `reorderable_logging_functions`, so it breaks no graph.
    If the same graph already has calls of `cancels`, they become calls of `instead`.
    """
    torch._dynamo.comptime.comptime(_postpone)


def _postpone(context: Any) -> None:
    """Queue the call. The compiler runs this while it traces `call_after_graph`, whose arguments it holds."""
    with suppress(AttributeError):  # A compiler that has no such list goes on, and the step is not counted.
        tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        # Our caller has asked whether it is being compiled. That must not make the compiler take a frame that has no
        # operators: if the frame is skipped, as it is without us, our caller runs as plain Python.
        tracer.parent.inconsistent_side_effects = False
        given, calls = tracer.symbolic_locals, tracer.output.root_tx.debug_locals
        function, cancels, instead = (given[name].realize() for name in ("function", "cancels", "instead"))
        for place, (earlier, arguments) in enumerate(calls):
            if getattr(earlier, "fn", None) is getattr(cancels, "fn", cancels):
                calls[place] = instead, arguments
        if not tracer.export:
            calls.append((function, [given["subject"]]))


def tracing_test(torch: Any) -> Callable[[], bool]:
    """Return a function that tells whether modules are being traced, so that our work would be in their graph."""
    jit_state, compiler, loaded = torch._C._get_tracing_state, vars(torch.compiler), sys.modules

    def is_tracing() -> bool:
        # Each thread has its own context. The flag is the whole process's, and another thread may have raised it.
        own = getattr(loaded.get("torch._guards"), "_TLS", None)
        if jit_state() or getattr(own, "tracing_context", None) is not None:
            return True
        return bool(compiler.get("_is_compiling_flag")) and _is_beneath("/torch/_dynamo/", "/torch/export/")

    return is_tracing


def _is_beneath(*folders: str) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame and not any(folder in frame.f_code.co_filename for folder in folders):
        frame = frame.f_back
    return frame is not None


def graph_task_getter(torch: Any) -> Callable[[], int]:
    """Return a function that gives -1 unless autograd is running the caller, perhaps on a thread of its own."""
    getter: Callable[[], int] = torch._C._current_graph_task_id
    return getter


def autograd_node(torch: Any) -> str:
    """Return the name of the node that autograd is running on this thread, if any."""
    node = torch._C._current_autograd_node()
    return "" if node is None else type(node).__name__


def only_dispatches(call: Any) -> bool:
    """Tell whether Module.__call__ only chooses between its compiled and plain forms, which `patches` can do itself."""
    code = getattr(call, "__code__", None)
    return code is not None and code.co_names == ("_compiled_call_impl", "_call_impl") and not code.co_posonlyargcount


def is_in_optimizer_step() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and not (frame.f_code.co_name == "wrapper" and frame.f_code.co_filename.endswith("optim/optimizer.py")):
        frame = frame.f_back
    return frame is not None


def wrap_module_call(torch: Any, wrap: Callable[[Any], Any]) -> None:
    original = torch.nn.Module.__call__
    torch.nn.Module.__call__ = wrapper = wrap(original)
    if getattr(torch.nn.Module, "_wrapped_call_impl", None) is original:  # It is pickled by this name.
        torch.nn.Module._wrapped_call_impl = wrapper
    for module_name, name in _COPIES_OF_CALL:
        if getattr(sys.modules.get(module_name), name, None) is original:
            setattr(sys.modules[module_name], name, wrapper)


def wrap_moving(torch: Any, wrap: Callable[[Any], Any]) -> None:
    """Wrap the method that `to()`, `cuda()` and their kin all call."""
    torch.nn.Module._apply = wrap(torch.nn.Module._apply)


def wrap_making_optimizers(torch: Any, wrap: Callable[[Any], Any]) -> None:
    """Wrap the method that each optimizer calls as it is made or unpickled."""
    if original := getattr(torch.optim.Optimizer, "_patch_step_function", None):
        torch.optim.Optimizer._patch_step_function = wrap(original)


def graph_pool(torch: Any, graph: Any) -> tuple[int, int]:
    """Return the id of a captured graph's memory pool, without calling a method that the job may have overridden."""
    pool: tuple[int, int] = torch._C._CUDAGraph.pool(graph)
    return pool


def wrap_backward(torch: Any, wrap: Callable[[Any], Any]) -> None:
    """Wrap the engine's entry, which serves `grad` too and leaves the public functions as torch.compile knows them."""
    if not hasattr(torch.autograd, "_engine_run_backward"):
        torch.autograd.backward = wrap(torch.autograd.backward)
        return
    wrapper = wrap(torch.autograd._engine_run_backward)
    torch.autograd._engine_run_backward = torch.autograd.graph._engine_run_backward = wrapper


def wrap_next_batch(torch: Any, wrap: Callable[[Any, type], Any]) -> None:
    """Wrap `_next_data`, in which every library's loader ends. `__next__` is left, as it warns at its caller's line."""
    base = torch.utils.data.dataloader._BaseDataLoaderIter

    def patch(kind: Any) -> None:
        # Only a plain function is bound as its wrapper would be. Any other descriptor is left as it is.
        if type(method := vars(kind).get("_next_data")) is FunctionType:
            kind._next_data = wrap(method, base)
        for each in type.__subclasses__(kind):
            patch(each)

    def subclassed(kind: Any, /, **options: Any) -> None:
        super(base, kind).__init_subclass__(**options)
        patch(kind)

    patch(base)
    base.__init_subclass__ = classmethod(subclassed)


def call_in_loader_workers(torch: Any, function: Callable[[], object]) -> None:
    """Call a function in each DataLoader worker, as the first thing that it does."""
    _call_before(torch.utils.data._utils.signal_handling, "_set_worker_signal_handlers", function)


def call_before_long_waits(torch: Any, function: Callable[[], object]) -> None:
    """Call a function before `init_process_group` waits for other ranks, and before a DataLoader begins an epoch."""
    _call_before(torch.utils.data.dataloader, "_get_distributed_settings", function)
    _call_before(getattr(torch.distributed, "distributed_c10d", None), "rendezvous", function)


def _call_before(module: Any, name: str, function: Callable[[], object]) -> None:
    if original := getattr(module, name, None):

        @functools.wraps(original)
        def after(*args: Any, **kwargs: Any) -> Any:
            function()
            return original(*args, **kwargs)

        setattr(module, name, after)


def recorded_collectives(torch: Any) -> Iterator[dict[str, Any]]:
    """Yield the entries of PyTorch's flight recorder, which has none if it is off."""
    # Naming native frames would start addr2line.
    with_frames = not any(os.environ.get(name, "0") != "0" for name in _NATIVE_FRAMES)
    for name in ("_dump_nccl_trace", "_dump_fr_trace"):
        with suppress(AttributeError, TypeError, RuntimeError):  # Before PyTorch 2.4, neither takes these arguments.
            dump = getattr(torch._C._distributed_c10d, name)
            yield from pickle.loads(dump(True, with_frames, False)).get("entries", ())


def is_first_batch(iterator: Any) -> bool:
    return not object.__getattribute__(iterator, "__dict__").get("_num_yielded")


def workers_and_batch_size(iterator: Any) -> tuple[tuple[int, ...], int | None]:
    """Return the workers' PIDs and the batch size, asking nothing that a class of the job's could answer."""
    own = object.__getattribute__(iterator, "__dict__")
    workers = found if type(found := own.get("_workers")) is list else []
    pids = tuple(
        pid for worker in workers if type(pid := attributes(attributes(worker).get("_popen")).get("pid")) is int
    )
    sampler = attributes(own.get("_index_sampler"))
    size = sampler.get("batch_size") if own.get("_auto_collation") else None
    if type(size) is int and sampler.get("split_batches") is True:  # Under accelerate, each rank gets a part.
        size //= ranks if type(ranks := sampler.get("num_processes")) is int and ranks else 1
    return pids, size if type(size) is int and size > 0 else None


def is_only_starting() -> bool:
    """Tell whether this is a spawned child that is importing its parent's script, and may be a DataLoader worker."""
    process = sys.modules.get("multiprocessing.process")
    return bool(process and getattr(process.current_process(), "_inheriting", False))


def unobserved(torch: Any) -> AbstractContextManager[object]:
    """Return a context that hides our reading of tensors from the job's function modes and tensor subclasses."""
    disable = getattr(torch._C, "DisableTorchFunction", nullcontext)
    return disable()


def before_backward_of(torch: Any, value: Any, notice: Callable[[object], None]) -> Any:
    """Have autograd call `notice` before it runs the node that made a tensor, or the first of several tensors.

    Return the handle that removes it, or None if there is no such node.
    """
    with unobserved(torch), suppress(RuntimeError):
        for each in (value, *members(value)[:_MOST_OUTPUTS]):
            # Reading the node of a view whose base has since changed would make a new node.
            is_plain = type(each) is torch.Tensor and not (each._is_view() and each._version)
            if is_plain and (node := each.grad_fn) is not None:
                return node.register_prehook(notice)
    return None


def compiles_autograd() -> bool:
    return bool(attributes(sys.modules.get("torch._dynamo.compiled_autograd")).get("compiled_autograd_enabled"))


def sparse_parts(tensor: Any) -> list[Any]:
    layout = str(tensor.layout)
    if layout == "torch.sparse_coo":
        return [tensor._indices(), tensor._values()]
    if layout in ("torch.sparse_csr", "torch.sparse_bsr"):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if layout in ("torch.sparse_csc", "torch.sparse_bsc"):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []
