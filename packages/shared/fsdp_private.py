"""The private names of FSDP2 (`fully_shard`) and of DDP."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from .torch_private import accumulation_hooks, function_of
from .undo import Undo

# The names of nodes.
FSDP2 = "RegisterPostBackwardFunctionBackward"
DDP_SINK = "_DDPSinkBackward"


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a DTensor, or a flat parameter of FSDP1."""
    module = sys.modules.get("torch.distributed.tensor")
    is_dtensor = module is not None and isinstance(tensor, module.DTensor)
    return is_dtensor or hasattr(tensor, "_is_flat_param")


def communicates(node: Node) -> bool:
    """Whether the backward of `node` is one of torch's collectives."""
    homes = "torch.distributed.nn", "torch.distributed._functional", "torch.nn.modules._functions"
    function = function_of(node)
    is_collective = getattr(function, "__module__", "").startswith(homes)
    local = sys.modules["torch.nn.modules._functions"]
    is_local = function in (local.BackwardHookFunction, local.CrossMapLRN2d)
    return (is_collective and not is_local) or "c10d" in node.name()


def is_collective(function: Any) -> bool:
    """Whether a function that a `TorchFunctionMode` is shown talks to other ranks."""
    return "c10d" in (getattr(function, "__module__", None) or "")


def keep_ddp_quiet(sinks: Sequence[Any], undo: Undo) -> None:
    """Stop DDP with `static_graph` from taking the coming passes for its first, and reducing."""
    for sink in sinks:
        if getattr(ddp := sink.ddp_weakref(), "static_graph", False):
            undo.set(ddp, "_static_graph_delay_allreduce_enqueued", True)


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
                mesh = param.sharded_param.device_mesh
                if mesh.size() // mesh.size(-1) != self.replicas():
                    return "meshes of different shapes"
                if param.is_dtensor:
                    return "tensor parallelism"
                if param.offload_to_cpu:
                    return "`CPUOffloadPolicy`"
                if not param.sharded_param.placements[-1].is_shard():
                    return "`replicate`, or other parameters that are not sharded"
                if accumulation_hooks(param.sharded_param):
                    return "post-accumulate-grad hooks, which would run for each objective"
            if sorted(members := mesh.mesh.flatten().tolist()) != sorted(ranks):
                return f"a `group` of the ranks {ranks}, when its mesh has {members}"
        return None

    def replicas(self) -> int:
        """How many ranks hold each shard: more than one with HSDP."""
        mesh = self.groups[0].fsdp_params[0].sharded_param.device_mesh
        return int(mesh.size() // mesh.size(-1))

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

    def enter_backward(self, group: Any) -> None:
        """If the group is not gathered, do what a gradient of its module's output would."""
        if not group.is_unsharded:
            next(s for s in self._states if group in self._groups_of(s))._pre_backward(None)
            self.gather(group)

    @staticmethod
    def keep_gathered(groups: Iterable[Any], undo: Undo) -> None:
        """Keep these groups gathered, from their backward until `undo` ends."""
        for group in groups:
            if group.reshard_after_backward:
                undo.later(group.reshard)
                undo.set(group, "reshard_after_backward", False)

    @contextlib.contextmanager
    def set_aside(self, others: Iterable[Tensor]) -> Iterator[None]:
        """Start without gradients and reduce in every pass. Afterwards all is as it was."""
        settings: list[tuple[Any, str, object]] = [(tensor, "grad", None) for tensor in others]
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
        self,
        entering: Callable[[Any], None],
        gathering: Callable[[Any], None],
        reducing: Callable[[Any], None],
    ) -> Iterator[None]:
        """Call these with a group before its backward, its all-gather and its reduction."""

        def pre_backward(group: Any, *args: Any) -> None:
            if group._training_state.name != "PRE_BACKWARD":
                entering(group)
            type(group).pre_backward(group, *args)

        def unshard(group: Any, *args: Any, **kwargs: Any) -> None:
            if not group.is_unsharded and group._all_gather_result is None:
                gathering(group)
            type(group).unshard(group, *args, **kwargs)

        def post_backward(group: Any, *args: Any) -> None:
            reducing(group)
            type(group).post_backward(group, *args)

        with contextlib.ExitStack() as undo:
            for group in self.groups:
                for method in (pre_backward, unshard, post_backward):
                    undo.callback(vars(group).pop, method.__name__, None)
                    setattr(group, method.__name__, functools.partial(method, group))
            yield
