"""Fit the rates of a predator-prey model to noisy counts, through scipy.integrate.solve_ivp.

Usage: python fit_ode.py [FIGURE.png]
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy.integrate import solve_ivp

from gradwright.bridge import check_derivatives, numpy_op

START = [1.0, 0.5]
TIMES = np.linspace(0, 10, 41)


def field(state, rates):
    (prey, predators), (a, b, c, d) = state, rates
    return np.array([prey * (a - b * predators), predators * (c * prey - d)])


def integrate(function, start):
    return solve_ivp(function, TIMES[[0, -1]], start, "DOP853", TIMES, rtol=1e-9, atol=1e-9).y.T


@numpy_op
def simulate(rates):
    """Return the populations, [time, 2]."""
    return integrate(lambda t, state: field(state, rates), START)


@simulate.defjacobian
def sensitivities(populations, rates):
    """Return S = d populations / d rates, [time, 2, 4], from S' = (df/dstate) S + df/drates."""
    a, b, c, d = rates

    def augmented(t, z):
        (prey, predators), s = z[:2], z[2:].reshape(2, 4)
        by_state = [[a - b * predators, -b * prey], [c * predators, c * prey - d]]
        by_rates = [[prey, -prey * predators, 0, 0], [0, 0, prey * predators, -predators]]
        return np.concatenate([field(z[:2], rates), (by_state @ s + by_rates).ravel()])

    return integrate(augmented, START + [0.0] * 8)[:, 2:].reshape(-1, 2, 4)


torch.manual_seed(0)
truth = torch.tensor([1.1, 0.9, 0.7, 1.0], dtype=torch.float64)
counts = simulate(truth) + 0.05 * torch.randn(len(TIMES), 2)
check_derivatives(simulate, truth)

guess = torch.tensor([0.8, 0.6, 1.0, 1.3], dtype=torch.float64)
log_rates = guess.log().requires_grad_()  # keeps the rates positive
optimizer = torch.optim.LBFGS([log_rates], max_iter=60, line_search_fn="strong_wolfe")
losses = []


def closure():
    optimizer.zero_grad()
    loss = (simulate(log_rates.exp()) - counts).square().mean()
    loss.backward()
    losses.append(loss.item())
    return loss


optimizer.step(closure)
fitted = log_rates.detach().exp()

# The same rule serves torch.func, here for the standard errors of the fit.
jacobian = torch.func.jacfwd(simulate)(fitted).reshape(-1, 4)
errors = (losses[-1] * torch.linalg.inv(jacobian.T @ jacobian)).diagonal().sqrt()
for name, value, error, true in zip("abcd", fitted, errors, truth, strict=True):
    print(f"{name} = {value:.3f} +- {error:.3f} (true {true:.1f})")
print(f"largest relative error: {(fitted / truth - 1).abs().max():.3f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), width_ratios=[2, 1], layout="tight")
for i, species in enumerate(["prey", "predators"]):
    left.plot(TIMES, counts[:, i], ".", color=f"C{i}", label=f"{species}, counted")
    left.plot(TIMES, simulate(guess)[:, i], ":", color=f"C{i}", label="first guess")
    left.plot(TIMES, simulate(fitted)[:, i], color=f"C{i}", label="fit")
left.set(xlabel="time", ylabel="population", ylim=(0, 4.4))
left.legend(ncols=2, fontsize="small", loc="upper left")
right.semilogy(losses)
right.set(xlabel="evaluation", ylabel="mean squared error")
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "fit_ode.png", dpi=90)
