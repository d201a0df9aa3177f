"""Products of matrices, determinants and linear systems."""

from functools import partial

import torch
from torch import Tensor

from ...._shared.graph import op_name
from ...._shared.ops.table import OPS
from ..jet import Jet, NotCoveredError, added, aligned, inner, reshaped, summed, varying, widened
from ..step import Step, rule
from .pointwise import chained, scaled

_MATRIX = (-2, -1)


def _times(jet: Jet, matrix: Tensor) -> Jet:
    """The jet of a product with a constant on the right."""
    slots = len(jet.slopes)
    if varying(jet, [-1]) and 64 * slots <= jet.shape[-1] <= 2 * jet.width // slots:
        # Each element has coordinates of its own, as in a first layer: widening would give zeros.
        terms = jet.moved(lambda t: t[..., None]).map(lambda t: t * matrix.unsqueeze(-3))
        return summed(terms, [-2]).moved(lambda t: t.squeeze(-2))
    return widened(jet, [-1]).map(lambda t: t @ matrix)


def _product(step: Step, a: Jet | None, b: Jet | None, left: str, right: str) -> Jet | None:
    def operand(name: str) -> Tensor:
        value: Tensor = step.saved(name)
        return value[:, None] if name == "vec" else value

    if b is None:
        return a and _times(a, operand(right))
    if a is None:
        return widened(b, [-2]).map(operand(left).matmul)
    a, b = aligned(widened(a, _MATRIX), widened(b, _MATRIX))
    product = added(_times(a, operand(right)), b.map(operand(left).matmul))
    return product.curved(2 * (a.slopes @ b.slopes).sum(0))


@rule("mm bmm")
def _mm(step: Step) -> Jet | None:
    return _product(step, step.jets[0], step.jets[1], "self", "mat2")


@rule("mv")
def _mv(step: Step) -> Jet | None:
    matrix, vector = step.jets
    product = _product(step, matrix, vector and reshaped(vector, [*vector.shape, 1]), "self", "vec")
    return product and reshaped(product, step.shape)


@rule("addmm baddbmm")
def _addmm(step: Step) -> Jet:
    names = ("mat1", "mat2") if op_name(step.node) == "addmm" else ("batch1", "batch2")
    product = _product(step, step.jets[1], step.jets[2], *names)
    return added(scaled(step.jets[0], step.saved("beta")), scaled(product, step.saved("alpha")))


@rule("convolution")
def _convolution(step: Step) -> Jet:
    names = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
    jet, weight, options = step.jet, step.saved("weight"), list(map(step.saved, names))

    def convolve(t: Tensor) -> Tensor:
        flat = torch.convolution(t.flatten(0, -jet.ndim), weight, None, *options)
        return flat.reshape(*t.shape[: 1 - jet.ndim], *flat.shape[1:])

    return widened(jet, range(1 - jet.ndim, 0)).map(convolve)


def _log_determinant(step: Step) -> Jet:
    inverse = torch.linalg.inv_ex(step.saved("A")).inverse
    relative = widened(step.jet, _MATRIX).map(inverse.matmul)
    trace = relative.map(lambda t: t.diagonal(0, *_MATRIX).sum(-1)[..., None, None])
    square = inner(relative.slopes, relative.slopes.mT).sum(_MATRIX, keepdim=True)
    return reshaped(trace.curved(-square), step.shape)


@rule("linalg_slogdet")
def _slogdet(step: Step) -> list[Jet | None]:
    log = _log_determinant(step)
    if not log.slopes.is_complex():
        return [None, log]
    sign = step.saved("sign")
    return [chained(log.map(lambda t: 1j * t.imag), sign, sign), log.map(torch.real)]


@rule("linalg_det")
def _det(step: Step) -> Jet:
    if OPS["LinalgDetBackward0"].where(step.saved):  # The inverse is too large to be of use.
        raise NotCoveredError
    return chained(_log_determinant(step), step.saved("result"), step.saved("result"))


def _solution(inverse: Tensor, x: Tensor, a: Jet | None, b: Jet | None) -> Jet:
    """The jet of the `x` with `a @ x = b`."""
    if a is None:
        assert b is not None
        return widened(b.lifted(x.ndim), [-2]).map(inverse.matmul)
    a = widened(a.lifted(x.ndim), _MATRIX)
    if b is not None:
        a, b = aligned(a, widened(b, _MATRIX))
    result = added(b, a.map(lambda t: t @ -x)).map(inverse.matmul)
    return result.curved(-2 * inverse @ (a.slopes @ result.slopes).sum(0))


@rule("linalg_inv_ex")
def _inv(step: Step) -> Jet:
    return _solution(step.saved("inverse"), step.saved("inverse"), step.jet, None)


@rule("linalg_solve_ex")
def _solve(step: Step) -> Jet:
    if not step.saved("left"):
        raise NotCoveredError
    (a, b), matrix, x = step.jets, step.saved("A"), step.saved("result")
    if x.ndim < matrix.ndim:  # One vector for each matrix.
        x, b = x[..., None], b and b.moved(partial(torch.unsqueeze, dim=-1))
    return reshaped(_solution(torch.linalg.inv_ex(matrix).inverse, x, a, b), step.shape)
