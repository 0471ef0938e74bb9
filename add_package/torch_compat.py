"""Every private name of PyTorch that this package uses. No other module may use one.

A release may drop any of them. So nothing here looks one up at import, and each feature first asks
`lacking` whether its names are there. If not, the call runs as plain PyTorch and says why.
"""

import contextlib
import importlib
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, Dataset, Subset

# By feature, the names that it needs, as paths from `torch`.
_NAMES = {
    "distribute": """
        _C.DisableTorchFunction _C.DisableTorchFunctionSubclass _C._DisableAutocast
        _C.ScriptFunction _C.ScriptMethod _C._is_torch_function_enabled _C._current_graph_task_id
        _C._len_torch_dispatch_stack _C._are_functorch_transforms_active
        _C._functorch.is_legacy_batchedtensor _C._storage_Use_Count _C._swap_tensor_impl
        _C._set_throw_on_mutable_data_ptr _C._autograd._top_saved_tensors_default_hooks
        _C._autograd._get_current_graph_task_keep_graph
        Tensor._is_view Tensor._make_wrapper_subclass Tensor._use_count Tensor._version
        UntypedStorage._cdata autograd.forward_ad._current_level
        autograd.function._SingleLevelFunction _subclasses.FakeTensorMode
        _dynamo.eval_frame._callback_from_stance
        _functorch.vmap._vmap_increment_nesting _functorch.eager_transforms._grad_increment_nesting
        _functorch.eager_transforms._jvp_increment_nesting
        utils._python_dispatch._disable_current_modes utils._pytree.tree_map_only
        utils.checkpoint._infer_device_type
        Tensor._post_accumulate_grad_hooks
    """,
    "train_epoch": """
        _C.DisableTorchFunctionSubclass Tensor._make_subclass
        Tensor._backward_hooks Tensor._post_accumulate_grad_hooks UntypedStorage._new_shared
        optim.Optimizer._patch_step_function utils._pytree.tree_leaves utils._pytree.tree_map
        utils.data._utils.worker.WorkerInfo utils.data._utils.worker._worker_info
    """,
    "accelerator": """
        utils._python_dispatch.TorchDispatchMode _C.FunctionSchema.arguments
        utils._pytree.tree_leaves utils._pytree.tree_map_only
    """,
}
# By feature, an attribute that only instances have, with what makes such an instance.
_ATTRIBUTES: dict[str, tuple[str, Callable[[], object]]] = {
    "distribute": ("_buffers", torch.nn.Module),
    "accelerator": ("_schema", lambda: torch.ops.aten.add.Tensor),
    # The loader has a generator of its own, because making an iterator draws a number.
    "train_epoch": (
        "_index_sampler",
        lambda: iter(DataLoader(Subset(Dataset(), []), generator=torch.Generator())),
    ),
}


@cache
def lacking(feature: str) -> str | None:
    """Says why a feature cannot work with this release of PyTorch, or returns None if it can."""
    if name := _missing_name(feature):
        return (
            f"torch {torch.__version__} lacks {name}, which add_package needs. "
            "Upgrade add_package, or install a torch from 2.9 to 2.16"
        )
    return None


def _missing_name(feature: str) -> str | None:
    for name in _NAMES[feature].split():
        # `import torch` leaves some submodules out. If the owner is a class, this fails harmlessly.
        with contextlib.suppress(ImportError):
            importlib.import_module(f"torch.{name.rpartition('.')[0]}")
        try:
            attrgetter(name)(torch)
        except AttributeError:
            return f"torch.{name}"
    name, make = _ATTRIBUTES[feature]
    return None if hasattr(instance := make(), name) else f"{type(instance).__name__}.{name}"


# Tensors


def version(tensor: torch.Tensor) -> int:
    """Returns the count of changes in place that autograd knows of."""
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def memory(tensor: torch.Tensor) -> int:
    """Returns a number that is equal for tensors that are views of each other."""
    return tensor.untyped_storage()._cdata


def has_numpy_alias(tensor: torch.Tensor) -> bool:
    """Returns whether a NumPy array may share the tensor's memory.

    Making one pins the storage's size, and the array then holds the storage, beside the tensor and
    the storage's Python object.
    """
    storage = tensor.untyped_storage()
    return not storage.resizable() and torch._C._storage_Use_Count(storage._cdata) > 2


