"""Forward-mode derivatives of a ruled call."""

from typing import Any

import torch
from torch import Tensor

from .._shared import nests
from .._state.templates import indices_in
from .backward import BackwardPass
from .call import Call, Gradients
from .gradients import per_output


def push_forward(call: Call, tensors: list[Any], tangents: Gradients) -> list[Tensor]:
    """Given a tangent or None per input of the node, return one per output."""
    given = {index: t for index, t in zip(call.edges, tangents, strict=True) if t is not None}
    zeros = [torch.zeros_like(tensors[index]) for index in call.outputs]
    if call.rule._has_jvp():
        positional = indices_in(call.args)
        explicit = _explicit(call, tensors, given, zeros)
        others = {index: tangent for index, tangent in given.items() if index not in positional}
        implied = _transposed(call, tensors, others, zeros)
        return [a + b for a, b in zip(explicit, implied, strict=True)]
    if call.rule.linear:
        return _transposed(call, tensors, given, zeros)
    raise RuntimeError(
        f"{call.culprit()} has no forward-mode derivative; define `jvp`, or set "
        "`linear = True` if `backward` is linear in its cotangents"
    )


def _explicit(
    call: Call, tensors: list[Any], given: dict[int, Tensor], zeros: list[Tensor]
) -> list[Tensor]:
    table = {
        index: given[index] if index in given else torch.zeros_like(tensors[index])
        for index in indices_in(call.args)
    }
    tangents = [nests.fill(arg, table) if indices_in(arg) else None for arg in call.args]
    run = BackwardPass(call, tensors, [False] * len(call.edges))
    returned = run.invoke(lambda rule, tangents: rule.jvp(*tangents), tangents)
    returned = returned if isinstance(returned, (tuple, list)) else [returned]
    results = []
    for tangent, zero in zip(per_output(call, returned, "tangents"), zeros, strict=True):
        if tangent is not None and tangent.shape != zero.shape:
            raise RuntimeError(
                f"{call.culprit()} returned a tangent of shape {tuple(tangent.shape)} for an "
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
        run = BackwardPass(call, tensors, [index in given for index in call.edges])
        gradients = dict(zip(call.edges, run.run(cotangents), strict=True))
        reached.extend(index for index in given if gradients[index] is not None)
        pulled = [
            g.to(given[index].dtype) for index in given if (g := gradients[index]) is not None
        ]
        return pulled or cotangents

    transpose = torch.func.vjp(backward, zeros)[1]
    return list(transpose([given[index] for index in reached])[0]) if reached else zeros
