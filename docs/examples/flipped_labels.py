"""Find wrong labels among scikit-learn's handwritten digits by their influence on trusted ones.

A step on a training example lowers a trusted example's loss by about the inner product of their
gradients. Summed over some checkpoints (TracIn), an example that harms the trusted ones is suspect.

Usage: python flipped_labels.py [figure.png]
"""

import sys

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn

from gradwright.jacobian import linearize

TRUSTED, FLIPPED, EPOCHS, EVERY = 200, 160, 40, 4


def suspicion(pixels, labels, trusted_pixels, trusted_labels):
    """Train a network, and return a score for each training example by each method."""
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)

    def losses(x, y):
        return nn.functional.cross_entropy(model(x), y, reduction="none")

    harm, self_influence, summed_loss = torch.zeros(3, len(labels))
    for epoch in range(1, EPOCHS + 1):
        for batch in torch.randperm(len(labels)).split(64):
            optimizer.zero_grad()
            losses(pixels[batch], labels[batch]).mean().backward()
            optimizer.step()
        if epoch % EVERY == 0:
            trusted = linearize(losses(trusted_pixels, trusted_labels))
            training = linearize(current := losses(pixels, labels))
            harm -= training.gramian(trusted).sum(1)  # from [1597, 200]
            self_influence += training.row_norms().square()
            summed_loss += current.detach()
    return {"harm to trusted": harm, "self-influence": self_influence, "loss": summed_loss}


def main(path="flipped_labels.png"):
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    trusted, training = torch.randperm(len(labels)).tensor_split([TRUSTED])
    pixels, noisy = pixels.float() / 16, labels[training]
    noisy[:FLIPPED] = (noisy[:FLIPPED] + torch.randint(1, 10, (FLIPPED,))) % 10

    figure, axis = plt.subplots(figsize=(6, 3.5), layout="constrained")
    for name, scores in suspicion(
        pixels[training], noisy, pixels[trusted], labels[trusted]
    ).items():
        found = (scores.argsort(descending=True) < FLIPPED).cumsum(0)
        print(f"{name}: {found[FLIPPED - 1]} of the {FLIPPED} most suspect are flipped")
        axis.plot(range(1, len(found) + 1), found, label=name)
    axis.plot([0, len(noisy)], [0, FLIPPED], ":", color="grey", label="chance")
    axis.set(xlabel="examples checked, most suspect first", ylabel="flipped labels found")
    axis.set(xlim=(0, 3 * FLIPPED), title=f"{FLIPPED} of {len(noisy)} labels are flipped")
    axis.legend()
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    main(*sys.argv[1:2])