def is_held_by_torch(tensor: torch.Tensor) -> bool:
    """Returns whether PyTorch's C++ code refers to the tensor, as a view of it does."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


def is_batched(tensor: torch.Tensor | None) -> bool:
    """Returns whether it is one of the batched gradients of `is_grads_batched`."""
    return tensor is not None and torch._C._functorch.is_legacy_batchedtensor(tensor)


def swap_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """Swaps two tensors as `torch.utils.swap_tensors` does, in one step that no thread splits."""
    torch._C._swap_tensor_impl(first, second)


def tensor_without_memory(kind: Any, shape: Any, strides: Any, **options: Any) -> Any:
    """Makes a tensor without storage. Compiled code that asks for its memory gets an error."""
    tensor = torch.Tensor._make_wrapper_subclass(kind, shape, strides, **options)
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # type: ignore[attr-defined]
    return tensor


def leaf_of_class(kind: Any, tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """Makes a tensor of a subclass without calling the subclass's constructor."""
    return torch.Tensor._make_subclass(kind, tensor, requires_grad)


def map_tensors(function: Callable[[Any], Any], tree: Any, kind: Any = torch.Tensor) -> Any:
    """Applies `function` to the tensors in any nested container that PyTorch knows."""
    return torch.utils._pytree.tree_map_only(kind, function, tree)


def tree_leaves(tree: tuple[Any, ...]) -> list[Any]:
    """Returns the leaves of nested containers.

    The plain loop of `train_epoch` uses it too, so without PyTorch's function it returns the items.
    """
    try:
        flatten = torch.utils._pytree.tree_leaves
    except AttributeError:
        return list(tree)
    return flatten(tree)


def tree_map(function: Callable[..., Any], tree: tuple[Any, ...], is_leaf: Any) -> Any:
    """Applies `function` to the leaves of nested containers.

    The plain loop of `train_epoch` uses it too, so without PyTorch's function it maps the items.
    """
    try:
        map_leaves = torch.utils._pytree.tree_map
    except AttributeError:
        return tuple(map(function, tree))
    return map_leaves(function, tree, is_leaf=is_leaf)


@contextlib.contextmanager
def fake_tensors() -> Iterator[None]:
    """Makes new tensors fake, without data, and keeps an invalid call from logging a traceback."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    disabled, logger.disabled = logger.disabled, True
    try:
        with torch._subclasses.FakeTensorMode():
            yield
    finally:
        logger.disabled = disabled


def onednn_convolution() -> tuple[Any, Any, Any] | None:
    """Returns oneDNN's ops that pack filters, describe their layout and convolve with them.

    torch.compile uses the same on x86. It returns None where they are missing.
    """
    has_vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if has_vectors and torch.backends.mkldnn.is_available():
        with contextlib.suppress(AttributeError):  # They only save time.
            ops = torch.ops.mkldnn
            pack, describe = ops._reorder_convolution_weight, ops._get_mkldnn_serialized_md
            return pack, describe, ops._convolution_pointwise.default
    return None


# Modules, optimizers and loaders

# A parameter's hooks from `register_hook`, and those from `register_post_accumulate_grad_hook`.
Hooks = tuple[list[Any], list[Any]]


def buffer_table(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """Returns the module's own table of its buffers, which also has those that are None."""
    return module._buffers


def accumulation_hook_table(parameter: torch.Tensor) -> dict[int, Any]:
    """Returns the parameter's own table of `register_post_accumulate_grad_hook`, if it has one."""
    return parameter._post_accumulate_grad_hooks or {}


def gradient_hooks(parameter: torch.Tensor) -> Hooks:
    tables = parameter._backward_hooks or {}, accumulation_hook_table(parameter)
    return list(tables[0].values()), list(tables[1].values())


def clear_gradient_hooks(parameter: torch.Tensor) -> None:
    for table in (parameter._backward_hooks or {}, accumulation_hook_table(parameter)):
        table.clear()


def enable_step_hooks(optimizer: torch.optim.Optimizer) -> None:
    """Makes an optimizer that was built without `__init__` call its step hooks."""
    optimizer._patch_step_function()


