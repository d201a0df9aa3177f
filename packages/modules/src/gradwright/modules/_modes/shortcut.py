"""A quick path for the commonest call: one tensor in, one out, and a layer that holds none.

It is only an optimisation. Once the eager path has made such a call, later ones reuse its record,
for as long as every attribute of the rule, the layer and its descendants is unchanged.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import getitem, is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.autograd.graph import get_gradient_edge

from .. import _torch_private as private
from .._runtime.backward import BackwardPass, running
from .._runtime.call import BoundRule, Call, blame, freed
from .._runtime.reach import only_from, stray_among
from .._runtime.true_vjp import KeptGraph, stand_in
from .._state.nests import Placeholder
from .._state.owners import memo_of
from .eager import EagerForward, late_mutation
from .forward import named, refuse_stray

Pullback = Callable[[Tensor], Tensor | None]

# Forward passes that return their input or are one built-in operation, whatever the input is.
_ELEMENTARY = frozenset(
    kind.forward
    for kind in (
        *(nn.Identity, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU),
        *(nn.Tanh, nn.Hardtanh, nn.Sigmoid, nn.Softplus),
    )
)


def shortcut_of(rule: BoundRule) -> "Shortcut | None":
    """The rule's shortcut, if it has one that is still valid."""
    found: Shortcut | None = getattr(rule.__dict__.get("_memo"), "shortcut", None)
    # A shallow copy of a rule shares its memo, but not its shortcut.
    return found if found is not None and found.call.rule is rule and found.holds() else None


def leave_shortcut(done: EagerForward) -> None:
    """Let later calls imitate the one that the eager path has just made, if it is simple enough."""
    call = done.call
    if call is None or call.size != 2 or len(call.args) != 1 or call.layer is None:
        return
    if (
        type(call.args[0]) is type(call.result) is Placeholder
        and not (call.kwargs or call.values or call.containers or call.inner or call.autocast)
        and not (done.memo.mutates or done.inplace)
        and call.rule._state is None
        and "_inputs" not in vars(call.layer)  # AnalogVNN's `Layer` needs a view
    ):
        done.memo.shortcut = Shortcut(call, done.owners)


class Shortcut:
    """A call to imitate, and the attributes that its owners had."""

    def __init__(self, call: Call, owners: list[Any]) -> None:
        self.call = replace(call, true_vjp=None)
        self.attached = call.rule._is_attached()
        self.attributes = [(owner, vars(owner), vars(owner).copy()) for owner in owners]
        self.apply = private.direct_apply(named(_Node, type(call.layer).__name__))
        self.keeps_input, self.keeps_output = "inputs" in call.saves, "outputs" in call.saves
        modules = [owner for owner in owners if isinstance(owner, nn.Module)]
        self.now = [
            vars(m)[store]
            for m in modules
            for store in (private.PARAMETERS, private.BUFFERS, private.CHILDREN)
        ]
        self.now += map(vars, [*owners, call.rule._link] if self.attached else owners)
        self.then = [dict.copy(entries) for entries in self.now]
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
        self.elementary = getattr(self.forward, "func", None) in _ELEMENTARY
        self.needs_alias = self.keeps_vjp and not self.elementary

    def run(self, x: Any) -> Any:
        if (
            type(x) is not Tensor
            or not x.requires_grad
            or private.is_func_wrapper(x)
            or private.in_any_autocast()
        ):
            return EagerForward(self.call.rule, self.call.layer, (x,), {}).run()
        pure = self.elementary  # it changes neither its input nor its layer
        was = pure or private.version(x)
        source = stand_in(x) if self.needs_alias else x
        y = self.forward(source)
        call = self.call
        if call.shapes[0] != x.shape:
            call = self.call = replace(call, shapes=[x.shape])
        unchanged = pure or (private.version(x) == was and self.holds())
        if unchanged and type(y) is Tensor and y.is_floating_point():
            if self.attached and y is not source and not only_from(y, source):
                refuse_stray(call.rule, call.layer, stray_among([y], [source]))
            true_vjp = self.true_vjp(y, source) if self.keeps_vjp else None
            y = y.detach().clone() if y is x or private.share_memory(y, x) else y.detach()
            y = self.apply((self, call, y, true_vjp), x)
            return y.clone() if self.keeps_output else y
        # Forward did something new: finish as the eager path would have.
        memo_of(call.rule).shortcut = None
        if not pure and private.version(x) != was:
            raise late_mutation(call.rule, call.layer)
        before = [
            ((owner, "attribute", name), value)
            for owner, _, then in self.attributes
            for name, value in then.items()
        ]
        general = EagerForward(call.rule, call.layer, (x,), {}, before=before)
        general.prepare(used=source)
        return general.finish(y)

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


def _unchanged(cotangent: Tensor) -> Tensor:
    return cotangent


class _ShortPass(BackwardPass):
    pullback: Pullback | None = None
    output: tuple[torch.Size, torch.dtype]

    def vjp(self, given: Sequence[Any]) -> Any:
        if self.pullback is None or len(given) != 1 or given[0] is None:
            return super().vjp(given)
        cotangent, (shape, dtype) = given[0], self.output
        if cotangent.shape != shape:
            raise RuntimeError(
                f"{self.call.culprit()} gave `vjp` a cotangent of shape {tuple(cotangent.shape)} "
                f"for an output of shape {tuple(shape)}"
            )
        gradient = self.pullback(cotangent if cotangent.dtype is dtype else cotangent.to(dtype))
        return cotangent.new_zeros(self.call.shapes[0]) if gradient is None else gradient


class _Node(Function):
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
    @private.inline_or_eager
    def backward(ctx: Any, cotangent: Tensor | None) -> Any:
        if cotangent is None:
            return None, None
        call, shortcut = ctx.call, ctx.shortcut
        run = _ShortPass(call, ctx.saved_tensors or [None, None], (True,))
        if shortcut.keeps_vjp:
            run.pullback, run.output = ctx.pullback, (cotangent.shape, cotangent.dtype)
            if run.pullback is None:
                raise freed(call.culprit())
            if run.pullback is not _unchanged and not private.backward_keeps_graph():
                ctx.pullback = None
        stateless = shortcut.stateless_backward
        if stateless is None and (torch.is_grad_enabled() or not shortcut.holds()):
            return None, *run.run((cotangent,))
        # Backward ignores `self`, or nothing has changed since forward: no view is needed.
        outer = running.backward
        try:
            running.backward = run
            gradient = (stateless or call.rule._call_impl_backward)(cotangent)
        except Exception as error:
            blame(call, error)
            raise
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
