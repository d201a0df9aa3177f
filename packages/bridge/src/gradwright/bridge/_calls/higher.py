"""Derivatives of higher orders, by autograd through a rule."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._autograd.kernels import Request
from .._autograd.passes import gradients, recorded
from .._data.arrays import Group
from .._data.vectors import inner

# (inputs, cotangents, tangents) -> ⟨cotangents, J·tangents⟩, as a differentiable scalar
Form = Callable[[Sequence[Tensor], Group, Group], Tensor]


def by_autograd(
    at: Sequence[Tensor], outputs: Sequence[Tensor], request: Request, form: Form
) -> Group:
    """Return a derivative of any order, by differentiating a first-order form."""
    first, *rest = [[d if d is None else d.detach() for d in ds] for ds in request.directions]
    reverse = request.cotangents is not None

    def differentiate() -> Group:
        inputs = [
            x.detach().requires_grad_(
                (reverse and request.wanted[i]) or any(d[i] is not None for d in rest)
            )
            for i, x in enumerate(at)
        ]
        if request.cotangents is not None:
            cotangents = [v if v is None else v.detach() for v in request.cotangents]
        else:  # the form is linear in them, so their value does not matter
            cotangents = [
                torch.ones_like(y).requires_grad_() if wanted else None
                for y, wanted in zip(outputs, request.wanted, strict=True)
            ]
        scalar = form(inputs, cotangents, first)
        for direction in rest:
            wanted = [d is not None for d in direction]
            scalar = inner(gradients(scalar, inputs, wanted, create_graph=True), direction)
        return gradients(scalar, inputs if reverse else cotangents, request.wanted, False)

    return recorded(differentiate)
