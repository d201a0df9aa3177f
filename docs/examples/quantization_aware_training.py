"""2-bit weights on the handwritten digits: rounding after training, and training with it.

Usage: python quantization_aware_training.py [FIGURE]
"""

import sys

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

from gradwright.modules.rules import FakeQuantize

EPOCHS = 40

pixels, labels = load_digits(return_X_y=True)
split = train_test_split((pixels / 16).astype("float32"), labels, stratify=labels, random_state=0)
x_train, x_test, y_train, y_test = map(torch.as_tensor, split)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def quantize(model):
    """Give every weight matrix four levels, and a step size that can be learned."""
    for layer in model:
        if isinstance(layer, nn.Linear):
            register_parametrization(layer, "weight", FakeQuantize(bits=2).calibrate(layer.weight))
    return model


@torch.no_grad()
def accuracy(model):
    return 100 * (model(x_test).argmax(1) == y_test).float().mean().item()


def train(model):
    """Return the held-out accuracy after each epoch."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    history = []
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(x_train)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x_train[batch]), y_train[batch]).backward()
            optimizer.step()
        schedule.step()
        history.append(accuracy(model))
    return history


model = network()
full = train(model)
rounded = accuracy(quantize(model))
aware = train(quantize(network()))

print(f"float32: {full[-1]:.1f}%")
print(f"2 bits, rounded after training: {rounded:.1f}%")
print(f"2 bits, quantisation-aware: {aware[-1]:.1f}%")

figure, axes = plt.subplots(figsize=(6, 3.4), layout="constrained")
axes.plot(range(1, EPOCHS + 1), full, color="gray", label="float32")
axes.plot(range(1, EPOCHS + 1), aware, label="2 bits, quantisation-aware")
axes.axhline(rounded, color="tab:red", linestyle="--", label="2 bits, rounded after training")
axes.set(xlabel="epoch", ylabel="held-out accuracy (%)", title="Digits with 2-bit weights")
axes.legend(loc="lower right")
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "quantization_aware_training.png", dpi=100)
