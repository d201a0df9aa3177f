"""torch's private names, each behind a plain one."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, lru_cache, partial
from itertools import compress
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._functorch import eager_transforms, pyfunctorch
from torch._functorch.eager_transforms import _autograd_grad
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.autograd.graph import GradientEdge, Node
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.hooks import RemovableHandle

core: Any = torch._C
functorch = core._functorch

# Nodes

_REQUIRED: Any = object()


class UnreadableNodeError(Exception):
    """A node has not saved what its kind is expected to save."""


def saved(node: Node, *names: str, default: Any = _REQUIRED) -> Any:
    """What a built-in node saved under the first of `names` that it has."""
    for name in names:
        if hasattr(type(node), attribute := f"_saved_{name}"):
            return _signed(getattr(node, attribute))
    if default is _REQUIRED:
        raise UnreadableNodeError(f"{node.name()} has not saved `{names[0]}`")
    return default


def _signed(value: Any) -> Any:
    """Nodes report a negative dimension as an unsigned 64-bit integer."""
    if (kind := type(value)) is int:
        return value - 2**64 if value >= 2**63 else value
    return tuple(map(_signed, value)) if kind is tuple or kind is list else value


@lru_cache(maxsize=1024)
def _slot_names(node_type: type) -> tuple[str, ...]:
    return tuple(name for name in dir(node_type) if name.startswith("_raw_saved_"))


def saved_slots(node: Node) -> Iterator[Any]:
    """The slots in which `node` keeps tensors. Reading a slot's `data` recomputes nothing."""
    node = getattr(node, "_wrapped_node", None) or node  # from torch 2.14, for `CopySlices`
    node_type: type = type(node)
    for name in _slot_names(node_type):
        try:
            found = getattr(node, name)
        except RuntimeError:  # A backward pass has freed it.
            continue
        for slot in found if isinstance(found, tuple) else [found]:
            if slot is not None:
                yield slot


def results_of(node: Node) -> list[Any]:
    """The `shape`, `dtype` and `device` of each tensor that the node's forward op returned."""
    return node._input_metadata


def sequence_number(node: Node) -> int:
    """A number that is larger for each node that a thread makes later."""
    return node._sequence_nr()


# The `sequence_number` of the next node that this thread will make.
next_sequence_number: Callable[[], int] = core._autograd._get_sequence_nr


def function_of(node: Node) -> Any:
    """The `autograd.Function` whose node this is; None for any other node."""
    return getattr(node, "_forward_cls", None)


def is_torchs_function(node: Node) -> bool:
    return getattr(function_of(node), "__module__", "").startswith("torch.")


def original_function(node: Node) -> Any:
    """As `function_of`, but the user's own class where `torch.func` has made one in its place."""
    function = function_of(node)
    if issubclass(function, torch.autograd.Function):
        return function
    return inspect.getclosurevars(function.forward).nonlocals["autograd_function"]


def has_hooks(node: Node) -> bool:
    """Whether Python hooks run after the node. A handle leads to the dict that holds them all."""
    handle = node.register_hook(print)
    handle.remove()
    return bool(handle.hooks_dict_ref())


def node_hooks(node: Node) -> list[list[Callable[..., Any]]]:
    """The Python hooks that run before the node, and those that run after it."""
    found = []
    for register in (node.register_prehook, node.register_hook):
        handle = register(print)
        handle.remove()
        found.append(list((handle.hooks_dict_ref() or {}).values()))
    return found


def run_first(handle: RemovableHandle) -> None:
    """Have the hook of `handle` run before the others in its place."""
    hooks: Any = handle.hooks_dict_ref()
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)


def other_hooks_beside(handle: RemovableHandle) -> bool:
    """Whether other Python hooks are registered where the hook of `handle` is."""
    return len(handle.hooks_dict_ref() or ()) > 1


# The names of nodes.
LEAF = "torch::autograd::AccumulateGrad"
ERROR = "torch::autograd::Error"
COMPILED = "CompiledFunctionBackward"


def is_builtin(name: str) -> bool:
    """Whether nodes of this name run torch's own formula, and nothing else."""
    is_generated = name[-1].isdigit() and hasattr(core._functions, name)
    return is_generated or name in (LEAF, "torch::autograd::CopyBackwards")


