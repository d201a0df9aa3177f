"""A language model trained as large ones are. Its costs are counted, by `tests/costs.py`."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

from gradwright import jacobian
from gradwright.jacobian.aggregation import ClippedMean, UPGrad
from tests.real_workloads import Job

BATCH = 8


def llama(layers=12, width=128, vocabulary=256, heads=4):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=heads,
    )
    return transformers.LlamaForCausalLM(config)


def per_token(model, tokens):
    scores = model(tokens, use_cache=False).logits[:, :-1].flatten(0, 1).float()
    return F.cross_entropy(scores, tokens[:, 1:].flatten(), reduction="none").view(len(tokens), -1)


def plain(length=128, **sizes):
    model = llama(**sizes)
    tokens = torch.randint(model.config.vocab_size, (BATCH, length))
    return Job(model, lambda: per_token(model, tokens).mean(1))


def checkpointed(**sizes):
    job = plain(**sizes)
    job.model.gradient_checkpointing_enable({"use_reentrant": False})
    return job


class Adapted(nn.Module):
    def __init__(self, frozen, rank=4):
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)

    def forward(self, x):
        return self.frozen(x) + self.up(self.down(x))


def lora(**sizes):
    """Checkpointed too, with adapters on the queries and the values."""
    job = checkpointed(**sizes)
    for layer in job.model.requires_grad_(False).model.layers:
        attention = layer.self_attn
        attention.q_proj, attention.v_proj = Adapted(attention.q_proj), Adapted(attention.v_proj)
    return job


def rewards(count=6, **sizes):
    """Each objective weights the sequences by advantages of its own."""
    job, advantages = plain(**sizes), torch.randn(count, BATCH)
    return Job(job.model, lambda: advantages @ job.losses() / BATCH)


def bfloat16(**sizes):
    job = plain(**sizes)
    return Job(job.model.bfloat16(), job.losses)


def autocast(**sizes):
    job = plain(**sizes)
    return Job(job.model, torch.autocast("cpu", torch.bfloat16)(job.losses))


WORKLOADS = {
    **{make.__name__: make for make in (plain, checkpointed, lora, rewards)},
    "many_rewards": functools.partial(rewards, 24),
    **{make.__name__: make for make in (bfloat16, autocast)},
}
STEPS = {
    "UPGrad": lambda losses: jacobian.aggregate_backward(losses, UPGrad()),
    "ClippedMean": lambda losses: jacobian.aggregate_backward(losses, ClippedMean(1.0)),
    "row_norms": jacobian.row_norms,
}
