"""A quick path for the commonest call: one tensor in, one out, and a layer that holds none.

The general path vets such a call and leaves a `Shortcut`. That stays valid for as long as every
attribute of the layer and of the rule is unchanged.
"""

import copy
from operator import getitem, is_
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from . import _nodes
from ._backward import BackwardPass, running
from ._call import Call
from ._state import memo_of
from ._torch_private import BUFFERS, CHILDREN, PARAMETERS, direct_apply, inline_or_eager


class Shortcut:
    """A call to imitate, and the attributes that its owners had."""

    def __init__(self, call: Call, owners: list[Any]) -> None:
        self.call = call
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

    def holds(self) -> bool:
        try:
            if self.now != self.then:  # quick, as lists and dicts compare by identity first
                return False
        except Exception:  # a new value that cannot be compared, such as a tensor
            return False
        # A tensor that has replaced a number may compare equal to it.
        return all(map(is_, map(getitem, self.homes, self.names), self.numbers))

    def call_for(self, x: Tensor) -> Call:
        call = self.call
        if call.shapes[0] != x.shape:
            call = copy.copy(call)
            call.shapes = [x.shape]
            self.call = call
        return call


class _Direct(Function):
    @staticmethod
    def forward(ctx: Any, record: tuple[Shortcut, Call, Tensor], x: Tensor) -> Tensor:
        shortcut, ctx.call, y = record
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
        run = BackwardPass(call, ctx.saved_tensors or [None, None], (True,))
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
