"""A shorter way through the commonest call, where the cost of Python calls is most of the cost.

It covers positional CPU tensors of one precision and a NumPy `vjp`, under plain autograd. It is
only an optimisation: at the first thing that is not as expected it hands over to the general code.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy

from .. import _torch_private as private
from .._autograd.kernels import Primal
from .._autograd.node import differentiating, untraced
from .._data import trees
from .._data.arrays import CPU, likes_of, to_array, to_tensor, to_view
from .binding import BARE, BARE_PATHS
from .call import Call, State
from .results import read_gradients, read_outputs

_PLAIN = (np.dtype(np.float32), np.dtype(np.float64))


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


def run(call: Call, inputs: tuple[Tensor, ...]) -> Any:
    """Return the nested outputs of a call whose inputs `covers` accepted."""
    outputs = _apply(call, *inputs)
    return outputs if call.output_paths is None else trees.fill(call.result, outputs)


class QuickNode(torch.autograd.Function):
    """Has the operands and saved tensors of `Primal`, but binds its call only when it must."""

    @staticmethod
    def forward(node: Any, call: Call, *inputs: Tensor) -> Any:
        node.call, copy = call, call.copy
        result = call.quick_forward(map(to_array if copy else to_view, inputs))
        if isinstance(result, np.floating):
            result = np.asarray(result)
        if type(result) is np.ndarray and result.dtype in _PLAIN:
            dtype = inputs[0].dtype
            output = from_numpy(result.copy()) if copy else to_tensor(result, None, CPU, False)
            if call.reads_values and output.dtype is not dtype:  # a ctx's call keeps NumPy's dtype
                output = output.to(dtype)
            node.known = [t.shape for t in inputs], dtype, result.shape, output.dtype
            node.save_for_backward(*((*inputs, output) if call.reads_values else inputs))
            return output
        call.bind(inputs, {})
        outputs = read_outputs(call, result)
        call.output_likes = likes_of(outputs)
        node.set_materialize_grads(False)
        node.save_for_backward(*Primal(call).keep(inputs, outputs))
        return tuple(outputs)

    @staticmethod
    def backward(node: Any, *cotangents: Tensor) -> Any:
        return untraced(_backward, node, cotangents)


_apply = private.bare_apply(QuickNode)


def _backward(node: Any, cotangents: tuple[Tensor, ...]) -> Any:
    call, cotangent = node.call, cotangents[0]
    if call.output_paths is not None or differentiating() or private.is_legacy_batched(cotangent):
        _bind_late(node)
        return None, *Primal(call).pullback(node, cotangents)
    copy, wanted, shapes = call.copy, node.needs_input_grad[1:], node.known[0]
    returned = call.quick_vjp(node, to_array(cotangent, copy))
    bare = copy and type(returned) is np.ndarray and returned.dtype in _PLAIN
    if bare and [returned.shape] == shapes:
        return None, from_numpy(returned.copy())  # the engine casts it to the dtype of the input
    entries = returned if type(returned) is tuple else (returned,)
    if len(entries) == len(shapes) and (copy or len(shapes) == 1):
        gradients: list[Tensor | None] = [None]
        for entry, shape, needed in zip(entries, shapes, wanted, strict=True):
            if entry is None or not needed:
                gradients.append(None)
            elif type(entry) is np.ndarray and entry.shape == shape and entry.dtype in _PLAIN:
                own = from_numpy(entry.copy()) if copy else to_tensor(entry, None, CPU, False)
                gradients.append(own)
            else:
                break
        else:
            return tuple(gradients)
    _bind_late(node)
    return None, *read_gradients(call, call.vjp_name, returned, wanted)


def _bind_late(node: Any) -> None:
    """Complete the call's record without its saved tensors, which checkpointing gives only once."""
    call = node.call
    if not hasattr(call, "state"):
        call.state = State()
    if call.output_paths is None:
        shapes, dtype, *output = node.known
        call.arity, call.input_likes = len(shapes), [(shape, dtype, CPU) for shape in shapes]
        call.result, call.output_likes, call.output_paths = BARE, [(*output, CPU)], BARE_PATHS
