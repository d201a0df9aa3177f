"""gradwright.safe against plain autograd: `python -m tests.benchmarks.safe`."""

import torch
from torch import nn

from gradwright import safe
from tests.benchmarks.timing import interleaved, print_table


def time_grad(create_graph):
    x = torch.randn(8, requires_grad=True)
    y = (x.sin() * 1.01).sum()
    t = interleaved(
        {
            "torch": lambda: torch.autograd.grad(y, x, None, True, create_graph),
            "safe": lambda: safe.grad(y, x, None, True, create_graph),
        },
        calls=200,
        rounds=31,
    )
    return [create_graph, t["torch"] * 1e6, t["safe"] * 1e6, t["safe"] / t["torch"]]


def looped_laplacian(y, x):
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return sum(
        torch.autograd.grad(first[:, i].sum(), x, create_graph=True)[0][:, i]
        for i in range(x.shape[1])
    )


def time_laplacian(dimensions, points):
    layers = [nn.Linear(dimensions, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)]
    model, x = nn.Sequential(*layers), torch.randn(points, dimensions, requires_grad=True)
    torch.testing.assert_close(safe.laplacian(model(x), x), looped_laplacian(model(x), x))

    def step(laplacian):
        return lambda: laplacian(model(x), x).square().mean().backward()

    t = interleaved({"loop": step(looped_laplacian), "safe": step(safe.laplacian)}, rounds=21)
    return [dimensions, points, t["loop"] * 1e3, t["safe"] * 1e3, t["safe"] / t["loop"]]


def main():
    torch.manual_seed(0)
    print_table(
        "Safe: `grad` on a graph of three nodes (µs per call)",
        ["create_graph", "torch.autograd.grad", "safe.grad", "time ratio"],
        [time_grad(create_graph) for create_graph in (True, False)],
    )
    print_table(
        "Safe: the Laplacian of a tanh network of width 64, with forward and backward (ms)",
        ["dimensions", "points", "loop over coordinates", "safe.laplacian", "time ratio"],
        [time_laplacian(d, points) for d in (2, 3, 20) for points in (128, 1024)],
    )


if __name__ == "__main__":
    main()
