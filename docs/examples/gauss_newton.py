"""Train a physics-informed network by Gauss-Newton, and by Adam for the same processor time.

The problem is -Δu = 2π² sin(πx) sin(πy) on the unit square, with u = 0 on its edge. There are fewer
residuals than parameters, so the damped step is Jᵀ (J Jᵀ + λ I)⁻¹ r: a solve with the Gramian.

Usage: python gauss_newton.py [figure.png]
"""

import sys
import time

import matplotlib.pyplot as plt
import torch
from torch import nn

from gradwright.jacobian import linearize

SECONDS, INSIDE, EDGE = 10, 256, 64


def solution(points):
    return (torch.pi * points).sin().prod(1)


def residuals(model, inside, edge):
    x = inside.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    laplacian = sum(
        torch.autograd.grad(slope[:, d].sum(), x, create_graph=True)[0][:, d] for d in range(2)
    )
    return torch.cat([laplacian + 2 * torch.pi**2 * solution(inside), 10 * model(edge)[:, 0]])


def gauss_newton(model, points):
    """Take a Levenberg-Marquardt step each time: one that raises the loss is undone."""
    damping, r = 1.0, residuals(model, *points)
    while True:
        J = linearize(r, model)
        damped = J.gramian() + damping * torch.eye(J.m)
        step = J.vjp(torch.linalg.solve(damped, r.detach()))
        for param, part in zip(J.inputs, step, strict=True):
            param.detach().sub_(part)
        if (tried := residuals(model, *points)).norm() < r.norm():
            damping, r = damping / 3, tried
        else:
            for param, part in zip(J.inputs, step, strict=True):
                param.detach().add_(part)
            damping, r = min(damping * 4, 1e12), residuals(model, *points)
        yield


def adam(model, points):
    """The learning rate falls from 0.01 to 0 over the time allowed."""
    optimizer, spent = torch.optim.Adam(model.parameters()), 0
    while True:
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - spent / SECONDS)
        optimizer.zero_grad()
        residuals(model, *points).square().mean().backward()
        optimizer.step()
        spent = yield


def train(method, seconds):
    """Return the time spent and the relative error on a grid, after each step."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    )
    inside, edge = torch.rand(INSIDE, 2), torch.rand(EDGE, 2)
    edge[range(EDGE), torch.arange(EDGE) % 2] = (torch.arange(EDGE) // 2 % 2).double()
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 21)] * 2)
    steps, spent, history = method(model, (inside, edge)), 0, []
    while spent < seconds:
        start = time.process_time()
        steps.send(spent or None)
        spent += time.process_time() - start
        with torch.no_grad():
            error = (model(grid)[:, 0] - solution(grid)).norm() / solution(grid).norm()
        history.append((spent, error.item()))
    return history


def main(path="gauss_newton.png"):
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    figure, axis = plt.subplots(figsize=(6, 3.5), layout="constrained")
    for name, method in {"Adam": adam, "Gauss-Newton": gauss_newton}.items():
        train(method, 0.01)  # The first step imports parts of torch, which is not to be timed.
        history = train(method, SECONDS)
        print(f"{name}: relative error {history[-1][1]:.1e} after {len(history)} steps")
        axis.semilogy(*zip(*history, strict=True), label=name)
    axis.set(xlabel="processor time (s)", ylabel="relative error", title="Poisson's equation")
    axis.legend()
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    main(*sys.argv[1:2])
