"""The autograd Functions that put a rule in the graph: one each for eager, `torch.func`, Dynamo.

Forward has already run when one is applied. It only gives the outputs their place in the graph.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import Tensor
from torch.autograd import Function

from ._backward import BackwardPass
from ._call import Call, describe, freed
from ._jvp import push_forward
from ._state import differentiable
from ._torch_private import (
    backward_keeps_graph,
    enable_forward_mode,
    inline_or_eager,
    is_escape,
    primal,
)


def _table(call: Call, saved: Sequence[Tensor]) -> list[Any]:
    tensors: list[Any] = [None] * call.size
    for slot, tensor in zip(call.saved, saved, strict=True):
        tensors[slot] = tensor
    for slot, tensor, _ in call.held:
        tensors[slot] = tensor
    return tensors


@contextmanager
def _naming_escapes(call: Call) -> Iterator[None]:
    """An outer transform runs the rule outside the inner ones, where their tensors are invalid."""
    try:
        yield
    except RuntimeError as error:
        if not is_escape(error):
            raise
        raise RuntimeError(
            f"{describe(call.rule, call.layer)} needs a tensor that was made inside nested "
            "torch.func transforms, and is neither an argument nor held by the layer; pass it as "
            "an argument"
        ) from error


class Eager(Function):
    """Takes the call and its table of tensors, then the tensors of `call.edges`."""

    @staticmethod
    def forward(ctx: Any, record: tuple[Call, list[Tensor]], *inputs: Tensor) -> Any:
        call, tensors = record
        ctx.call = call
        ctx.set_materialize_grads(False)
        if call.saved:
            ctx.save_for_backward(*[tensors[slot] for slot in call.saved])
        return tuple([tensors[slot] for slot in call.outputs])

    @staticmethod
    @inline_or_eager
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        call = ctx.call
        if cotangents[0] is None and all(cotangent is None for cotangent in cotangents):
            return (None,) * (1 + len(call.edges))
        tensors = _table(call, ctx.saved_tensors)
        if call.released:
            raise freed(call)
        gradients = BackwardPass(call, tensors, ctx.needs_input_grad[1:], ctx).run(cotangents)
        if (call.held or call.true_vjp or call.containers) and not backward_keeps_graph():
            call.release()
        return None, *gradients


class Transformed(Function):
    """Takes the call, then every tensor of its table, so that each transform can unwrap them."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: Call, *tensors: Tensor) -> Any:
        return tuple(tensors[slot].clone() for slot in call.outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        call, *tensors = inputs
        for slot, tensor in zip(call.outputs, output, strict=True):
            tensors[slot] = tensor
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[tensors[slot] for slot in call.saved])
        ctx.save_for_forward(*[tensors[slot] for slot in call.saved])

    @staticmethod
    @inline_or_eager
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        call = ctx.call
        gradients = {}
        if any(cotangent is not None for cotangent in cotangents):
            wanted = [ctx.needs_input_grad[1 + slot] for slot in call.edges]
            run = BackwardPass(call, _table(call, ctx.saved_tensors), wanted)
            with _naming_escapes(call):
                gradients = dict(zip(call.edges, run.run(cotangents), strict=True))
        return None, *[gradients.get(slot) for slot in range(call.size)]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        call = ctx.call
        # torch turns forward mode off here, so an outer `jvp` would take all this for constant.
        with enable_forward_mode(), _naming_escapes(call):
            saved = [primal(t) if differentiable(t) else t for t in ctx.saved_tensors]
            tensors = _table(call, saved)
            return tuple(push_forward(call, tensors, [tangents[slot] for slot in call.edges]))


class Traced(Function):
    """As `Eager`. Dynamo itself saves the tensors that backward turns out to read."""

    @staticmethod
    def forward(ctx: Any, record: tuple[Call, list[Tensor]], *inputs: Tensor) -> Any:
        call, tensors = record
        ctx.call = call
        ctx.tensors = tensors
        return tuple([tensors[slot].clone() for slot in call.outputs])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        call = ctx.call
        run = BackwardPass(call, ctx.tensors, [True] * len(call.edges))
        # A copy, since Dynamo takes no graph whose outputs alias its inputs or each other.
        return None, *[None if g is None else g.clone() for g in run.run(cotangents)]


@cache
def named(function: type[Function], layer_name: str) -> Any:
    """A subclass of `function` whose nodes are named after the layer's class."""
    return type(f"{layer_name}AutoGrad", (function,), {})
