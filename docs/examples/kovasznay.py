"""Solve Kovasznay flow, a steady solution of the Navier-Stokes equations, with a neural network.

    (u · ∇) u + ∇p = Δu / Re and ∇ · u = 0 on [-0.5, 1] × [-0.5, 1.5], given on the boundary

Usage: python kovasznay.py [figure.png]
"""

import math
import sys
import time

import matplotlib.pyplot as plt
import torch
from torch import nn

from gradwright import safe

REYNOLDS = 20
DECAY = REYNOLDS / 2 - math.sqrt(REYNOLDS**2 / 4 + 4 * math.pi**2)
CORNER, SIZE = torch.tensor([-0.5, -0.5]), torch.tensor([1.5, 2.0])


def exact(points):
    """The velocity (u, v) and the pressure p, `[N, 3]`."""
    wake, angle = (DECAY * points[:, 0]).exp(), 2 * math.pi * points[:, 1]
    u, v = 1 - wake * angle.cos(), DECAY / (2 * math.pi) * wake * angle.sin()
    return torch.stack([u, v, (1 - wake**2) / 2], 1)


def nested_autograd(model, points):
    """What `safe.forward_laplacian` replaces: a backward pass for each derivative."""

    def gradient(values):
        return torch.autograd.grad(values.sum(), points, create_graph=True)[0]

    points = points.detach().requires_grad_()
    fields = model(points)
    slopes = [gradient(field) for field in fields.unbind(1)]
    # The pressure's Laplacian is not needed.
    laplacians = [sum(gradient(s[:, i])[:, i] for i in range(2)) for s in slopes[:2]]
    return fields, torch.stack(slopes, 1), torch.stack(laplacians, 1)


def loss_of(model, inside, boundary, derivatives=safe.forward_laplacian):
    fields, slopes, laplacians = derivatives(model, inside)
    transport = (slopes[:, :2] * fields[:, None, :2]).sum(2)
    momentum = transport + slopes[:, 2] - laplacians[:, :2] / REYNOLDS
    mass = slopes[:, 0, 0] + slopes[:, 1, 1]
    misfit = model(boundary) - exact(boundary)
    return momentum.square().mean() + mass.square().mean() + 5 * misfit.square().mean()


def train(model, inside, boundary):
    optimizer = torch.optim.LBFGS(
        model.parameters(), max_iter=300, history_size=50, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        loss = loss_of(model, inside, boundary)
        loss.backward()
        return loss

    for stage in range(1, 5):
        optimizer.step(closure)
        print(f"iteration {300 * stage}: loss {closure().item():.2e}")


def compare_times(model, inside, boundary):
    times = {safe.forward_laplacian: [], nested_autograd: []}
    for _ in range(30):
        for derivatives, samples in times.items():
            start = time.process_time()
            loss_of(model, inside, boundary, derivatives).backward()
            samples.append(time.process_time() - start)
    for derivatives, samples in times.items():
        print(f"loss and gradient with {derivatives.__name__}: {min(samples) * 1e3:.1f} ms")


def plot(grid, predicted, expected, path):
    figure, axes = plt.subplots(1, 3, figsize=(10, 3.6), layout="constrained")
    x, y = grid.permute(2, 1, 0).numpy()
    panels = {"network: speed": predicted, "exact: speed": expected}
    panels["size of the velocity's error"] = predicted - expected
    for i, (axis, (title, fields)) in enumerate(zip(axes, panels.items(), strict=True)):
        u, v, _ = fields.permute(2, 1, 0)
        image = axis.pcolormesh(x, y, u.hypot(v), cmap="Blues" if i < 2 else "Reds", vmin=0)
        if i < 2:
            axis.streamplot(x, y, u.numpy(), v.numpy(), color="0.2", linewidth=0.5, density=0.8)
        axis.set(title=title, xlabel="x", ylabel="y", xlim=(-0.5, 1), ylim=(-0.5, 1.5))
        figure.colorbar(image)
    figure.savefig(path, dpi=80)


def main(path="kovasznay.png"):
    torch.manual_seed(0)
    layers = [layer for size in (2, 32, 32) for layer in (nn.Linear(size, 32), nn.Tanh())]
    model = nn.Sequential(*layers, nn.Linear(32, 3)).double()
    with torch.no_grad():
        model[0].weight *= 3  # The flow has two periods across the domain.
    inside = CORNER + SIZE * torch.quasirandom.SobolEngine(2, scramble=True).draw(512).double()
    ticks = torch.linspace(0, 1, 61, dtype=torch.float64)
    square = torch.cartesian_prod(ticks, ticks)
    grid = CORNER + SIZE * square
    boundary = grid[((square == 0) | (square == 1)).any(1)]
    train(model, inside, boundary)

    with torch.no_grad():
        predicted, expected = model(grid), exact(grid)
    print(f"relative L2 error: {(predicted - expected).norm() / expected.norm():.1e}")
    compare_times(model, inside, boundary)
    plot(*(t.view(61, 61, -1) for t in (grid, predicted, expected)), path)


if __name__ == "__main__":
    main(*sys.argv[1:2])
