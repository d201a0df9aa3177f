"""Every private torch name that this package uses."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.utils._pytree
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node
from torch.utils.hooks import RemovableHandle

LEAF = "torch::autograd::AccumulateGrad"
ERROR = "torch::autograd::Error"
CDIST = "CdistBackward0"
COMPILED = "CompiledFunctionBackward"
REENTRANT_CHECKPOINT = "CheckpointFunctionBackward"
SYNC_BATCH_NORM = "SyncBatchNormBackward"
FSDP2 = "RegisterPostBackwardFunctionBackward"
DDP_SINK = "_DDPSinkBackward"

plain_tensor_calls = torch._C.DisableTorchFunctionSubclass
map_instances = torch.utils._pytree.tree_map_only

_PATCHING = threading.RLock()


class UnreadableNodeError(Exception):
    """A node does not look as a fast path expects, so that path must stand down."""


def outputs_of(node: Node) -> tuple[tuple[tuple[int, ...] | None, torch.dtype], ...]:
    """Return the shape and dtype of each forward output. A nested tensor's shape is None."""
    return tuple(
        [
            (None if meta.is_nested_tensor else tuple(meta.shape), meta.dtype)
            for meta in node._input_metadata
        ]
    )


def is_builtin(name: str) -> bool:
    """Tell whether nodes of this name run torch's own formula, and nothing else."""
    is_generated = name[-1].isdigit() and hasattr(torch._C._functions, name)
    return is_generated or name in (LEAF, "torch::autograd::CopyBackwards")


def run_backward(
    starts: Sequence[GradientEdge],
    seeds: Sequence[Tensor | None],
    ends: Sequence[GradientEdge],
    create_graph: bool = False,
) -> tuple[Tensor | None, ...]:
    """Do as `torch.autograd.grad` with `retain_graph` and `allow_unused`, but touch no seed."""
    if not starts:
        return (None,) * len(ends)
    return torch.autograd.graph._engine_run_backward(
        tuple(starts), tuple(seeds), True, create_graph, tuple(ends), True, accumulate_grad=False
    )


def running_node_name() -> str | None:
    node = torch._C._current_autograd_node()
    return None if node is None else str(node.name())


def is_zero_tensor(tensor: Tensor) -> bool:
    """Tell whether this is torch's stand-in for zeros, which has no memory to read."""
    return tensor._is_zerotensor()


def unwrapped(tensor: Tensor) -> Tensor:
    """Return a plain tensor over the memory of a subclass that has `__torch_dispatch__`."""
    with plain_tensor_calls(), torch._C._DisableTorchDispatch():
        return tensor.detach()


def saved(node: Node, name: str) -> Any:
    """Return what `node` saved under `name`."""
    try:
        value = getattr(node, f"_saved_{name}")
    except AttributeError as error:
        raise UnreadableNodeError(f"{node.name()} has not saved `{name}`") from error
    return tuple(map(_signed, value)) if isinstance(value, tuple | list) else _signed(value)


def _signed(value: Any) -> Any:
    # torch hands saved int64 values back as unsigned.
    return value - 2**64 if isinstance(value, int) and value >= 2**63 else value


def variable_of(leaf: Node) -> Tensor:
    variable: Tensor = leaf.variable  # type: ignore[attr-defined]
    return variable


