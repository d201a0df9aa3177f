"""Train one network on two tasks of unlike scale, with four ways to combine their gradients.

The data are scikit-learn's 8 x 8 handwritten digits. From the top five rows of pixels, the network
names the digit (cross-entropy, at most about 2) and draws the other three rows (squared error in
the data's grey levels of 0 to 16, about 20). Nothing is tuned for any of the methods.

Usage: python two_tasks.py [figure.png]
"""

import sys

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn

from gradwright.jacobian import jac_to_grad, mtl_backward
from gradwright.jacobian.aggregation import MGDA, ConFIG, Sum, UPGrad

METHODS = {"Sum": Sum, "UPGrad": UPGrad, "MGDA": MGDA, "ConFIG": ConFIG}
METRICS = ["digits misread (%)", "pixel error (RMS, grey levels)"]
SEEDS, STEPS, EVERY, TRAINING = 4, 200, 10, 1300


def train(aggregator, pixels, digits, seed):
    """Return both test metrics after every few steps, `[STEPS / EVERY, 2]`."""
    torch.manual_seed(seed)
    seen, hidden = pixels[:, :40] / 16, pixels[:, 40:]
    training, test = torch.randperm(len(pixels)).tensor_split([TRAINING])
    trunk = nn.Sequential(nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 16))
    reader, painter = nn.Linear(16, 10), nn.Linear(16, 24)
    optimizer = torch.optim.Adam(nn.ModuleList([trunk, reader, painter]).parameters(), lr=0.01)

    history = []
    for step in range(1, STEPS + 1):
        batch = training[torch.randint(TRAINING, (64,))]
        features = trunk(seen[batch])
        losses = [
            nn.functional.cross_entropy(reader(features), digits[batch]),
            nn.functional.mse_loss(painter(features), hidden[batch]),
        ]
        optimizer.zero_grad()
        mtl_backward(losses, features=features)
        jac_to_grad(trunk.parameters(), aggregator)
        optimizer.step()

        if step % EVERY == 0:
            with torch.no_grad():
                features = trunk(seen[test])
                misread = (reader(features).argmax(1) != digits[test]).float().mean()
                error = nn.functional.mse_loss(painter(features), hidden[test]).sqrt()
            history.append([100 * misread.item(), error.item()])
    return torch.tensor(history)


def plot(results, path):
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.3), layout="constrained")
    steps = range(EVERY, STEPS + 1, EVERY)
    for metric, axis in enumerate(axes):
        for name, runs in results.items():
            curves = runs[:, :, metric]
            axis.plot(steps, curves.mean(0), label=name)
            axis.fill_between(steps, curves.amin(0), curves.amax(0), alpha=0.15)
        axis.set(xlabel="step", ylabel=METRICS[metric])
    axes[0].legend()
    figure.suptitle(f"Test error: mean and range of {SEEDS} seeds")
    figure.savefig(path, dpi=80)


def main(path="two_tasks.png"):
    pixels, digits = load_digits(return_X_y=True)
    pixels, digits = torch.tensor(pixels, dtype=torch.float32), torch.tensor(digits)
    results = {}
    for name, method in METHODS.items():
        results[name] = torch.stack([train(method(), pixels, digits, s) for s in range(SEEDS)])
        spread, mean = torch.std_mean(results[name][:, -1], dim=0)
        print(
            f"{name}: {mean[0]:.1f} ± {spread[0]:.1f} % misread, "
            f"pixel error {mean[1]:.2f} ± {spread[1]:.2f}"
        )
    plot(results, path)


if __name__ == "__main__":
    main(*sys.argv[1:2])
