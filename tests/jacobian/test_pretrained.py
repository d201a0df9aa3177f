"""Published models from Hugging Face, in float64, against the loop."""

import pytest
import torch
import torch.nn.functional as F

from gradwright import jacobian
from tests.jacobian.reference import FAST, assert_near

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")


def text_batch():
    lengths = torch.tensor([[6], [4], [5]])
    return torch.randint(1000, 1020, (3, 6)), (torch.arange(6) < lengths).long()


def distilgpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokens, mask = text_batch()
    logits = model.double().train()(tokens, attention_mask=mask).logits
    losses = F.cross_entropy(logits[:, :-1].mT, tokens[:, 1:], reduction="none")
    return model, (losses * mask[:, 1:]).sum(1)


def distilbert():
    model = transformers.AutoModelForMaskedLM.from_pretrained("distilbert/distilbert-base-uncased")
    tokens, mask = text_batch()
    logits = model.double().train()(tokens, attention_mask=mask).logits
    return model, (F.cross_entropy(logits.mT, tokens, reduction="none") * mask).sum(1)


def resnet50():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    logits = model.double().eval()(torch.randn(3, 3, 64, 64).double()).logits
    return model, F.cross_entropy(logits, torch.arange(3), reduction="none")


@pytest.mark.parametrize("build", [distilgpt2, distilbert, resnet50])
def test_gramian_and_update_are_exact_and_fast(build):
    model, losses = build()
    params = list(model.parameters())
    rows = torch.stack(
        [
            torch.cat([g.flatten() for g in torch.autograd.grad(loss, params, retain_graph=True)])
            for loss in losses
        ]
    )
    assert {route.path for route in jacobian.explain(losses, model)} <= FAST
    assert_near(jacobian.gramian(losses), rows @ rows.T, 1e-10)
    weights = jacobian.aggregate_backward(losses, jacobian.aggregation.UPGrad())
    assert_near(torch.cat([param.grad.flatten() for param in params]), weights @ rows, 1e-10)