def is_reentrant_checkpoint(node: Node) -> bool:
    return function_of(node) is torch.utils.checkpoint.CheckpointFunction


def apply_node(node: Node, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
    """Run the formula of a built-in node alone: no hook runs, and broadcasts are not summed."""
    group = core._get_graph_exec_group()
    try:
        core._set_graph_exec_group(None)  # Within a group, a checkpointed tensor unpacks only once.
        gradients = node(*cotangents)  # type: ignore[operator]
    finally:
        core._set_graph_exec_group(group)
    return gradients if isinstance(gradients, tuple) else (gradients,)


def call_node(node: Node, cotangents: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """Run a node alone: no hook runs, and broadcasts are not summed. There is a result for each
    of `next_functions`, but within a backward pass only for those that the pass needs.
    """
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        gradients = node(*cotangents)  # type: ignore[operator]
        return gradients if isinstance(gradients, tuple) else (gradients,)
    given = [
        torch.zeros(y.shape, dtype=y.dtype, device=y.device) if g is None else g
        for g, y in zip(cotangents, results_of(node), strict=True)
    ]
    ctx: Any = node
    returned = ctx.apply(*given)
    returned = returned if isinstance(returned, tuple) else (returned,)
    needed = compress(returned, ctx.needs_input_grad)
    return tuple(None if below is None else next(needed) for below, _ in node.next_functions)


def call_for_all_inputs(
    node: Node, cotangents: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """As `call_node`, with all results. It runs in a pass of its own, one that needs everything."""
    found, outer = [], core._get_graph_exec_group() or running_backward_id()
    with torch.enable_grad():
        leaf = torch.zeros((), device="cpu", requires_grad=True)
    leaf.register_hook(lambda _: found.append(call_node(node, cotangents)))
    with recomputations_of(outer):
        leaf.backward()
    return found[0]


def is_module_hook(node: Node) -> bool:
    """Whether the node is the identity on which a module's backward hooks hang."""
    return function_of(node) is torch.nn.modules._functions.BackwardHookFunction


def is_compiled(node: Node) -> bool:
    """Whether the node stands for a region that torch.compile has compiled."""
    return hasattr(function_of(node), "_aot_id")


def forward_stack(node: Node) -> list[str]:
    """The formatted frames, outermost first, that anomaly mode recorded when `node` was made."""
    metadata: Any = node.metadata
    return list(metadata.get("traceback_", ()))


def direct_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its Python prelude, which serves only `torch.func`."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


# The running backward pass

running_node: Callable[[], Node | None] = core._current_autograd_node
backward_keeps_graph: Callable[[], bool] = core._autograd._get_current_graph_task_keep_graph


def run_backward(
    starts: Sequence[GradientEdge],
    seeds: Sequence[Tensor | None],
    ends: Sequence[GradientEdge],
    *,
    keep_graph: bool = True,
    create_graph: bool = False,
    accumulate: bool = False,
    silent: bool = False,
) -> tuple[Tensor | None, ...]:
    """`autograd.grad` with `allow_unused`, which touches no seed and pops no function mode.

    With `accumulate`, it is `autograd.backward` with `inputs`.
    With `silent`, torch's C++ code gives no warning, and the filters stay as they are: Python drops
    what is raised in a module without a name.
    """
    if not starts:
        return (None,) * len(ends)
    run = torch.autograd.graph._engine_run_backward
    if silent:
        run = types.FunctionType(run.__code__, {**run.__globals__, "__name__": None})
    edges = tuple(starts), tuple(seeds), keep_graph, create_graph, tuple(ends)
    return run(*edges, True, accumulate_grad=accumulate) or (None,) * len(ends)


def backward_will_reach(node: object) -> bool:
    """Whether the running backward pass has a use for a gradient sent to `node`."""
    try:
        return bool(core._will_engine_execute_node(node))
    except RuntimeError:  # a leaf that `autograd.grad` asks for, or no pass is running
        return True


# A number for the running backward pass; -1 if there is none.
running_backward_id: Callable[[], int] = core._current_graph_task_id


def nodes_of_running_backward() -> list[Node]:
    with torch.autograd.set_multithreading_enabled(False):  # torch lists them only then
        nodes: list[Node] = core._current_graph_task_execution_order()
    return nodes


def one_recomputation() -> AbstractContextManager[Any]:
    """Within this context a checkpointed region is recomputed once, not once per saved tensor.

    Each of its tensors can then be read only once.
    """
    return torch.utils.checkpoint.GraphExecGroup()


def recomputation_key() -> Any:
    """What a checkpoint now files its recomputed tensors under; None outside a backward pass."""
    group, task = core._get_graph_exec_group(), running_backward_id()
    return group if group is not None or task == -1 else task


@contextmanager
def recomputing_under(key: Any) -> Iterator[None]:
    """Have checkpoints take their recomputed tensors from those filed under `key`."""
    before = core._get_graph_exec_group()
    try:
        core._set_graph_exec_group(key)
        yield
    finally:
        core._set_graph_exec_group(before)


@contextmanager
def recomputations_of(backward_id: Any) -> Iterator[None]:
    """Read checkpointed tensors from what that backward pass has recomputed, if it is not -1."""
    before = core._get_graph_exec_group()
    try:
        if before is None:
            core._set_graph_exec_group(object() if backward_id == -1 else backward_id)
        yield
    finally:
        core._set_graph_exec_group(before)


def checkpoint_of(slot: Any) -> object:
    """An object that all slots of one checkpointed region share; None for any other slot."""
    hook = slot.unpack_hook
    return hook if hook and type(slot.data) is torch.utils.checkpoint._Holder else None


def is_saved_tensor(node: Node, name: str) -> bool:
    return hasattr(type(node), f"_raw_saved_{name}")


def drop_recomputed(checkpoint: Any, backward_id: object) -> None:
    """Free what a `checkpoint_of` some slot has recomputed within `recomputations_of` that id."""
    inspect.getclosurevars(checkpoint).nonlocals["frame"].recomputed.pop(backward_id, None)


class _NeverEmptied(dict[Any, Any]):
    def __setitem__(self, key: Any, handle: Any) -> None:
        if handle is not None:
            super().__setitem__(key, handle)


def checkpointed_slots(node: Node) -> list[Any]:
    """The slots whose tensors a checkpoint recomputes. It is quick to say that there are none."""
    node_type: type = type(node)
    try:
        for name in _slot_names(node_type):
            found = getattr(node, name)
            if type(found) is tuple or (found is not None and found.unpack_hook):
                return [slot for slot in saved_slots(node) if checkpoint_of(slot)]
    except RuntimeError:  # A backward pass has freed it.
        pass
    return []


def resident_tensors(node: Node) -> Iterator[Tensor]:
    """What `node` has saved and not offloaded. Call it within `rereading`."""
    for slot in saved_slots(node):
        value = slot.unpack_hook(slot.data) if checkpoint_of(slot) else slot.data
        if isinstance(value, Tensor):
            yield value


@contextmanager
def rereading(slots: Sequence[Any], *, done: bool) -> Iterator[None]:
    """Within this context, a node's `checkpointed_slots` can be read any number of times.

    Entering recomputes the region if need be. Afterwards the node can still run once, unless its
    tensors are to be let go because it is `done`.
    """
    try:
        for slot in slots:
            slot.data.handles = _NeverEmptied(slot.data.handles)
        for slot in slots[:1]:
            slot.unpack_hook(slot.data)
        yield
    finally:
        for slot in slots:
            slot.data.handles = dict(slot.data.handles)
    for slot in slots if done else ():
        slot.unpack_hook(slot.data)


def saved_tensor_hooks() -> Any:
    """The innermost pair of saved-tensor hooks, as a checkpoint sets them, or None."""
    return core._autograd._top_saved_tensors_default_hooks(True)


def suspend_callers_settings(later: Callable[..., None]) -> None:
    """Turn grad mode on, and inference mode, autocast and saved-tensor hooks off.

    Backward passes also stay on this thread. `later` is that of an `Undo`, which ends all this.
    """

    def put_back(hooks: Any) -> None:
        if saved_tensor_hooks() != hooks:
            core._autograd._push_saved_tensors_default_hooks(*hooks)

    # Leaving the first guard restores all of autograd's flags. Leaving one twice does nothing.
    for guard in (core._InferenceMode(False), core._DisableAutocast()):
        later(guard.__exit__, None, None, None)
        guard.__enter__()
    core._set_multithreading_enabled(False)
    while (hooks := saved_tensor_hooks()) is not None:
        later(put_back, hooks)
        core._autograd._pop_saved_tensors_default_hooks()


def maybe_checkpointed() -> bool:
    """A quick test that is true in every checkpointed region, and seldom elsewhere."""
    if saved_tensor_hooks() is not None or running_backward_id() != -1:
        return True
    return not (forward_mode_allowed() or torch.is_inference_mode_enabled())


def enclosing_checkpoints() -> Iterator[tuple[Any, str, bool]]:
    """The checkpointed regions that the running code is in, from the innermost.

    For each: an object, the name of its attribute that recomputes the region, and whether this run
    is that recomputation. torch keeps no list of them, so they are read off the Python stack.
    """
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        if frame.f_globals is vars(torch.utils.checkpoint):
            name, names = frame.f_code.co_name, frame.f_locals
            if name in ("forward", "backward") and "ctx" in names:
                yield names["ctx"], "run_function", name == "backward"
            elif name == "unpack_hook" and "frame" in names:
                yield names["frame"], "recompute_fn", True
            elif "gen" in names and "new_frame" in names["gen"].gi_frame.f_locals:
                yield names["gen"].gi_frame.f_locals["new_frame"], "recompute_fn", False
        frame = frame.f_back


def enclosing_functions(up_to: object = None) -> Iterator[Any]:
    """The custom Functions whose forward is running, checkpoints aside, from the innermost.

    For each its node, or its `forward_code` if forward takes no `ctx`. The search ends at the code
    `up_to`. It goes by the frames of `forward`, since `apply` has none where it is written in C.
    """
    frame: Any = sys._getframe()
    while (frame := frame.f_back) is not None and (code := frame.f_code) is not up_to:
        if code.co_name == "_engine_run_backward":
            return
        if _is_forward_code(code) and frame.f_globals is not vars(torch.utils.checkpoint):
            # Only the first argument: Python 3.13.0 can crash on reading other variables.
            has_arguments = code.co_argcount or code.co_flags & inspect.CO_VARARGS
            at = 0 if code.co_argcount else code.co_kwonlyargcount
            first = frame.f_locals.get(code.co_varnames[at]) if has_arguments else None
            first = first[0] if type(first) is tuple and first else first
            yield first if isinstance(first, torch.autograd.function.BackwardCFunction) else code


def forward_code(function: Any) -> object:
    """The code of a custom Function's forward, beneath its decorators."""
    return getattr(inspect.unwrap(function.forward), "__code__", None)


@lru_cache(maxsize=4096)
def _is_forward_code(code: types.CodeType) -> bool:
    functions = torch.autograd.Function.__subclasses__()
    for function in functions:
        functions += function.__subclasses__()
    return code in map(forward_code, functions)


def in_recomputation() -> bool:
    """Whether a checkpoint is running its region, for the first time or again."""
    hooks = saved_tensor_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def recomputes_with_new_draws() -> bool:
    """Whether the running code is being recomputed by a checkpoint without `preserve_rng_state`."""
    frame: Any = sys._getframe()
    while (frame := frame.f_back) is not None and frame.f_code.co_name != "_engine_run_backward":
        if frame.f_code.co_name == "recompute_fn" and "preserve_rng_state" in frame.f_locals:
            return not frame.f_locals["preserve_rng_state"]
    return False


def buffers_by_name(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """The dict that an assignment to one of the module's buffers changes."""
    return module._buffers


def note_selective_caches(refills: dict[int, Callable[[], object]]) -> None:
    """Add, for each selective checkpoint that is using up its cache, a call that refills it."""
    for mode in map(core._get_dispatch_stack_at, range(core._len_torch_dispatch_stack())):
        is_cache = isinstance(mode, torch.utils.checkpoint._CachedTorchDispatchMode)
        if is_cache and id(mode.storage) not in refills and not mode.allow_cache_entry_mutation:
            entries = {op: results.copy() for op, results in mode.storage.items()}
            refills[id(mode.storage)] = functools.partial(mode.storage.update, entries)


def in_function_forward() -> bool:
    """Whether the caller runs in a custom Function's forward, which turns off both modes."""
    is_off = not (torch.is_grad_enabled() or forward_mode_allowed())
    return is_off and not torch.is_inference_mode_enabled()


# Tensors

is_fake: Callable[[Tensor], bool] = fake_tensor.is_fake
share_memory: Callable[[Tensor, Tensor], bool] = core._is_alias_of


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def tensor_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return list(hooks.values()) if (hooks := tensor._backward_hooks) else []


def accumulation_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return list(hooks.values()) if (hooks := tensor._post_accumulate_grad_hooks) else []


def without_subclass(tensor: Tensor) -> Tensor:
    """A plain tensor over the memory of a subclass that has `__torch_dispatch__`."""
    with without_subclasses(), core._DisableTorchDispatch():
        return tensor.detach()


def version_of(tensor: Tensor) -> int:
    """A count of the in-place changes to the tensor's memory; inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def keeping_version(tensor: Tensor) -> AbstractContextManager[Any]:
    """Within this context, changes in place to `tensor` are not counted."""
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)


def set_version(tensor: Tensor, version: int) -> None:
    core._autograd._unsafe_set_version_counter((tensor,), (version,))


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether `tensor` is torch's read-only stand-in for zeros, which has no memory."""
    return tensor._is_zerotensor()


def stored_indices(matrix: Tensor) -> Tensor:
    """The indices of a COO tensor in the order of its values, coalesced or not."""
    return matrix._indices()


def memory_of(tensor: Tensor) -> int:
    """A number that all living aliases of a tensor share, and no other tensor."""
    has_storage = core._has_storage(tensor) and tensor.layout == torch.strided
    return int(core._storage_id(tensor)) if has_storage else id(tensor)


def is_freed(tensor: Tensor) -> bool:
    """Whether the tensor's memory was given up by resizing its storage, as FSDP does."""
    is_plain = tensor.layout == torch.strided and not is_wrapped(tensor)
    if not (is_plain and core._has_storage(tensor)) or is_zero_tensor(tensor):
        return False
    return tensor.numel() > 0 and tensor.untyped_storage().size() == 0


def has_tensor_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


# `torch.func` transforms and forward mode

in_transform: Callable[[], bool] = core._are_functorch_transforms_active
is_wrapped: Callable[[Tensor], bool] = functorch.is_functorch_wrapped_tensor
# The depth of the innermost transform that tracks a tensor; -1 if none does.
transform_level: Callable[[Tensor], int] = functorch.maybe_get_level
# False inside a Function's `forward` and `jvp`, and in inference mode.
forward_mode_allowed: Callable[[], bool] = core._is_fwd_grad_enabled


def in_grad_transform() -> bool:
    """Whether the innermost transform is `grad`, `vjp` or `jacrev`."""
    innermost = functorch.peek_interpreter_stack()
    return innermost is not None and innermost.key() == functorch.TransformType.Grad


def layers_of(tensor: Tensor) -> list[Tensor]:
    """`tensor`, then what each transform's wrapper holds. Each layer has a graph of its own."""
    layers = [tensor]
    while is_wrapped(layers[-1]):
        layers.append(functorch.get_unwrapped(layers[-1]))
    return layers


def is_batched(tensor: Tensor) -> bool:
    return any(map(functorch.is_batchedtensor, layers_of(tensor)))


def outside_transforms() -> AbstractContextManager[Any]:
    return pyfunctorch.temporarily_clear_interpreter_stack()


def as_tracked(tensor: Tensor) -> Tensor:
    """`tensor.detach().requires_grad_()`, which a transform would otherwise refuse."""
    with eager_transforms.enable_inplace_requires_grad(True):
        return tensor.detach().requires_grad_()


def as_dense(tensor: Tensor) -> Tensor:
    """In torch 2.16, `to_dense` fails under nested transforms even for a tensor that is dense."""
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def anywhere(mask: Tensor) -> bool:
    """`mask.any()`, taken under vmap over the whole batch."""
    if not is_wrapped(mask):
        return bool(mask.any())
    with outside_transforms():
        return bool(layers_of(mask)[-1].any())


def in_forward_mode() -> bool:
    """Whether dual tensors may be about."""
    return forward_ad._current_level >= 0


def enable_forward_mode() -> AbstractContextManager[Any]:
    """Undo torch's turning forward mode off inside a Function's `forward` and `jvp`."""
    return forward_ad._set_fwd_grad_enabled(True)


def has_tangent(tensor: Tensor) -> bool:
    """Whether any running forward-mode pass, however far out, has a tangent for `tensor`."""
    innermost = functorch.peek_interpreter_stack()
    if innermost is None or innermost.key() == functorch.TransformType.Jvp:
        found = forward_ad.unpack_dual(tensor).tangent is not None
        if found or innermost is None:
            return found
    if functorch.maybe_get_level(tensor) == innermost.level():
        tensor = functorch.get_unwrapped(tensor)
    with pyfunctorch.temporarily_pop_interpreter_stack():
        return has_tangent(tensor)


def primal(tensor: Tensor) -> Tensor:
    """`tensor` without its innermost tangent. Unlike `unpack_dual`, this works under `vmap`."""
    innermost = functorch.peek_interpreter_stack()
    if innermost is None or innermost.key() != functorch.TransformType.Vmap:
        unpacked: Tensor = forward_ad.unpack_dual(tensor, level=0).primal
        return unpacked
    level = innermost.level()
    tensor, dim = functorch._unwrap_batched(tensor, level)
    with pyfunctorch.temporarily_pop_interpreter_stack():
        tensor = primal(tensor)
    return tensor if dim is None else functorch._add_batch_dim(tensor, dim, level)


def is_escape(error: RuntimeError) -> bool:
    """Whether torch met a tensor outside the `torch.func` transform that it was made in."""
    return "escaped?" in str(error)


@contextmanager
def outside_vmaps(tensors: Sequence[Tensor | None]) -> Iterator[None]:
    """Leave the innermost `vmap`s, as far as they batch none of `tensors`."""
    levels = {functorch.maybe_get_level(t) for x in tensors if x is not None for t in layers_of(x)}
    with ExitStack() as stack:
        while (top := functorch.peek_interpreter_stack()) is not None:
            if top.key() != functorch.TransformType.Vmap or top.level() in levels:
                break
            stack.enter_context(pyfunctorch.temporarily_pop_interpreter_stack())
        yield


def is_tracked_by_transform(tensor: Tensor) -> bool:
    """Whether `tensor` belongs to a `func.grad` or `func.jvp` that is still running."""
    tracked = functorch.is_gradtrackingtensor(tensor)
    return bool(tracked and not functorch.is_dead_tensor_wrapper(tensor))


# The batching of `is_grads_batched`, which is older than `vmap`

is_legacy_batched: Callable[[Tensor], bool] = functorch.is_legacy_batchedtensor


def innermost_legacy_batch(tensor: Tensor) -> tuple[int, int]:
    """The level and size of the innermost batch that `is_grads_batched` put on `tensor`.

    torch does not expose the level, and its counter does not reach the engine's device threads.
    But removing a level that the tensor has ignores the size asked for, which gives it away.
    """
    level = size = 0
    while is_legacy_batched(tensor):
        level += 1
        removed = remove_legacy_batch(tensor, level, 1)
        if removed.shape == remove_legacy_batch(tensor, level, 2).shape:
            tensor, size = removed, removed.shape[0]
    return level, size


def remove_legacy_batch(tensor: Tensor, level: int, size: int) -> Tensor:
    """Make the batch a leading axis; a tensor without that level is expanded to `size`."""
    return torch._remove_batch_dim(tensor, level, size, 0)


def add_legacy_batch(tensor: Tensor, level: int) -> Tensor:
    return torch._add_batch_dim(tensor, 0, level)


# Kernels

# Copies each of the second tensors into each of the first, in one call.
copy_each: Callable[..., object] = torch._foreach_copy_


def has_kernel(op: str, device: torch.device) -> bool:
    key = core._dispatch_key_for_device(device.type)
    return bool(core._dispatch_has_kernel_for_dispatch_key(op, key))


@cache
def onednn_linear() -> Callable[[Tensor, Tensor], Tensor] | None:
    """Return oneDNN's float32 `a @ b.T`, or None if this build of torch lacks it."""
    if not torch.backends.mkldnn.is_available():
        return None
    kernel = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
    return None if kernel is None else lambda a, b: kernel.default(a, b, None, "none", [], "")


def fused_cell_gates(
    saved: Callable[[str], Any], node: Node, cotangents: Mapping[int, Tensor]
) -> Sequence[Tensor]:
    """Return the cotangents of the input and hidden gates of CUDA's fused LSTM or GRU cell."""
    aten = torch.ops.aten
    if "Gru" in node.name():
        gates: Sequence[Tensor] = aten._thnn_fused_gru_cell_backward(
            cotangents[0], saved("result1"), False
        )
        return gates[:2]
    states = saved("cx"), saved("result1"), saved("result2")
    both = aten._thnn_fused_lstm_cell_backward_impl(*map(cotangents.get, (0, 1)), *states, False)
    return both[0], both[0]


# Sparse tensors

sparse_mm: Callable[..., Tensor] = core._sparse._sparse_mm


def stored_entries(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The indices `[2, nnz]` and values of a COO, CSR or CSC matrix, in their stored order."""
    if matrix.is_sparse:
        return matrix._indices(), matrix._values()
    if matrix.layout is torch.sparse_csc:
        indices, values = stored_entries(matrix.t())
        return indices.flip(0), values
    rows, columns = matrix.crow_indices(), matrix.col_indices()
    return torch._convert_indices_from_csr_to_coo(rows, columns), matrix.values()


# Modules

# The dicts in which a module keeps what is registered on it.
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
FORWARD_HOOKS = "_forward_hooks"
MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"training"}
# Where a compiled module keeps the `forward` of the module that it calls, for inspection alone.
COMPILED_ORIGIN = "_torchdynamo_orig_callable"


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def parametrization_cache() -> dict[Any, Any]:
    """What `parametrize.cached()` holds, by `(id(module), name)`."""
    return parametrize._cache


# Compiling and tracing

_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])

jit_tracing_state: Callable[[], object] = core._get_tracing_state
# Not None while torch.compile intercepts Python frames, as it still does after a graph break.
frame_callback: Callable[[], object] = core._dynamo.eval_frame.get_eval_frame_callback


def compiled_passes_on_copies(ours: Sequence[Node], later: Callable[..., None]) -> None:
    """Give each pass through these compiled regions its own copies of what they saved.

    A compiled backward may overwrite its saved tensors, and no flag or metadata rules that out:
    inductor's disk cache also serves such kernels to a process that has turned donation off.
    `later` is that of an `Undo`, which ends this.
    """
    for node in ours:
        later(vars(node).pop, _ON_COPIES, None)
        vars(node)[_ON_COPIES] = True
        function = function_of(node)
        # Without that entry point, torch's own check on donated buffers stays in force.
        original = vars(function).get("_backward_impl")
        if original is not None and _ON_COPIES not in vars(function):
            function._backward_impl = staticmethod(partial(_on_copies, original.__func__))
            setattr(function, _ON_COPIES, True)


_ON_COPIES = "_gradwright_on_copies"


def _on_copies(backward: Callable[..., Any], ctx: Any, arguments: list[Any]) -> Any:
    if _ON_COPIES not in vars(ctx):
        return backward(ctx, arguments)
    with torch._functorch.config.patch(donated_buffer=False):
        copies = list(map(_expendable, arguments)) if backward_keeps_graph() else arguments
        return backward(ctx, copies)


def _expendable(value: Any) -> Any:
    """Return a copy with the very same strides. Parameters are never overwritten, and stay."""
    if type(value) is not Tensor or value.layout != torch.strided or not value.numel():
        return value
    # Only what the view spans: a batch may be a slice of a whole data set.
    steps = zip(value.shape, value.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in steps)
    return value.as_strided((span,), (1,)).clone().as_strided(value.shape, value.stride())


def graph_break(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


def _exporting_flag() -> bool:
    return torch.compiler._is_exporting_flag


# Dynamo in torch 2.11 takes the public function to be always true.
is_exporting = torch.compiler.is_exporting if torch.__version__ >= "2.13" else _exporting_flag


def traceable_grad(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> Sequence[Tensor]:
    """`autograd.grad` in the one form that Dynamo puts in a graph."""
    return _autograd_grad(outputs, inputs, cotangents, retain_graph=True, create_graph=False)


def inline_or_eager(function: _Function) -> _Function:
    """Let Dynamo inline `function` whole, or else run it and all that it calls eagerly.

    Unlike `torch.compiler.disable`, this costs nothing per call and does not import Dynamo.
    """
    frames = core._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


# This thread's modes

in_any_autocast: Callable[[], bool] = core._is_any_autocast_enabled
without_autocast: Callable[[], AbstractContextManager[Any]] = core._DisableAutocast

# Contexts in which no `__torch_function__` runs, and in which only that of a mode does.
without_overrides: Callable[[], AbstractContextManager[Any]] = core.DisableTorchFunction
without_subclasses: Callable[[], AbstractContextManager[Any]] = core.DisableTorchFunctionSubclass
without_dispatch_modes: Callable[[], AbstractContextManager[Any]] = core._DisableTorchDispatch
function_mode_count: Callable[[], int] = core._len_torch_function_stack
dispatch_mode_count: Callable[[], int] = core._len_torch_dispatch_stack


def below_autograd() -> bool:
    """Whether the caller is a `__torch_dispatch__`, whose op autograd has already seen."""
    is_off = core._dispatch_tls_is_dispatch_key_excluded(core.DispatchKey.AutogradFunctionality)
    return is_off and not torch.is_inference_mode_enabled()


class NodeDispatchMode(TorchDispatchMode):
    """A dispatch mode for the length of one node: `start` is its prehook, and `stop` its hook.

    Unlike `with mode:`, these touch nothing but the thread's stack. The engine puts that stack back
    after each node, so the mode ends even if the node raises.
    """

    def start(self, *_: object) -> None:
        core._push_on_torch_dispatch_stack(self)

    def stop(self, *_: object) -> None:
        core._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.


def function_modes() -> list[Any]:
    """The stack of `TorchFunctionMode`s; the last sees a call first."""
    return [core._get_function_stack_at(at) for at in range(function_mode_count())]


def set_function_modes(modes: Sequence[Any]) -> None:
    while function_mode_count():
        core._pop_torch_function_stack()
    for mode in modes:
        core._push_on_torch_function_stack(mode)


def without_last_mode(function: Callable[..., _Result], *args: Any) -> _Result:
    """Call `function` with the innermost `TorchFunctionMode` off."""
    mode = core._pop_torch_function_stack()
    try:
        return function(*args)
    finally:
        core._push_on_torch_function_stack(mode)


def restore_default_device() -> None:
    """Undo what a checkpoint does to the default device's mode if it recomputes under that mode.

    The mode becomes its own predecessor, and so outlives `torch.set_default_device(None)`.
    """
    if function_mode_count():
        mode = core._get_function_stack_at(0)
        if hasattr(mode, "prev_mode") and mode.prev_mode is mode:
            mode.prev_mode = None


def thread_state_restorer() -> Callable[[], None]:
    """A function that puts this thread's modes, transforms and flags back as they are now."""
    modes, overrides = function_modes(), core._get_torch_function_state()
    dispatch_modes = core._len_torch_dispatch_stack()
    transforms, group = functorch.get_dynamic_layer_stack_depth(), core._get_graph_exec_group()
    grad, forward = torch.is_grad_enabled(), forward_mode_allowed()
    threads = core._is_multithreading_enabled()
    casts = {kind: torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")}

    def restore() -> None:
        core._set_torch_function_state(overrides)
        set_function_modes(modes)
        while core._len_torch_dispatch_stack() > dispatch_modes:
            core._pop_torch_dispatch_stack(None)
        functorch.pop_dynamic_layer_stack_and_undo_to_depth(transforms)
        core._set_graph_exec_group(group)
        core._set_grad_enabled(grad)
        core._set_fwd_grad_enabled(forward)
        core._set_multithreading_enabled(threads)
        for kind, enabled in casts.items():
            torch.set_autocast_enabled(kind, enabled)

    return restore
