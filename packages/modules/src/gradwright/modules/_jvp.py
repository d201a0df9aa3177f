"""Forward-mode derivatives of a ruled call."""

from typing import Any

import torch
from torch import Tensor

from . import _nests
from ._backward import BackwardPass
from ._call import Call, Gradients, describe


def push_forward(call: Call, tensors: list[Any], tangents: Gradients) -> list[Tensor]:
    """Given a tangent or None per input of the node, return one per output."""
    given = {slot: t for slot, t in zip(call.edges, tangents, strict=True) if t is not None}
    zeros = [torch.zeros_like(tensors[slot]) for slot in call.outputs]
    if call.rule._has_jvp():
        positional = _nests.slots(call.args)
        explicit = _explicit(call, tensors, given, zeros)
        others = {slot: tangent for slot, tangent in given.items() if slot not in positional}
        return [
            a + b for a, b in zip(explicit, _transposed(call, tensors, others, zeros), strict=True)
        ]
    if call.rule.linear:
        return _transposed(call, tensors, given, zeros)
    raise RuntimeError(
        f"{describe(call.rule, call.layer)} has no forward-mode derivative; define `jvp`, or set "
        "`linear = True` if `backward` is linear in its cotangents"
    )


def _explicit(
    call: Call, tensors: list[Any], given: dict[int, Tensor], zeros: list[Tensor]
) -> list[Tensor]:
    table = {
        slot: given[slot] if slot in given else torch.zeros_like(tensors[slot])
        for slot in _nests.slots(call.args)
    }
    tangents = [_nests.fill(arg, table) if _nests.slots(arg) else None for arg in call.args]
    run = BackwardPass(call, tensors, [False] * len(call.edges))
    returned = run.invoke(lambda rule, tangents: rule.jvp(*tangents), tangents)
    returned = returned if isinstance(returned, (tuple, list)) else [returned]
    results = []
    for tangent, zero in zip(run.per_output(returned, "tangents"), zeros, strict=True):
        if tangent is not None and tangent.shape != zero.shape:
            raise RuntimeError(
                f"{run.culprit()} returned a tangent of shape {tuple(tangent.shape)} for an "
                f"output of shape {tuple(zero.shape)}"
            )
        results.append(zero if tangent is None else tangent.to(zero.dtype))
    return results


def _transposed(
    call: Call, tensors: list[Any], given: dict[int, Tensor], zeros: list[Tensor]
) -> list[Tensor]:
    """Where backward is g ↦ Jᵀg, its own VJP is t ↦ Jt."""
    if not given:
        return zeros
    reached: list[int] = []

    def backward(cotangents: list[Tensor]) -> list[Tensor]:
        run = BackwardPass(call, tensors, [slot in given for slot in call.edges])
        gradients = dict(zip(call.edges, run.run(cotangents), strict=True))
        reached.extend(slot for slot in given if gradients[slot] is not None)
        pulled = [g.to(given[slot].dtype) for slot in given if (g := gradients[slot]) is not None]
        return pulled or cotangents

    transpose = torch.func.vjp(backward, zeros)[1]
    return list(transpose([given[slot] for slot in reached])[0]) if reached else zeros
