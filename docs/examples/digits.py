"""Classify handwritten digits with all five packages.

The network holds a quantiser with a straight-through gradient (modules) and an activation from
SciPy (bridge). It is trained by Jacobian descent on per-sample losses (jacobian). Its input
gradients are then taken twice, in Python (safe) and from C++ (engine).

Usage: python digits.py [FIGURE.png]
"""

import copy
import statistics
import sys
import time

import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy import special
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from gradwright import bridge, engine, jacobian, modules, safe

EPOCHS, BATCH = 20, 32


@bridge.numpy_op
def erf(x):
    return special.erf(x)


@erf.defvjp
def erf_vjp(cotangent, output, x):
    return cotangent * np.exp(-(x**2)) * (2 / np.sqrt(np.pi))


class Erf(nn.Module):
    def forward(self, x):
        return erf(x)


class Quantize(nn.Module, modules.BackwardModule):
    """Rounds [-1, 1] to 15 levels, and passes the gradient straight through."""

    def forward(self, x):
        return (7 * x).round() / 7

    def backward(self, grad_output):
        return grad_output


def upgrad(losses):
    jacobian.aggregate_backward(losses, jacobian.aggregation.UPGrad())


def sgd(losses):
    losses.mean().backward()


def timed_step(model, optimizer, backward, images, labels):
    start = time.perf_counter()
    optimizer.zero_grad()
    backward(nn.functional.cross_entropy(model(images), labels, reduction="none"))
    optimizer.step()
    return time.perf_counter() - start


def train(train_set, test_set):
    """Train one network by UPGrad and a copy by SGD, on the same batches."""
    first = nn.Sequential(nn.Linear(64, 256), Erf(), Quantize(), nn.Linear(256, 10))
    models = {upgrad: first, sgd: copy.deepcopy(first)}
    optimizers = {method: torch.optim.SGD(m.parameters(), lr=0.2) for method, m in models.items()}
    seconds, accuracy = {upgrad: [], sgd: []}, {upgrad: [], sgd: []}

    for epoch in range(1, EPOCHS + 1):
        for batch in torch.randperm(len(train_set[0])).split(BATCH):
            images, labels = (tensor[batch] for tensor in train_set)
            for method, model in models.items():
                seconds[method].append(
                    timed_step(model, optimizers[method], method, images, labels)
                )
        for method, model in models.items():
            with torch.no_grad():
                correct = model(test_set[0]).argmax(1) == test_set[1]
            accuracy[method].append(100 * correct.float().mean().item())
        print(f"epoch {epoch:2}/{EPOCHS}: {accuracy[upgrad][-1]:.1f}%", flush=True)

    ours, plain = (1e3 * statistics.median(seconds[method]) for method in (upgrad, sgd))
    print(f"Held-out accuracy: {accuracy[upgrad][-1]:.1f}% (SGD: {accuracy[sgd][-1]:.1f}%)")
    print(f"A step takes {ours:.1f} ms, {ours / plain:.1f} times SGD's {plain:.1f} ms.")
    print("On a network this small, most of that is fixed overhead.")
    return models[upgrad], accuracy


def input_gradients(model, images, labels):
    images = engine.make_independent(images)
    score = model(images).gather(1, labels[:, None]).sum()
    (gradients,) = safe.grad(score, images, create_graph=False, strict=True)
    torch.testing.assert_close(engine.grad(score, [images]), [gradients])
    print(f"The engine's {engine.backend()} back end confirms the input gradients.")
    return gradients


def plot(path, accuracy, images, gradients):
    figure = plt.figure(figsize=(10, 3), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=[2, 3])
    curves = left.subplots()
    for method, label in ((upgrad, "UPGrad"), (sgd, "SGD")):
        curves.plot(range(1, EPOCHS + 1), accuracy[method], label=label)
    curves.set(xlabel="epoch", ylabel="held-out accuracy (%)", xticks=range(0, EPOCHS + 1, 5))
    curves.legend()
    right.suptitle("Held-out digits, and the gradient of their score (red raises it)")
    limit = gradients.abs().max()
    for column, image, gradient in zip(right.subplots(2, 5).T, images, gradients, strict=True):
        column[0].imshow(image.view(8, 8), cmap="gray_r")
        column[1].imshow(gradient.view(8, 8), cmap="RdBu_r", vmin=-limit, vmax=limit)
        for axes in column:
            axes.set(xticks=[], yticks=[])
    figure.savefig(path, dpi=90)
    print(f"Saved {path}")


def main(path="digits.png"):
    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    parts = train_test_split(np.float32(pixels / 16), digits, stratify=digits, random_state=0)
    train_images, test_images, train_labels, test_labels = map(torch.from_numpy, parts)

    model, accuracy = train((train_images, train_labels), (test_images, test_labels))
    gradients = input_gradients(model, test_images[:5], test_labels[:5])
    plot(path, accuracy, test_images[:5], gradients)


if __name__ == "__main__":
    main(*sys.argv[1:])
