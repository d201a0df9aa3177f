"""`forward_laplacian` against backward passes, on torch's own database of ops."""

import pytest
import torch

from gradwright import safe
from gradwright.safe._shared.nests import leaves

# Their result is sparse, or their backward cannot be differentiated by itself.
TAKE_WHOLE_PASSES = {"to_sparse", "linalg.eig", "nn.functional.embedding_bag"}


def field(function, point, rates):
    """A function of coordinates that is at the sample at 0, where each element moves with two."""

    def f(x):
        torch.manual_seed(0)
        x, operands = x[0] * rates, []
        for at in point:
            a, b = (x[torch.randint(len(x), at.shape)] for _ in range(2))
            operands.append(at + (a + a * b + b * b) * torch.rand_like(at))
        results = [y for y in leaves(function(*operands)) if getattr(y, "requires_grad", False)]
        results = [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results]
        return sum((y.to_dense() * torch.rand(y.shape, dtype=x.dtype)).sum() for y in results)[None]

    return f


def by_backward_passes(f, x):
    y = f(x := x.clone().requires_grad_())
    return y, safe.jacobian(y, x), safe.laplacian(y, x)


def with_gradient(results, rates):
    (gradient,) = safe.grad(results[2].sum() + results[1].sum(), rates)
    return *results, torch.zeros_like(rates) if gradient is None else gradient


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("width", "count"), [(3, 8), (12, 5)], ids=["dense", "sparse"])
def test_every_op_agrees_with_backward_passes_and_costs_only_itself(width, count, backward_passes):
    from tests.shared import opinfo  # Importing the database takes seconds.

    x = torch.zeros(1, width, dtype=torch.float64)
    rates = torch.rand(width, dtype=x.dtype).requires_grad_()
    wrong, whole, compared = [], set(), 0
    for name in opinfo.OPS.keys() - {"bfloat16", "half", "float", "cfloat", "chalf"}:
        for description, *sample in opinfo.cases(name, count):
            f = field(*sample, rates)
            try:
                wanted = with_gradient(by_backward_passes(f, x), rates)
            except (RuntimeError, TypeError):
                continue
            if not all(t.isfinite().all() for t in wanted):
                continue
            backward_passes.clear()
            compared += 1
            try:
                found = with_gradient(safe.forward_laplacian(f, x), rates)
                torch.testing.assert_close(found, wanted, rtol=1e-6, atol=1e-6)
            except Exception as error:
                wrong.append(f"{name}: {description}: {error!r}")
            whole |= {name} if backward_passes else set()
    assert not wrong, "\n".join([*wrong, str(sorted(whole))])
    assert compared > 1500
    assert whole <= TAKE_WHOLE_PASSES