def iterate_with(loader: DataLoader[Any], sampler: Any) -> Iterator[Any]:
    """Returns `iter(loader)` for one epoch, which takes its indices from another sampler."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    own = {name: vars(loader)[name], "in_order": loader.in_order}
    if (kept := loader._iterator) is not None:
        kept._index_sampler = sampler
    vars(loader).update({name: sampler, "in_order": True})
    try:
        return iter(loader)
    finally:
        vars(loader).update(own)
        if (kept := loader._iterator) is not None:
            kept._index_sampler = own[name]


def has_persistent_iterator(loader: DataLoader[Any]) -> bool:
    """Says whether a loader has processes that serve one epoch after another."""
    return loader._iterator is not None


def is_compiled(item: Any) -> bool:
    """Says whether a function or a module comes from `torch.compile` or `Module.compile`."""
    attributes = getattr(item, "__dict__", {})
    names = "_torchdynamo_orig_callable", "_compiled_call_impl", "dynamo_ctx"
    return callable(item) and any(attributes.get(name) is not None for name in names)


def set_worker_info(id: int, num_workers: int, seed: int, dataset: Any) -> None:
    """Sets what `torch.utils.data.get_worker_info` returns in this process."""
    worker = torch.utils.data._utils.worker
    worker._worker_info = worker.WorkerInfo(
        id=id, num_workers=num_workers, seed=seed, dataset=dataset
    )


def collate_in_private_memory() -> None:
    """Keeps `default_collate` out of /dev/shm, where it puts the batches of a loader process."""
    private = classmethod(lambda kind, size, *, device="cpu": kind(size, device=device))
    torch.UntypedStorage._new_shared = private  # type: ignore[method-assign, assignment]


# Devices


def slow_cpu_dtypes() -> list[torch.dtype]:
    """Returns the dtypes of 16 bits for which oneDNN has no kernels on this CPU."""
    queries = {
        torch.bfloat16: "_is_mkldnn_bf16_supported",
        torch.float16: "_is_mkldnn_fp16_supported",
    }
    return [dtype for dtype, name in queries.items() if not getattr(torch.ops.mkldnn, name, bool)()]


def dispatching_to(run: Callable[[Any, Any, Any], Any]) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which `run(op, args, kwargs)` stands for each op, below autograd."""
    return _dispatch_mode()(run)


@cache
def _dispatch_mode() -> Any:
    class Dispatching(torch.utils._python_dispatch.TorchDispatchMode):
        def __init__(self, run: Callable[[Any, Any, Any], Any]) -> None:
            super().__init__()
            self.run = run

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Otherwise the first op would import the compiler, which takes seconds.

        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return self.run(op, args, kwargs or {})

    return Dispatching


