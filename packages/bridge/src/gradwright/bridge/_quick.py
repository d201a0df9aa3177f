"""A shorter way through the commonest call, where the cost of Python calls is most of the cost.

It covers positional CPU tensors of one precision and a NumPy `vjp`, under plain autograd. At the
first thing that is not as expected it hands over to the general code, so it changes no behaviour.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import _torch_private as private
from ._arrays import CPU, Array, to_array, to_tensor
from ._call import State
from ._kernels import Primal
from ._node import differentiating, untraced
from ._rules import RuleCall
from ._trees import Slot


def _view(tensor: Tensor) -> Array:
    return to_array(tensor, False)


def covers(args: tuple[Any, ...]) -> bool:
    dtype = getattr(args[0], "dtype", None) if args else None
    if dtype is not torch.float32 and dtype is not torch.float64:
        return False
    for t in args:
        if not (isinstance(t, Tensor) and t.dtype is dtype and t.is_cpu):
            return False
        if t.layout is not torch.strided or t.is_nested or private.is_wrapped(t):
            return False
    return not (private.transforms_active() or private.forward_mode_active())


class QuickNode(torch.autograd.Function):
    """Has the operands and saved tensors of `Primal`, but binds its call only when it must."""

    @staticmethod
    def forward(ctx: Any, call: RuleCall, *inputs: Tensor) -> Any:
        ctx.call, copy = call, call.copy
        result = call.function(*map(to_array if copy else _view, inputs))
        if isinstance(result, np.floating):
            result = np.asarray(result)
        if type(result) is np.ndarray and result.dtype.kind == "f":
            output = to_tensor(result, inputs[0].dtype, CPU, copy)
            ctx.save_for_backward(*inputs, output)
            return output
        outputs = _bind(call, inputs, result)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        return untraced(_backward, ctx, cotangents)


apply = private.bare_apply(QuickNode)


def _backward(ctx: Any, cotangents: tuple[Tensor, ...]) -> Any:
    call = ctx.call
    if (
        call.output_paths is not None
        or differentiating()
        or private.is_legacy_batched(cotangents[0])
    ):
        return None, *Primal(call).pullback(_Unpacked(ctx, call), cotangents)
    *inputs, output = ctx.saved_tensors
    copy, wanted = call.copy, ctx.needs_input_grad[1:]
    arrays = list(map(to_array if copy else _view, (cotangents[0], output, *inputs)))
    returned = call.rules["vjp"](*arrays)
    entries = returned if type(returned) is tuple else (returned,)
    if len(entries) == len(inputs) and (copy or len(inputs) == 1):
        gradients: list[Tensor | None] = [None]
        for entry, x, needed in zip(entries, arrays[2:], wanted, strict=True):
            if entry is None or not needed:
                gradients.append(None)
            elif type(entry) is np.ndarray and entry.shape == x.shape and entry.dtype.kind == "f":
                gradients.append(to_tensor(entry, output.dtype, CPU, copy))
            else:
                break
        else:
            return tuple(gradients)
    _bind_saved(call, (*inputs, output))
    return None, *call.read_gradients("vjp", returned, wanted)


class _Unpacked:
    """A node whose saved tensors were unpacked once, which is all that checkpointing allows."""

    def __init__(self, ctx: Any, call: RuleCall) -> None:
        self.saved_tensors, self.needs_input_grad = ctx.saved_tensors, ctx.needs_input_grad
        _bind_saved(call, self.saved_tensors)


def _bind(call: RuleCall, inputs: tuple[Tensor, ...], result: Any) -> list[Tensor]:
    call.bind(inputs, {})
    call.state = State()
    outputs = call.read_outputs(result)
    call.output_likes = [(t.shape, t.dtype, t.device) for t in outputs]
    return outputs


def _bind_saved(call: RuleCall, saved: tuple[Tensor, ...]) -> None:
    if call.output_paths is None:
        *inputs, output = saved
        call.bind(tuple(inputs), {})
        call.state, call.output_likes = State(), [(output.shape, output.dtype, output.device)]
        call.result, call.output_paths = Slot(0), [()]
