"""Recover a conductivity field from measured potentials, through a sparse solve.

    -div(σ grad u) = f on the unit square, u = 0 on its boundary

Usage: python conductivity.py [FIGURE.png]
"""

import sys

import matplotlib.pyplot as plt
import torch

from gradwright.bridge import spsolve

N = 32  # cells along each side
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)

# Finite volumes. Each face lies between two cells, or between a cell and the boundary.
cells = torch.arange(N * N).reshape(N, N)
first = torch.cat([cells[:-1].flatten(), cells[:, :-1].flatten()])
second = torch.cat([cells[1:].flatten(), cells[:, 1:].flatten()])
rim = torch.cat([cells[0], cells[-1], cells[:, 0], cells[:, -1]])
rows = torch.cat([first, second, first, second, rim])
columns = torch.cat([first, second, second, first, rim])

centres = (torch.arange(N) + 0.5) / N
y, x = (t.flatten() for t in torch.meshgrid(centres, centres, indexing="ij"))


def bump(x0, y0, width):
    return torch.exp(-((x - x0) ** 2 + (y - y0) ** 2) / (2 * width**2))


# Nine experiments, each with a source in another place, share one factorisation.
places = (0.2, 0.5, 0.8)
sources = torch.stack([bump(x0, y0, 0.05) for x0 in places for y0 in places], dim=1)
sensors = cells[1::2, 1::2].flatten()


def potentials(log_sigma):
    """Return what the sensors read, [sensors, experiments]."""
    sigma = log_sigma.exp()
    faces = 2 / (1 / sigma[first] + 1 / sigma[second])
    values = torch.cat([faces, faces, -faces, -faces, 2 * sigma[rim]])
    matrix = torch.sparse_coo_tensor(torch.stack([rows, columns]), values, check_invariants=True)
    return spsolve(matrix, sources)[sensors]


truth = 1.2 * bump(0.32, 0.62, 0.11) - bump(0.68, 0.35, 0.12)
measured = potentials(truth)
measured += 0.002 * measured.std() * torch.randn_like(measured)

estimate = torch.zeros(N * N, requires_grad=True)
optimizer = torch.optim.LBFGS([estimate], max_iter=150, line_search_fn="strong_wolfe")


def closure():
    optimizer.zero_grad()
    misfit = ((potentials(estimate) - measured) / measured.std()).square().sum()
    loss = misfit + 0.01 * (estimate[first] - estimate[second]).square().sum()
    loss.backward()
    return loss


optimizer.step(closure)
true, found = (field.detach().exp().reshape(N, N) for field in (truth, estimate))
print(f"largest relative error: {(found / true - 1).abs().max():.3f}")

figure, axes = plt.subplots(1, 3, figsize=(10, 2.9), layout="constrained")
same = {"vmin": true.min(), "vmax": true.max()}
panels = [
    ("true conductivity", true, same),
    ("recovered", found, same),
    ("relative error", found / true - 1, {"cmap": "RdBu_r", "vmin": -0.1, "vmax": 0.1}),
]
for axis, (title, field, colours) in zip(axes, panels, strict=True):
    figure.colorbar(axis.imshow(field, origin="lower", extent=(0, 1, 0, 1), **colours))
    axis.set(title=title, xticks=[], yticks=[])
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "conductivity.png", dpi=90)