def has_tensor_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_accumulation_hooks(tensor: Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def shares_its_place(handle: RemovableHandle) -> bool:
    """Tell whether other Python hooks are registered where `handle`'s hook is."""
    return len(handle.hooks_dict_ref() or ()) > 1


def version_of(tensor: Tensor) -> int:
    return tensor._version


def communicates(node: Node | None, name: str) -> bool:
    """Tell whether the backward of `node` is one of torch's collectives."""
    home = getattr(getattr(node, "_forward_cls", None), "__module__", "")
    collective = home.startswith(("torch.distributed.nn", "torch.distributed._functional"))
    return collective or name == SYNC_BATCH_NORM or "c10d" in name


def _fsdp2_states() -> list[Any]:
    registry = sys.modules.get("torch.distributed._composable_state")
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if registry is None or fsdp is None:
        return []
    modules = [m for m in registry._module_state_mapping if isinstance(m, fsdp.FSDPModule)]
    return list({id(state := m._get_fsdp_state()): state for m in modules}.values())


def fsdp2_is_in_use() -> bool:
    return bool(_fsdp2_states())


class Fsdp2:
    """The FSDP2 models that hold any of some tensors, sharded or gathered.

    Attributes:
        groups: Each stands for the parameters that one collective gathers or reduces.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        everyone = _fsdp2_states()
        ids = set(map(id, tensors)) if everyone else set()
        models = {
            id(state._state_ctx)
            for state in everyone
            for group in self._groups_of(state)
            if any(id(tensor) in ids for pair in self.parameters(group) for tensor in pair)
        }
        self._states = [state for state in everyone if id(state._state_ctx) in models]
        self.groups = [group for state in self._states for group in self._groups_of(state)]

    @staticmethod
    def _groups_of(state: Any) -> list[Any]:
        if hasattr(state, "_fsdp_param_groups"):
            return list(state._fsdp_param_groups)
        return [state._fsdp_param_group] if state._fsdp_param_group else []  # torch 2.11

    @staticmethod
    def parameters(group: Any) -> list[tuple[Tensor, Tensor | None]]:
        """Return each sharded parameter with its gathered one, which the first forward makes."""
        return [(p.sharded_param, getattr(p, "_unsharded_param", None)) for p in group.fsdp_params]

    def unsupported(self, ranks: list[int]) -> str | None:
        """Name what keeps the shards in `.grad` from being those of the mean over `ranks`."""
        for group in self.groups:
            if group.gradient_divide_factor is not None or group._all_reduce_hook is not None:
                return "`set_gradient_divide_factor` or `set_all_reduce_hook`"
            for param in group.fsdp_params:
                if (mesh := param.sharded_param.device_mesh).ndim != 1:
                    return "a mesh of several dimensions, as for HSDP or tensor parallelism"
                if not param.sharded_param.placements[0].is_shard():
                    return "`replicate`, or other parameters that are not sharded"
                if has_accumulation_hooks(param.sharded_param):
                    return "post-accumulate-grad hooks, which would run for each objective"
            if sorted(members := mesh.mesh.tolist()) != sorted(ranks):
                return f"a `group` of the ranks {ranks}, when its mesh has {members}"
        return None

    def has_unreduced_gradients(self) -> bool:
        """Tell whether a gradient still waits, whole, for FSDP2 to average it."""
        params = [p for group in self.groups for p in group.fsdp_params]
        return any(
            p.unsharded_accumulated_grad is not None or p._unsharded_param.grad is not None
            for p in params
            if hasattr(p, "_unsharded_param")
        )

    @staticmethod
    def is_gathered(group: Any) -> bool:
        return bool(group.is_unsharded)

    @staticmethod
    def gather(group: Any) -> None:
        group.unshard()
        group.wait_for_unshard()

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Start without gradients and reduce in every pass. Afterwards all is as it was."""
        settings: list[tuple[Any, str, object]] = []
        settings += [(state._state_ctx, "is_last_backward", True) for state in self._states]
        for group in self.groups:
            settings += [(group, "reduce_grads", True), (group, "all_reduce_grads", True)]
            name = "unsharded_accumulated_grad"  # In torch 2.16 it only reads the gathered `.grad`.
            settings += [(p, name, None) for p in group.fsdp_params if name in vars(p)]
            tensors = [t for pair in self.parameters(group) for t in pair if t is not None]
            settings += [(tensor, "grad", None) for tensor in tensors]
        with contextlib.ExitStack() as undo:
            for owner, name, value in settings:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            try:
                yield
            except BaseException:
                self._abandon_pass()
                raise

    def _abandon_pass(self) -> None:
        for state in self._states:
            state._training_state = idle = type(state._training_state).IDLE
            state._state_ctx.post_backward_final_callback_queued = False
            for group in self._groups_of(state) if state._is_root is not None else ():
                group._training_state = idle
                group.finalize_backward()
                group.reshard()
                group.comm_ctx.post_forward_order.clear()

    @contextlib.contextmanager
    def announcing(
        self, gathering: Callable[[Any], None], reducing: Callable[[Any], None]
    ) -> Iterator[None]:
        """Call these with a group before it gathers its parameters, or reduces their gradients."""

        def unshard(group: Any, *args: Any, **kwargs: Any) -> None:
            if not group.is_unsharded and group._all_gather_result is None:
                gathering(group)
            type(group).unshard(group, *args, **kwargs)

        def post_backward(group: Any, *args: Any) -> None:
            reducing(group)
            type(group).post_backward(group, *args)

        with contextlib.ExitStack() as undo:
            for group in self.groups:
                for method in (unshard, post_backward):
                    undo.callback(vars(group).pop, method.__name__, None)
                    setattr(group, method.__name__, functools.partial(method, group))
            yield


@contextlib.contextmanager
def ddp_kept_quiet(sinks: Sequence[Any]) -> Iterator[None]:
    """Stop DDP with `static_graph` from taking one of our passes for its first, and reducing."""
    waiting = {
        ddp
        for sink in sinks
        if getattr(ddp := sink.ddp_weakref(), "static_graph", False)
        and not ddp._static_graph_delay_allreduce_enqueued
    }
    for ddp in waiting:
        ddp._static_graph_delay_allreduce_enqueued = True
    try:
        yield
    finally:
        for ddp in waiting:
            ddp._static_graph_delay_allreduce_enqueued = False


@contextlib.contextmanager
def compiled_passes_on_copies(ours: Sequence[Node]) -> Iterator[None]:
    """Give each pass through a compiled region its own copies of what that region saved.

    A compiled backward may overwrite its saved tensors, and no flag or metadata rules that out:
    inductor's disk cache also serves such kernels to a process that has turned donation off.
    """

    def on_copies(backward: Callable[..., Any], ctx: Any, arguments: list[Any]) -> Any:
        if ctx not in ours:  # another thread's pass
            return backward(ctx, arguments)
        with torch._functorch.config.patch(donated_buffer=False):
            return backward(ctx, list(map(_expendable, arguments)))

    functions: set[Any] = {getattr(node, "_forward_cls", None) for node in ours}
    with contextlib.ExitStack() as undo:
        for function in functions:
            undo.enter_context(_PATCHING)
            # Without that entry point, torch's own check on donated buffers stays in force.
            if original := getattr(function, "__dict__", {}).get("_backward_impl"):
                undo.callback(setattr, function, "_backward_impl", original)
                function._backward_impl = staticmethod(functools.partial(on_copies, original))
        yield


def _expendable(value: Any) -> Any:
    """Return a copy with the very same strides. Parameters are never overwritten, and stay."""
    if type(value) is not Tensor or value.layout != torch.strided or not value.numel():
        return value
    # Only what the view spans: a batch may be a slice of a whole data set.
    steps = zip(value.shape, value.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in steps)
    return value.as_strided((span,), (1,)).clone().as_strided(value.shape, value.stride())


def thread_state_restorer() -> Callable[[], None]:
    """Return a function that puts this thread's autograd and autocast modes back as they are."""
    C: Any = torch._C
    grad, threads = torch.is_grad_enabled(), C._is_multithreading_enabled()
    casts = {kind: torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")}
    modes, group = C._len_torch_function_stack(), C._get_graph_exec_group()
    overrides = C._get_torch_function_state()

    def restore() -> None:
        C._set_torch_function_state(overrides)
        while C._len_torch_function_stack() > modes:
            C._pop_torch_function_stack()
        C._set_grad_enabled(grad)
        C._set_multithreading_enabled(threads)
        C._set_graph_exec_group(group)
        for kind, enabled in casts.items():
            torch.set_autocast_enabled(kind, enabled)

    return restore


def mend_default_device() -> None:
    """Undo what a checkpoint does to the default device's mode if it recomputes under that mode.

    The mode becomes its own predecessor, and so outlives `torch.set_default_device(None)`.
    """
    if torch._C._len_torch_function_stack():
        mode = torch._C._get_function_stack_at(0)
        if hasattr(mode, "prev_mode") and mode.prev_mode is mode:
            mode.prev_mode = None


def one_recomputation() -> contextlib.AbstractContextManager[Any]:
    """Within this context a checkpointed region is recomputed once, not once per saved tensor."""
    return torch.utils.checkpoint.GraphExecGroup()


def apply_node(node: Node, cotangent: Tensor) -> tuple[Tensor | None, ...]:
    """Run the formula of a built-in node alone: no hook runs, and broadcasts are not summed."""
    C: Any = torch._C
    group = C._get_graph_exec_group()
    try:
        C._set_graph_exec_group(None)  # Within a group, a checkpointed tensor unpacks only once.
        gradients = node(cotangent)  # type: ignore[operator]
    finally:
        C._set_graph_exec_group(group)
    return gradients if isinstance(gradients, tuple) else (gradients,)


def release_saved_tensors(nodes: Iterable[Node]) -> None:
    """Drop what `nodes` saved, as a backward pass without `retain_graph` would have."""
    for node in nodes:
        for attribute in _raw_saved_attributes(type(node)):
            try:
                slots = getattr(node, attribute)
            except RuntimeError:  # another backward pass has freed it
                continue
            for slot in slots if isinstance(slots, tuple) else (slots,):
                # A slot takes one pair of hooks: checkpointed and offloaded tensors stay.
                if slot is not None and slot.unpack_hook is None and slot.data is not None:
                    slot.register_hooks(_drop, _refuse)


@functools.lru_cache(maxsize=1024)
def _raw_saved_attributes(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def _drop(tensor: Tensor) -> None:
    return None


def _refuse(packed: None) -> NoReturn:
    raise RuntimeError(
        "Trying to backward through the graph a second time, but gradwright.jacobian has freed its "
        "saved tensors. Pass retain_graph=True to the earlier call."
    )


@functools.cache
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
