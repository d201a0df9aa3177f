"""The four float32 classifiers, with one loss per sample, on which speed is measured."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import nn

CLASSES = 10


class Workload(NamedTuple):
    model: nn.Module
    inputs: torch.Tensor
    labels: torch.Tensor

    def losses(self):
        return nn.functional.cross_entropy(self.model(self.inputs), self.labels, reduction="none")


class MeanOverTokens(nn.Module):
    def forward(self, hidden):
        return hidden.mean(1)


def _classifier(layers, inputs):
    return Workload(nn.Sequential(*layers), inputs, torch.randint(CLASSES, (len(inputs),)))


def _dense(widths, activation):
    layers = []
    for fan_in, fan_out in pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out), activation()]
    return layers[:-1]


def mlp(batch=64):
    return _classifier(_dense([784, 1024, 1024, CLASSES], nn.ReLU), torch.randn(batch, 784))


def grouped_cnn(batch=32):
    layers = [nn.Conv2d(3, 32, 3), nn.ELU()]
    for channels, pool in ((32, 2), (64, 3)):
        layers += [nn.Conv2d(channels, 64, 3, groups=channels), nn.MaxPool2d(pool), nn.ELU()]
    layers += [nn.Flatten(), *_dense([1024, 128, CLASSES], nn.ELU)]
    return _classifier(layers, torch.randn(batch, 3, 32, 32))


def convnet(batch=32):
    layers = []
    for fan_in, fan_out in pairwise([3, 32, 64, 128, 256]):
        layers += [nn.Conv2d(fan_in, fan_out, 3, padding=1), nn.GroupNorm(8, fan_out)]
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Flatten(), *_dense([1024, 512, CLASSES], nn.ReLU)]
    return _classifier(layers, torch.randn(batch, 3, 32, 32))


def transformer(batch=32):
    layers = [nn.Embedding(2000, 256)]
    for _ in range(2):
        layers.append(nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True))
    layers += [MeanOverTokens(), nn.Linear(256, CLASSES)]
    return _classifier(layers, torch.randint(2000, (batch, 32)))


WORKLOADS = {build.__name__: build for build in (mlp, grouped_cnn, convnet, transformer)}
