"""Find the ground state of helium by variational Monte Carlo.

Walkers sample |ψ|². The mean of their local energy Hψ / ψ is an upper bound on the exact energy,
and training lowers it. The local energy needs the Laplacian of log ψ by all six coordinates.

Usage: python helium.py [figure.png]
"""

import sys

import matplotlib.pyplot as plt
import torch
from torch import nn

from gradwright import safe

EXACT = -2.9037  # hartree


def distances(x):
    """Of each electron from the nucleus, `[N, 2]`, and of one from the other, `[N, 1]`."""
    electrons = x.view(-1, 2, 3)
    return electrons.norm(dim=2), (electrons[:, 0] - electrons[:, 1]).norm(dim=1, keepdim=True)


class LogWavefunction(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 1))

    def forward(self, x):
        radii, apart = distances(x)
        # These terms cancel the potential's poles, and the network, flat there, leaves that alone.
        cusps = 0.5 * apart / (1 + apart) - 2 * radii.sum(1, keepdim=True)
        radii, apart = (r * r / (1 + r) for r in (radii, apart))
        # The electrons have opposite spins, so ψ is the same if they change places.
        learned = sum(self.net(torch.cat([r, apart], 1)) for r in (radii, radii.flip(1)))
        return (cusps + learned).squeeze(1)


@torch.no_grad()
def local_energy(model, x):
    _, slopes, laplacian = safe.forward_laplacian(model, x)
    radii, apart = distances(x)
    return -0.5 * (laplacian + slopes.square().sum(1)) - (2 / radii).sum(1) + 1 / apart[:, 0]


@torch.no_grad()
def walk(model, x, steps=10):
    """Metropolis steps."""
    log_psi = model(x)
    for _ in range(steps):
        proposed = x + 0.3 * torch.randn_like(x)
        new = model(proposed)
        accepted = torch.rand_like(new).log() < 2 * (new - log_psi)
        x, log_psi = proposed.where(accepted[:, None], x), new.where(accepted, log_psi)
    return x


def plot(history, path):
    figure, axis = plt.subplots(figsize=(6, 3), layout="constrained")
    axis.plot(history, linewidth=0.8, label="mean over the walkers")
    axis.axhline(EXACT, color="black", linestyle="--", label="exact")
    axis.set(xlabel="step", ylabel="energy (hartree)", ylim=(-2.93, -2.8))
    axis.legend()
    figure.savefig(path, dpi=80)


def main(path="helium.png"):
    torch.manual_seed(0)
    model, history = LogWavefunction(), []
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    x = walk(model, torch.randn(2048, 6), steps=200)
    for _ in range(400):
        energy = local_energy(model, x := walk(model, x))
        optimizer.zero_grad()
        (2 * (energy - energy.mean()) * model(x)).mean().backward()  # The mean energy's gradient.
        optimizer.step()
        history.append(energy.mean().item())

    means = torch.stack([local_energy(model, x := walk(model, x)).mean() for _ in range(100)])
    print(f"energy: {means.mean():.4f} ± {means.std() / 10:.4f} hartree; exact: {EXACT}")
    print(f"error: {abs(means.mean() - EXACT):.1e}")
    plot(history, path)


if __name__ == "__main__":
    main(*sys.argv[1:2])