def written_operands(op: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Returns the tensors that an op changes in place, according to its schema."""
    declared = op._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    written = (given.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write)
    return list(filter(torch.is_tensor, tree_leaves(tuple(written))))


# What else is watching this thread


def saved_tensor_hooks() -> Any:
    """Returns the saved-tensor hooks in force, or None. Checkpointing is built on them."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def graph_is_retained() -> bool:
    """Returns whether the running backward pass was started with `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def backward_pass_id() -> int:
    """Returns a number that only the running backward pass has, or -1 outside one."""
    return torch._C._current_graph_task_id()


def active_transform() -> str | None:
    """Names what is watching or rewriting PyTorch's calls, and would not see the workers' part."""
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "a torch.func transform, or forward-mode differentiation, is active"
    if torch.jit.is_tracing() or torch.compiler.is_compiling():  # type: ignore[attr-defined]
        return "the model is being traced or exported"
    if _is_in_selective_checkpoint():
        return "a selective checkpoint, or another dispatch mode with saved-tensor hooks, is active"
    return None


def _is_in_selective_checkpoint() -> bool:
    """Detects a selective checkpoint, whose dispatch mode replays ops' results by position."""
    return bool(torch._C._len_torch_dispatch_stack() and saved_tensor_hooks())


def subclasses_are_enabled() -> bool:
    """Returns False inside a subclass's `__torch_function__`, when it calls the op itself."""
    return torch._C._is_torch_function_enabled()


def without_subclasses() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which no subclass's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def without_torch_function() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which neither a subclass nor a mode sees an op."""
    return torch._C.DisableTorchFunction()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides our own arithmetic from any recorder, autocast or selective checkpoint."""
    with contextlib.ExitStack() as stack, without_torch_function(), torch._C._DisableAutocast():
        if _is_in_selective_checkpoint():
            stack.enter_context(torch.utils._python_dispatch._disable_current_modes())
        yield


# The ways into PyTorch that bypass `__torch_function__`


class Interceptor(Protocol):
    """The receiver of the calls that bypass modes, in every thread, recording or not."""

    def opaque_call(self, name: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs code that needs real tensors, such as TorchScript."""

    def apply(self, function: type, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Takes the place of `original`, which is the `apply` of a custom autograd Function."""

    def flush(self) -> None:
        """Computes what is pending, before code that keeps or differentiates its arguments."""

    def as_subclass(self, original: Callable[..., Any], tensor: Any, kind: type) -> Any:
        """Takes the place of `Tensor.as_subclass`."""

    def skips_compiling(self, may_skip: bool) -> bool:
        """Returns whether a function of `torch.compile` is to run as its own Python code."""


_ABSENT = object()
_patch_lock = threading.Lock()
_patch_users = 0
# The owner and the name of each patch in force, and what it replaced.
_originals: list[tuple[Any, str, Any]] = []
# PyTorch's own ops, such as `cond` and `flex_attention`, that work only when they are compiled.
_ALWAYS_COMPILED = ("torch._higher_order_ops.", "torch.nn.attention.")


@contextlib.contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    """Patches PyTorch for as long as any thread is within this. All give the same interceptor."""
    global _patch_users
    with _patch_lock:
        if not _patch_users:
            for owner, name, patch in list(_patches(interceptor)):
                _originals.append((owner, name, vars(owner).get(name, _ABSENT)))
                setattr(owner, name, patch)
        _patch_users += 1
    try:
        yield
    finally:
        with _patch_lock:
            _patch_users -= 1
            while _originals and not _patch_users:
                owner, name, original = _originals.pop()
                if original is _ABSENT:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)


def _patches(interceptor: Interceptor) -> Iterator[tuple[Any, str, Any]]:
    """Yields the owner, the name and the replacement of each attribute to patch."""

    def script_call(original: Any) -> Callable[..., Any]:
        return lambda script, /, *args, **kwargs: interceptor.opaque_call(
            f"TorchScript {script.name}", original.__get__(script), args, kwargs
        )

    def flush_first(original: Callable[..., Any], *args: Any) -> Any:
        interceptor.flush()
        return original(*args)

    def begin_dynamo(original: Callable[..., Any], callback: Any) -> Any:
        if callback is not None:  # None is `torch.compiler.disable`.
            caller = sys._getframe(2).f_globals.get("__name__", "")
            if interceptor.skips_compiling(not caller.startswith(_ALWAYS_COMPILED)):
                _count_as_compiled()
                return None
        return original(callback)

    yield _function_patch(interceptor)
    for kind in (torch._C.ScriptFunction, torch._C.ScriptMethod):
        yield kind, "__call__", script_call(vars(kind)["__call__"])
    functorch, dynamo = torch._functorch, torch._dynamo.eval_frame
    for module, name, patch in (
        (functorch.vmap, "_vmap_increment_nesting", flush_first),
        (functorch.eager_transforms, "_grad_increment_nesting", flush_first),
        (functorch.eager_transforms, "_jvp_increment_nesting", flush_first),
        # A checkpoint asks this just before it saves its inputs.
        (torch.utils.checkpoint, "_infer_device_type", flush_first),
        (dynamo, "_callback_from_stance", begin_dynamo),
    ):
        yield module, name, partial(patch, vars(module)[name])
    original = torch.Tensor.as_subclass
    yield torch.Tensor, "as_subclass", lambda x, cls: interceptor.as_subclass(original, x, cls)


def _count_as_compiled() -> None:
    """Counts one compiled frame, without which later releases raise under `fullgraph=True`."""
    set_count = getattr(torch._dynamo.eval_frame, "set_fullgraph_compiled_frame_count", None)
    if set_count and set_count(-1) >= 0:
        set_count(1)


def function_methods(function: type) -> tuple[Callable[..., Any], Callable[..., Any] | None]:
    """Returns a custom Function's `forward`, and its `setup_context` if it has one, unpatched."""
    forward, setup_context = (
        type.__getattribute__(function, name) for name in ("forward", "setup_context")
    )
    default = type.__getattribute__(torch.autograd.Function, "setup_context")
    return forward, None if setup_context is default else setup_context


@cache
def python_body(function: Any) -> Callable[..., Any]:
    """Returns a function of `torch.nn.functional` without the check that hands it to a mode.

    The mode then sees the ops that it is made of. `torch.overrides.redispatch_function` does this
    too, but older releases lack it.
    """
    scope = {**function.__globals__, "has_torch_function": lambda arguments: False}
    body = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body


def _function_patch(interceptor: Interceptor) -> tuple[Any, str, Any]:
    """Returns the patch that catches custom autograd Functions.

    It lies below `Function`, so that it also catches an `apply` that was bound at import.
    """
    base = torch.autograd.function._SingleLevelFunction

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return interceptor.apply(cls, super(base, cls).apply, args, kwargs)

    def look_up(cls: Any, name: str) -> Any:
        """Wraps a Function's methods, for releases in which `apply` is compiled code.

        There, `apply` asks for `setup_context` before it links anything.
        """
        found = type.__getattribute__(cls, name)
        is_watched = name in ("apply", "setup_context", "forward")
        if not is_watched or cls.__module__.startswith("add_package."):
            return found
        if name == "setup_context":
            interceptor.flush()
            return found
        if name == "apply" and isinstance(found, BuiltinFunctionType):
            return wraps(found)(lambda *args, **kwargs: interceptor.apply(cls, found, args, kwargs))
        return wraps(found)(
            lambda *args, **kwargs: interceptor.opaque_call(cls.__name__, found, args, kwargs)
        )

    if isinstance(vars(torch.autograd.Function)["apply"], classmethod):  # Until torch 2.13.
        return base, "apply", classmethod(apply)
    return torch.autograd.function.FunctionMeta, "__getattribute__", look_up
