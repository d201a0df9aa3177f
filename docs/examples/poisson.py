"""Solve a 2-D Poisson problem with a physics-informed network.

    -Δu = f on the unit square, u = 0 on its boundary

Usage: python poisson.py [figure.png]
"""

import sys

import matplotlib.pyplot as plt
import torch
from torch import nn

from gradwright import safe


def exact(points):
    return torch.sin(torch.pi * points[:, 0]) * torch.sin(2 * torch.pi * points[:, 1])


def source(points):
    return 5 * torch.pi**2 * exact(points)


class Solution(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
        )

    def forward(self, points):
        # The first factor is zero on the boundary, so the boundary condition holds exactly.
        return 16 * (points * (1 - points)).prod(1) * self.net(2 * points - 1).squeeze(1)


def train(model, points):
    target = source(points).detach()
    optimizer = torch.optim.LBFGS(
        model.parameters(), max_iter=100, history_size=50, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        loss = (safe.laplacian(model(points), points) + target).square().mean()
        loss.backward()
        return loss

    for stage in range(1, 6):
        optimizer.step(closure)
        print(f"iteration {100 * stage}: mean squared residual {closure().item():.2e}")


def plot(predicted, expected, path):
    figure, axes = plt.subplots(1, 3, figsize=(10, 2.9), layout="constrained")
    panels = {"network": predicted, "exact": expected, "network − exact": predicted - expected}
    for axis, (title, values) in zip(axes, panels.items(), strict=True):
        limit = values.abs().max()
        image = axis.imshow(
            values.T, origin="lower", extent=(0, 1, 0, 1), cmap="RdBu_r", vmin=-limit, vmax=limit
        )
        axis.set(title=title, xlabel="x", ylabel="y")
        figure.colorbar(image)
    figure.savefig(path, dpi=80)


def main(path="poisson.png"):
    torch.manual_seed(0)
    model = Solution().double()
    points = torch.quasirandom.SobolEngine(2, scramble=True).draw(512).double().requires_grad_()
    safe.check_pointwise(model(points), points)
    train(model, points)

    ticks = torch.linspace(0, 1, 101, dtype=torch.float64)
    grid = torch.cartesian_prod(ticks, ticks)
    with torch.no_grad():
        predicted, expected = model(grid).view(101, 101), exact(grid).view(101, 101)
    print(f"relative L2 error: {(predicted - expected).norm() / expected.norm():.1e}")
    plot(predicted, expected, path)


if __name__ == "__main__":
    main(*sys.argv[1:2])
