"""Putting back what Python code changes during a pass that the user has not asked for."""

import contextlib
import inspect
import operator
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._shared import fsdp_private
from .._shared import torch_private as private
from .._shared.undo import Undo
from .graph import Graph
from .hooks import Gradients

_DEEPEST_STATE, _LONGEST_STATE = 3, 64
_WITHOUT_STATE = ("builtins", "torch", "gradwright")  # Their objects look after themselves.
_WHOLE_PASSES = (Tensor.backward, torch.autograd.backward)
# These update their running statistics, the arguments at these positions, without saying so.
NORMS: dict[object, slice] = {
    **dict.fromkeys([nn.functional.batch_norm, nn.functional.instance_norm], slice(1, 3)),
    **dict.fromkeys([torch.batch_norm, torch.instance_norm, torch.native_batch_norm], slice(3, 5)),
    torch.fused_moving_avg_obs_fake_quant: slice(3, 7),
}


class SideEffects(TorchFunctionMode):
    """Around a backward pass, it sees all Python code in it: custom backwards, hooks, checkpoints.

    It puts back every `.grad` that such code writes, as reversible layers do. That gradient
    bypasses the graph, so it is an error if it is for a tensor that `wanted` accepts. With `rewind`
    it also puts back the buffers that a checkpoint changes as it runs its region again, and with
    `refill` the results that a selective one uses up. The leaves whose ids are `managed` are left
    alone. A checkpoint that draws other random numbers than it did at first is an error.
    """

    def __init__(
        self,
        graph: Graph,
        wanted: Callable[[Tensor], bool],
        managed: Container[int],
        undo: Undo,
        *,
        rewind: bool = True,
        refill: bool = True,
    ) -> None:
        super().__init__()
        self._graph, self._wanted, self._managed = graph, wanted, managed
        self._rewind, self._refill = rewind, refill
        # Each leaf's `.grad`, and the stand-in and its version. Temporary leaves may die meanwhile.
        self._before: dict[int, tuple[weakref.ref[Tensor], Tensor | None, Tensor | None, int]] = {}
        self._buffers: dict[int, _Copy] = {}
        self._bound: dict[int, tuple[nn.Module, dict[str, Tensor]]] = {}
        self._refills: dict[int, Callable[[], object]] = {}
        self._random_state: list[Tensor] = []  # from before a checkpoint that does not restore it
        self._culprit = "a hook"
        self.running: str | None = None  # the name of a node that must not communicate
        undo.later(self._put_back)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """Be on again, within `without_last_mode`."""
        super().__enter__()  # type: ignore[no-untyped-call]
        try:
            yield
        finally:
            super().__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # A checkpoint must get the graph that it got before.
            return func(*args, **kwargs)
        if self._refill:
            private.note_selective_caches(self._refills)
        if self.running is not None and fsdp_private.is_collective(func):
            raise RuntimeError(
                f"{self.running} calls `{func.__name__}`, which is not supported with a `group`: "
                "its backward mixes the ranks' rows. Detach tensors before gathering them from "
                "other ranks."
            )
        if func in _WHOLE_PASSES:
            starts = [args[0]] if isinstance(args[0], Tensor) else args[0]
            starts = [t for t in starts if isinstance(t, Tensor) and t.requires_grad]
            self._set_aside(Graph(starts).leaves())
        elif getattr(func, "__self__", None) is Tensor.grad and args[0].is_leaf:
            self._set_aside(args[:1])
        elif private.in_recomputation():
            if not self._random_state and private.recomputes_with_new_draws():
                self._random_state = _random_state()
            buffers = self._running_buffers() if self._rewind else []
            if self._rewind and _may_write(func, kwargs):
                for tensor in filter(_can_copy, args[NORMS[func]] if func in NORMS else buffers):
                    if id(tensor) not in self._buffers:
                        self._buffers[id(tensor)] = _Copy(tensor)
        return func(*args, **kwargs)

    def _running_buffers(self) -> list[Tensor]:
        """Return the buffers that the running modules began with. No op shows an assignment."""
        buffers: list[Tensor] = []
        for module in _running_modules():
            if id(module) not in self._bound:
                self._bound[id(module)] = module, dict(module.named_buffers(recurse=False))
            buffers += self._bound[id(module)][1].values()
        return buffers

    def _set_aside(self, leaves: Iterable[Tensor]) -> None:
        if (node := private.running_node()) is not None:
            self._culprit = node.name()
        for leaf in leaves:
            if id(leaf) in self._managed:
                continue
            if (known := self._before.get(id(leaf))) is None or known[0]() is not leaf:
                grad = leaf.grad
                copy = None if grad is None else grad.clone()
                version = 0 if copy is None else private.version_of(copy)
                self._before[id(leaf)] = weakref.ref(leaf), grad, copy, version
                leaf.grad = copy

    def _put_back(self) -> list[Tensor]:
        """Return the leaves that were written to."""
        written = []
        for reference, grad, copy, version in self._before.values():
            if (leaf := reference()) is not None:
                is_changed = copy is not None and private.version_of(copy) != version
                if is_changed or leaf.grad is not copy:
                    written.append(leaf)
                leaf.grad = grad
        self._before.clear()
        while self._buffers:
            _, buffer = self._buffers.popitem()
            self._graph.moved.append(buffer.differs())
            buffer.restore()
        while self._bound:
            _, (module, buffers) = self._bound.popitem()
            for name, tensor in buffers.items():
                if getattr(module, name, None) is not tensor:
                    self._graph.moved.append(torch.tensor(True, device="cpu"))
                    setattr(module, name, tensor)
        while self._refills:
            self._refills.popitem()[1]()
        return written

    def __exit__(self, *error: Any) -> None:
        # Ctrl-C may have struck while this mode was set aside.
        private.set_function_modes([mode for mode in private.function_modes() if mode is not self])
        written = self._put_back()
        if error[0] is not None:
            return
        if self._random_state and not all(map(torch.equal, self._random_state, _random_state())):
            raise RuntimeError(
                "A checkpoint with preserve_rng_state=False drew random numbers, as dropout does, "
                "so its backward pass is not that of the forward pass that ran. Leave "
                "`preserve_rng_state` on."
            )
        if (leaf := next(filter(self._wanted, written), None)) is not None:
            raise RuntimeError(
                f"{self._culprit} writes the .grad of a tensor of shape {tuple(leaf.shape)} by "
                "itself, as reversible layers do, so autograd cannot tell what each objective adds "
                "to it. Make that tensor an argument of the Function and return its gradient (use "
                "torch.autograd.grad inside), or leave it out of `inputs`."
            )


