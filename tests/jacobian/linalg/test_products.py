"""The choice of a library for large products."""

import pytest
import torch
from torch import nn

from gradwright.jacobian._linalg import products
from tests.jacobian.reference import assert_exact, per_sample


@pytest.mark.parametrize(("tokens", "is_taken"), [(16, True), (15, False)])
def test_large_regular_products_go_to_onednn_on_amd(tokens, is_taken, monkeypatch):
    calls, linear = [], products.private.onednn_linear()
    if linear is None:
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(products, "_is_amd", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    counted = lambda a, b: calls.append(a is not b) or linear(a, b)  # noqa: E731
    monkeypatch.setattr(products.private, "onednn_linear", lambda: counted)
    layer = nn.Linear(512, 384)
    losses = per_sample(layer(torch.randn(15, tokens, 512)))
    assert assert_exact(losses, [layer.weight], 1e-5) == {"factors"}
    assert any(calls) == is_taken
