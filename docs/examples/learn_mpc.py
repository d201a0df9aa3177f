"""Learn the cost weights of a model-predictive controller from demonstrations, through CasADi.

Usage: python learn_mpc.py [FIGURE.png]
"""

import sys

import casadi as ca
import matplotlib.pyplot as plt
import torch

from gradwright.bridge import from_casadi

HORIZON, DT, MAX_TORQUE = 12, 0.15, 2.0


def advance(angle, speed, torque, sin):
    """One step of a pendulum, whose angle is measured from upright."""
    speed = speed + DT * (sin(angle) + torque)
    return angle + DT * speed, speed


# The controller: choose bounded torques that minimise a weighted cost over the horizon.
state, weights = ca.SX.sym("state", 2), ca.SX.sym("weights", 2)
torques = ca.SX.sym("torques", HORIZON)
angle, speed, cost = state[0], state[1], 0
for k in range(HORIZON):
    angle, speed = advance(angle, speed, torques[k], ca.sin)
    cost += weights[0] * angle**2 + weights[1] * speed**2 + torques[k] ** 2
options = {"print_time": False, "ipopt.print_level": 0, "ipopt.sb": "yes"}
problem = {"x": torques, "p": ca.vertcat(state, weights), "f": cost}
solve = from_casadi(ca.nlpsol("mpc", "ipopt", problem, options))


def policy(states, weights):
    """Return the first planned torque for each of the states, [batch, 2]."""
    parameters = torch.cat([states, weights.expand(len(states), 2)], dim=1)
    plan, *_ = solve(p=parameters, lbx=-MAX_TORQUE, ubx=MAX_TORQUE)
    return plan[:, 0]


def rollout(weights):
    path = [torch.tensor([0.9, 0.0], dtype=torch.float64)]
    for _ in range(40):
        torque = policy(path[-1][None], weights)[0]
        path.append(torch.stack(advance(*path[-1], torque, torch.sin)))
    return torch.stack(path)[:, 0]


torch.manual_seed(0)
expert = torch.tensor([8.0, 0.5], dtype=torch.float64)
states = torch.rand(32, 2, dtype=torch.float64) * 1.2 - 0.6
demonstrations = policy(states, expert)

guess = torch.tensor([1.0, 3.0], dtype=torch.float64)
log_weights = guess.log().requires_grad_()
optimizer = torch.optim.LBFGS([log_weights], max_iter=40, line_search_fn="strong_wolfe")
history = []


def closure():
    optimizer.zero_grad()
    loss = (policy(states, log_weights.exp()) - demonstrations).square().mean()
    loss.backward()
    history.append(log_weights.detach().exp())
    return loss


optimizer.step(closure)
learned = log_weights.detach().exp()
print(f"learned weights: angle {learned[0]:.3f}, speed {learned[1]:.3f} (true {expert.tolist()})")
print(f"largest relative error: {(learned / expert - 1).abs().max():.3f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), layout="tight")
for i, name in enumerate(["angle", "speed"]):
    left.semilogy(torch.stack(history)[:, i], color=f"C{i}", label=f"{name} weight")
    left.axhline(expert[i], color=f"C{i}", linestyle=":")
left.set(xlabel="evaluation", ylabel="weight (dotted: the expert's)")
left.legend()
time = DT * torch.arange(41)
right.plot(time, rollout(expert), color="0.8", linewidth=5, label="expert")
right.plot(time, rollout(guess), "--", color="C3", label="first guess")
right.plot(time, rollout(learned), color="C2", label="learned")
right.set(xlabel="time", ylabel="angle from upright")
right.legend()
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "learn_mpc.png", dpi=90)
