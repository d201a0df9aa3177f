"""Models and losses as people write them, on which speed is measured beside `workloads.py`."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from tests.workloads import mlp, transformer


class Job(NamedTuple):
    model: nn.Module
    losses: Callable


def _causal(family, batch, lengths, **sizes):
    """One loss for each sequence. Successive calls take turns through `lengths`."""
    import transformers

    config = getattr(transformers, f"{family}Config")(**sizes)
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    batches = [torch.randint(config.vocab_size, (batch, length)) for length in lengths]

    def losses():
        batches.append(tokens := batches.pop(0))
        scores = model(tokens, use_cache=False).logits[:, :-1].flatten(0, 1)
        by_token = F.cross_entropy(scores, tokens[:, 1:].flatten(), reduction="none")
        return by_token.view(batch, -1).mean(1)

    return Job(model, losses)


def _sizes(vocabulary, width, inner, layers, heads, shared_heads):
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
    sizes = dict(zip(names.split(), (vocabulary, width, inner, layers, heads), strict=True))
    return sizes | {"num_key_value_heads": shared_heads}


def decoder():
    return _causal("Llama", 16, [128], **_sizes(4000, 256, 704, 4, 8, 2), tie_word_embeddings=True)


def deep_decoder(lengths=(4,)):
    """So many ops, on such small tensors, that the host's work is all there is."""
    return _causal("Llama", 4, lengths, **_sizes(64, 32, 64, 24, 2, 2))


def experts():
    return _causal("Mixtral", 16, [64], **_sizes(2000, 128, 256, 2, 4, 2), num_local_experts=4)


def domains():
    """The sequences of one batch fall into four groups, and each group's mean is an objective."""
    (model, by_sequence), group = decoder(), torch.randperm(16) % 4
    return Job(model, lambda: [y[group == k].mean() for y in [by_sequence()] for k in range(4)])


def unequal_groups():
    """The means over 4, 6, 10 and 12 samples of `transformer` are the objectives."""
    plain = transformer()
    return Job(plain.model, lambda: [part.mean() for part in plain.losses().split([4, 6, 10, 12])])


def decayed():
    plain = mlp()

    def losses():
        return plain.losses() + 1e-4 * sum(p.square().sum() for p in plain.model.parameters())

    return Job(plain.model, losses)


def lstm():
    parts = [nn.Embedding(2000, 128), nn.LSTM(128, 256, 2, batch_first=True), nn.Linear(256, 10)]
    text, classes = torch.randint(2000, (32, 32)), torch.randint(10, (32,))

    def losses():
        states, _ = parts[1](parts[0](text))
        return F.cross_entropy(parts[2](states[:, -1]), classes, reduction="none")

    return Job(nn.ModuleList(parts), losses)


def _tanh_network(*widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def ragged(count=128):
    """Samples of different lengths, each with a forward call of its own."""
    model, sets = _tanh_network(64, 64, 1), [torch.randn(20 + k % 20, 64) for k in range(count)]
    return Job(model, lambda: torch.stack([model(points).square().mean() for points in sets]))


def two_batches(joined=False):
    """All outputs for two batches: a list of two matrices, or `joined` into one."""
    model, batches = _tanh_network(64, 256, 256, 10), torch.randn(96, 64).split(64)
    return Job(model, lambda: model(torch.cat(batches)) if joined else list(map(model, batches)))


class ManyTasks(nn.Module):
    """A head for each task, over a trunk whose BatchNorm is in training mode."""

    def __init__(self, tasks):
        super().__init__()
        self.trunk = nn.Sequential()
        for narrow, wide in pairwise([3, 32, 64, 128, 256]):
            self.trunk.extend([nn.Conv2d(narrow, wide, 3, 2, 1), nn.BatchNorm2d(wide), nn.ReLU()])
        self.trunk.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])
        self.heads = nn.ModuleList([nn.Linear(256, 1) for _ in range(tasks)])
        self.batch = torch.randn(32, 3, 64, 64), torch.randn(tasks, 32, 1)

    def forward(self):
        """Return the features and the losses."""
        features, targets = self.trunk(self.batch[0]), self.batch[1]
        pairs = zip(self.heads, targets, strict=True)
        return features, [F.mse_loss(head(features), target) for head, target in pairs]


def many_tasks():
    model = ManyTasks(24)
    return Job(model, lambda: model()[1])
