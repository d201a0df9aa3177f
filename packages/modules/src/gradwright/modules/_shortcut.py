"""A quick path for the commonest call: one tensor in, one out, and a layer that holds none.

The general path vets such a call and leaves a `Shortcut`. That stays valid for as long as every
attribute of the layer and of the rule is unchanged.
"""

import copy
from collections.abc import Callable, Sequence
from operator import getitem, is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.autograd.graph import get_gradient_edge

from . import _nodes
from ._backward import BackwardPass, running
from ._call import Call, freed
from ._reach import only_from
from ._state import memo_of
from ._torch_private import (
    BUFFERS,
    CHILDREN,
    PARAMETERS,
    backward_keeps_graph,
    direct_apply,
    inline_or_eager,
)
from ._true_vjp import KeptGraph

Pullback = Callable[[Tensor], Tensor | None]

# Forward passes that return their input or are one built-in operation, whatever the input is.
_ELEMENTARY = frozenset(
    kind.forward
    for kind in (
        *(nn.Identity, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU),
        *(nn.Tanh, nn.Hardtanh, nn.Sigmoid, nn.Softplus),
    )
)


class Shortcut:
    """A call to imitate, and the attributes that its owners had."""

    def __init__(self, call: Call, owners: list[Any]) -> None:
        self.call = copy.copy(call)
        self.call.true_vjp = None
        self.attributes = [(owner, vars(owner), vars(owner).copy()) for owner in owners]
        self.apply = direct_apply(_nodes.named(_Direct, type(call.layer).__name__))
        self.keeps_input, self.keeps_output = "inputs" in call.saves, "outputs" in call.saves
        stores = [vars(call.layer)[store] for store in (PARAMETERS, BUFFERS, CHILDREN)]
        self.now = [*stores, *map(vars, owners)]
        self.then: list[dict[str, Any]] = [{}, {}, {}, *(then for _, _, then in self.attributes)]
        numbers = [
            (now, name, value)
            for _, now, then in self.attributes
            for name, value in then.items()
            if isinstance(value, (int, float)) and name != "training"
        ]
        self.homes, self.names, self.numbers = zip(*numbers, strict=True) if numbers else [()] * 3
        self.forward = call.rule._bare_forward()
        self.stateless_backward = call.rule._stateless_backward()
        self.keeps_vjp = "vjp" in call.saves
        self.elementary = getattr(self.forward, "__func__", None) in _ELEMENTARY
        self.needs_alias = self.keeps_vjp and not self.elementary

    def true_vjp(self, y: Tensor, source: Tensor) -> Pullback:
        """The derivative of `y` by what forward got, without a nested pass where none is needed."""
        if y is source:
            return _unchanged
        if not self.needs_alias and only_from(y, source):
            return y.grad_fn  # type: ignore[return-value]
        graph = KeptGraph([y], {0: get_gradient_edge(source)}, y.device.type)
        return lambda cotangent: graph((), [0], [cotangent])[0]

    def holds(self) -> bool:
        try:
            if self.now != self.then:  # quick, as lists and dicts compare by identity first
                return False
        except Exception:  # a new value that cannot be compared, such as a tensor
            return False
        # A tensor that has replaced a number may compare equal to it.
        return not self.numbers or all(map(is_, map(getitem, self.homes, self.names), self.numbers))

    def call_for(self, x: Tensor) -> Call:
        call = self.call
        if call.shapes[0] != x.shape:
            call = copy.copy(call)
            call.shapes = [x.shape]
            self.call = call
        return call


def _unchanged(cotangent: Tensor) -> Tensor:
    return cotangent


class _DirectPass(BackwardPass):
    pullback: Pullback | None = None
    output: tuple[torch.Size, torch.dtype]

    def vjp(self, given: Sequence[Any]) -> Any:
        if self.pullback is None or len(given) != 1 or given[0] is None:
            return super().vjp(given)
        cotangent, (shape, dtype) = given[0], self.output
        if cotangent.shape != shape:
            raise RuntimeError(
                f"{self.culprit()} gave `vjp` a cotangent of shape {tuple(cotangent.shape)} for "
                f"an output of shape {tuple(shape)}"
            )
        gradient = self.pullback(cotangent if cotangent.dtype is dtype else cotangent.to(dtype))
        return cotangent.new_zeros(self.call.shapes[0]) if gradient is None else gradient


class _Direct(Function):
    @staticmethod
    def forward(ctx: Any, record: tuple[Shortcut, Call, Tensor, Any], x: Tensor) -> Tensor:
        shortcut, ctx.call, y, ctx.pullback = record
        ctx.shortcut = shortcut
        ctx.set_materialize_grads(False)
        if shortcut.keeps_input or shortcut.keeps_output:
            ctx.save_for_backward(
                x if shortcut.keeps_input else None, y if shortcut.keeps_output else None
            )
        return y

    @staticmethod
    @inline_or_eager
    def backward(ctx: Any, cotangent: Tensor | None) -> Any:
        if cotangent is None:
            return None, None
        call, shortcut = ctx.call, ctx.shortcut
        run = _DirectPass(call, ctx.saved_tensors or [None, None], (True,))
        if shortcut.keeps_vjp:
            run.pullback, run.output = ctx.pullback, (cotangent.shape, cotangent.dtype)
            if run.pullback is None:
                raise freed(call)
            if run.pullback is not _unchanged and not backward_keeps_graph():
                ctx.pullback = None
        stateless = shortcut.stateless_backward
        if stateless is None and (torch.is_grad_enabled() or not shortcut.holds()):
            return None, *run.run((cotangent,))
        # Backward ignores `self`, or nothing has changed since forward: no view is needed.
        outer, running.backward = running.backward, run
        try:
            gradient = (stateless or call.rule._call_impl_backward)(cotangent)
        finally:
            running.backward = outer
        if stateless is None and not shortcut.holds():
            for _, now, then in shortcut.attributes:
                written = (name for name in now if now[name] is not then.get(name))
                memo_of(call.rule).written_by_backward.update(written)
        if type(gradient) is not Tensor or gradient.shape != call.shapes[0] or run.collected:
            run.take(gradient)
            gradient = run.collected.get(0)
        return None, gradient
