"""leap-c's protocol: an object with NumPy `forward` and `backward` methods that share a ctx."""

import copyreg
import inspect
import types
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ._autograd.node import untraced
from ._calls.call import Call, State
from ._calls.results import read_gradients, read_outputs
from ._data import templates
from ._data.arrays import Group, Shape, on_host, to_array
from ._data.snapshot import Snapshot
from ._shared import nests


class DiffFunction(ABC):
    """A NumPy function and its backward pass, for `create_autograd_function`.

    Subclassing is optional: any object with these two methods will do.
    """

    @abstractmethod
    def forward(self, ctx: Any, *inputs: Any) -> tuple[Any, ...]:
        """Compute the outputs.

        Args:
            ctx: What the caller passed first: None, or the ctx of an earlier call.
            *inputs: The other arguments, with an array of its own in place of each tensor.

        Returns:
            `(ctx, *outputs)`. The ctx may be any object, a dict or None.
        """

    @abstractmethod
    def backward(self, ctx: Any, *cotangents: Any) -> Any:
        """Compute the gradients.

        Args:
            ctx: The ctx as `forward` left it. `ctx.needs_input_grad` (a key, for a dict) says
                which gradients are needed; its entry 0 stands for the ctx.
            *cotangents: One array per output, zeros for an output that was not used.

        Returns:
            An array or None per input; bare if there is one input.
        """


class _ContextCall(Call):
    reads_values = False
    mapped = False
    vjp_name = "backward"

    def __init__(self, op: Any, fun: Any, ctx: Any) -> None:
        self.op, self.fun, self.ctx = op, fun, ctx
        self.name, self.function = type(fun).__name__, fun.forward

    def signature(self) -> inspect.Signature:
        signature = inspect.signature(self.fun.forward)
        parameters = list(signature.parameters.values())
        return signature.replace(parameters=parameters[1:])

    def beyond_max_order(self) -> str:
        return (
            f"`{self.name}` has no second derivative: its backward runs in NumPy, where autograd "
            "cannot follow. Write it with `numpy_op` and give it a rule that is itself an op, or "
            'second_order="finite_difference"; or use `implicit` or `from_casadi`.'
        )

    def forward_batch(self, inputs: Sequence[Tensor], ids: Tensor, batch: Shape) -> list[Tensor]:
        if batch:  # each example starts from its own copy of the ctx
            self.start, self.ctx = self.ctx, []
            self.mapped = True
        outputs = super().forward_batch(inputs, ids, batch)
        if 0 in batch:
            self.ctx = []
        return outputs

    def forward(self, state: State, inputs: Sequence[Tensor]) -> list[Tensor]:
        args, _ = self.unflatten([to_array(tensor) for tensor in on_host(inputs)])
        ctx = Snapshot(self.start, {}).restore({}) if self.mapped else self.ctx
        returned = self.call_watched(self.function, (ctx, *args), {})
        if not isinstance(returned, (tuple, list)) or not returned:
            raise TypeError(
                f"forward of `{self.name}` returned {templates.describe(returned)}; "
                "expected a tuple (ctx, *outputs)."
            )
        ctx = returned[0]
        if self.mapped:
            self.ctx.append(ctx)
        else:
            self.ctx = ctx
        if self.tracked and ctx is not None:
            state.saved = Snapshot(ctx, {})
        self.bare = len(returned) == 2
        return read_outputs(self, returned[1] if self.bare else tuple(returned[1:]))

    def vjp(
        self,
        state: State,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        cotangents: Group,
        wanted: Sequence[bool],
    ) -> Group:
        if self.arguments is None:
            needs = (False, *wanted)
        else:
            needed = {path[1] for path, flag in zip(self.input_paths, wanted, strict=True) if flag}
            needs = (False, *(position in needed for position in range(self.arity)))
        arrays = [to_array(t) for t in on_host(self.all_cotangents(cotangents))]
        nested = nests.fill(self.result, arrays)
        returned = self.call_backward(state, needs, (nested,) if self.bare else nested)
        return read_gradients(self, "backward", returned, wanted)

    def call_backward(self, state: State, needs: tuple[bool, ...], cotangents: Any) -> Any:
        """Run the user's backward on the ctx as forward left it."""
        snapshot, ctx = state.saved, None
        if snapshot is not None:
            # The caller's own ctx serves once, and only if untouched: backward may scribble on it.
            mine = state.cache.setdefault("first", token := object()) is token
            ctx = snapshot.original if mine and snapshot.intact(set()) else snapshot.restore({})
            if isinstance(ctx, dict):
                ctx["needs_input_grad"] = needs
            else:
                with suppress(AttributeError):  # a tuple or an array has nowhere for it
                    object.__setattr__(ctx, "needs_input_grad", needs)
        return self.fun.backward(ctx, *cotangents)


class _AutogradFunctionType(type(torch.autograd.Function)):  # type: ignore[misc]
    """Lets pickle store a generated class as the object it was made from."""


def create_autograd_function(fun: Any) -> type[torch.autograd.Function]:
    """Make a `torch.autograd.Function` of an object with NumPy `forward` and `backward` methods.

    The result works with batched gradients, forward mode and `torch.func`. A second derivative
    raises a RuntimeError when it is taken.

    Args:
        fun: A `DiffFunction`, or any object with its two methods.

    Returns:
        A class to call as `ctx, *outputs = Fn.apply(ctx, *inputs)`. Pass None as the ctx, or an
        earlier one to warm-start. Outputs keep NumPy's dtype and land on the device of the first
        tensor input. Under `vmap` the ctx comes back as a list, one per example.

    Raises:
        TypeError: If `fun` lacks either method.
    """
    for method in ("forward", "backward"):
        if not callable(getattr(fun, method, None)):
            raise TypeError(
                f"`fun` must have a `{method}` method, but {templates.describe(fun)} has none."
            )
    if isinstance(fun, type) and inspect.isfunction(inspect.getattr_static(fun, "forward")):
        raise TypeError(f"`fun` must be an instance, but got the class {fun.__name__} itself.")

    notes = types.SimpleNamespace()  # stands for the op; see `Call.op`

    def apply(ctx: Any, *inputs: Any) -> tuple[Any, ...]:
        if isinstance(ctx, Tensor):
            raise TypeError(
                "The first argument of `apply` is the ctx: expected None or an earlier call's "
                "ctx, but got a tensor. Call it as apply(None, *inputs)."
            )
        return untraced(_apply, notes, fun, ctx, inputs)

    namespace = {"apply": staticmethod(apply), "_fun": fun, "__module__": __name__}
    name = f"{type(fun).__name__}Function"
    return _AutogradFunctionType(name, (torch.autograd.Function,), namespace)


def _apply(notes: Any, fun: Any, ctx: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    call = _ContextCall(notes, fun, ctx)
    outputs = call.apply(call.bind(args, {}))
    result = nests.fill(call.result, outputs)
    return (call.ctx, result) if call.bare else (call.ctx, *result)


def _reduce(cls: Any) -> Any:
    return create_autograd_function, (cls._fun,)


copyreg.pickle(_AutogradFunctionType, _reduce)