class Peeking:
    """Reads checkpointed tensors outside any pass, as the proof does with indices and masks.

    It holds one recomputed region at a time, until `drop`.
    """

    def __init__(self) -> None:
        self._checkpoint: object = None
        self._id = object()

    def read(self, graph: Graph, slots: Sequence[Any], read: Callable[[], Any]) -> Any:
        if (checkpoint := private.checkpoint_of(slots[0])) is not self._checkpoint:
            self.drop()
            self._checkpoint = checkpoint
        with (
            Undo() as undo,
            SideEffects(graph, lambda _: False, (), undo, rewind=True),
            private.recomputations_of(self._id),
            private.rereading(slots, done=False),
        ):
            return read()

    def drop(self) -> None:
        if self._checkpoint is not None:
            private.drop_recomputed(self._checkpoint, self._id)
        self._checkpoint, self._id = None, object()


def _random_state() -> list[Tensor]:
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *on_gpus]


def _may_write(func: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    name = getattr(func, "__name__", "")
    is_in_place = name.endswith("_") and (not name.endswith("__") or name.startswith("__set"))
    return is_in_place or "out" in kwargs or func in NORMS


def _running_modules() -> list[nn.Module]:
    """Return the modules that the innermost function with any has in its variables."""
    frame = inspect.currentframe()
    frame = frame and frame.f_back  # This frame's own variables would refer to it, and leak all.
    while frame is not None and frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        # Python 3.13.0 crashes on reading a variable that a comprehension and a closure share.
        code = frame.f_code
        shared = set(code.co_varnames[code.co_argcount + code.co_kwonlyargcount :])
        shared &= set(code.co_cellvars)
        names = dict.fromkeys((*code.co_varnames, *code.co_cellvars, *code.co_freevars))
        values: Iterable[Any] = map(frame.f_locals.get, (n for n in names if n not in shared))
        if modules := [x for x in values if issubclass(type(x), nn.Module)]:
            return modules
        frame = frame.f_back
    return []


def _can_copy(value: object) -> TypeGuard[Tensor]:
    """Parameters are not written to in a backward pass, and expanded tensors cannot be."""
    if type(value) is not Tensor or value.layout != torch.strided or value.is_nested:
        return False
    if private.is_wrapped(value) or private.is_zero_tensor(value) or private.is_freed(value):
        return False
    steps = zip(value.shape, value.stride(), strict=True)
    is_expanded = any(size > 1 and not stride for size, stride in steps)
    is_parameter = isinstance(private.base_of(value), nn.Parameter)
    return not (is_expanded or is_parameter or value.is_inference() or value.is_quantized)


class _Copy:
    """A tensor's values and version, to be put back."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._values = tensor, tensor.detach().clone()
        self._memory, self._version = tensor.data, private.version_of(tensor)

    def _is_rebound(self) -> bool:
        return not private.share_memory(self.tensor, self._memory)

    def differs(self) -> Tensor:
        if self._is_rebound():
            return torch.tensor(True, device="cpu")
        return ~self._values.isclose(self.tensor.detach(), 0, 0, equal_nan=True).all()

    def restore(self) -> None:
        if self._is_rebound():
            self.tensor.data = self._memory
        self.tensor.data.copy_(self._values)
        private.set_version(self.tensor, self._version)


class _Entries:
    """What a list or a dict holds, to be put back."""

    def __init__(self, container: Any) -> None:
        self._container, self._entries = container, container.copy()

    def _is_changed(self) -> bool:
        now, before = (
            [*x, *x.values()] if isinstance(x, dict) else x
            for x in (self._container, self._entries)
        )
        return len(now) != len(before) or any(map(operator.is_not, now, before))

    def differs(self) -> Tensor:
        return torch.tensor(self._is_changed(), device="cpu")

    def restore(self) -> None:
        if self._is_changed():
            self._container.clear()
            fill = self._container.update if isinstance(self._entries, dict) else None
            (fill or self._container.extend)(self._entries)


class Snapshot:
    """What a custom Function keeps on its `ctx`, before its backward runs.

    Fused kernels overwrite what they saved, and FP8 layers update their scales. No counter shows
    that for a kernel in another language, so all of it is copied.
    """

    def __init__(self, ctx: Any, *, advancing: bool) -> None:
        """If `advancing`, what the backward does to the tensors of its state is to stay."""
        self._ctx, self._attributes, self._advancing = ctx, dict(vars(ctx)), advancing
        self._saved = list(filter(_can_copy, ctx.saved_tensors))
        self._held = {name: list(_held_by(value)) for name, value in self._attributes.items()}
        every = {id(x): x for held in (self._saved, *self._held.values()) for x in held}
        self._copies = {
            key: _Copy(x) if isinstance(x, Tensor) else _Entries(x) for key, x in every.items()
        }

    def _state(self) -> set[int]:
        """Return the ids of what is still on the `ctx`. What the backward drops was a buffer."""
        now = vars(self._ctx)
        kept = (name for name, value in self._attributes.items() if now.get(name) is value)
        return {id(x) for name in kept for x in self._held[name]}

    def moved(self) -> list[Tensor]:
        """Return, without waiting for the device, whether each part of the state has changed."""
        return [self._copies[key].differs() for key in self._state()]

    def restore(self, gradients: Gradients) -> Gradients:
        """Put all back. Return copies of `gradients`, whose memory the backward may use again."""
        gradients = tuple(None if g is None else g.clone() for g in gradients)
        for key in self._copies.keys() - (self._state() if self._advancing else ()):
            self._copies[key].restore()
        vars(self._ctx).clear()
        vars(self._ctx).update(self._attributes)
        return gradients


def _held_by(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield the tensors, lists and dicts of state in `value`. Far or long ones count as data."""
    kind, parts = type(value), list[Any]()
    if _can_copy(value):
        yield value
    elif isinstance(value, nn.Module):
        yield from filter(_can_copy, value.buffers())
        yield from (vars(value), private.buffers_by_name(value))
        parts = [part for name, part in vars(value).items() if not name.startswith("_")]
    elif isinstance(value, dict | list | tuple):
        if not depth or len(value) <= _LONGEST_STATE:
            yield from [value] if kind in (dict, list) else ()
            parts = list(value.values() if isinstance(value, dict) else value)
    elif not callable(value) and kind.__module__.partition(".")[0] not in _WITHOUT_STATE:
        yield from _held_by(getattr(value, "__dict__", None), depth)
    for part in parts if depth < _DEEPEST_STATE else ():
        yield from _held_by(part, depth + 1)
