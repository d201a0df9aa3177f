"""Compare each order of derivative with finite differences of the order below it."""

import torch
from torch.utils._pytree import tree_leaves

STEPS = (1e-5, 1e-7)  # A kink near the point spoils the first, and rounding the second.


def torch_gradients(y, inputs):
    if not y.requires_grad:
        return [None] * len(inputs)
    return torch.autograd.grad(y, inputs, create_graph=True, allow_unused=True)


def _dense(tensor):
    tensor = tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _random_like(tensor, generator):
    return torch.randn(tensor.shape, dtype=tensor.dtype, generator=generator).to(tensor.device)


def _slopes(function, point, directions, methods):
    """A scalar made from `function(*point)`, then its slope along each direction in turn."""
    inputs = [x.detach().requires_grad_() for x in point]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        outputs = tree_leaves(function(*inputs))
    generator = torch.Generator().manual_seed(1)
    outputs = [_dense(y) for y in outputs if torch.is_tensor(y) and y.requires_grad]
    # The sine makes the op's cotangent depend on its input, as it does inside a network.
    terms = [(y.atan() + _random_like(y, generator)).sin().sum() for y in outputs]
    slopes = [sum(terms, torch.zeros(()))]
    for direction, gradients in zip(directions, methods, strict=False):
        pairs = zip(gradients(slopes[-1], inputs), direction, strict=True)
        terms = [(_dense(g) * _dense(v)).sum() for g, v in pairs if g is not None]
        slopes.append(sum(terms, torch.zeros(())))
    return [slope.item() for slope in slopes]


def first_wrong_order(function, point, highest, gradients=torch_gradients, others=None):
    """The lowest order at which `gradients(y, inputs)` is wrong for `function`; None if none is.

    `others` maps the index of a pass, from 0, to another function that is to take it.
    """
    methods = [(others or {}).get(i, gradients) for i in range(highest)]
    generator = torch.Generator().manual_seed(2)
    directions = [[_random_like(x, generator) for x in point] for _ in range(highest)]
    for order in range(1, highest + 1):
        found = _slopes(function, point, directions[:order], methods)[-1]

        def below(step, order=order):
            moved = [x + step * v for x, v in zip(point, directions[order - 1], strict=True)]
            return _slopes(function, moved, directions[: order - 1], methods)[-1]

        estimates = ((below(step) - below(-step)) / (2 * step) for step in STEPS)
        if not any(abs(found - e) <= 1e-5 * max(abs(e), 1) for e in estimates):
            return order
    return None
