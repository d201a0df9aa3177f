"""gradwright.safe against plain autograd: `python -m tests.benchmarks.safe`."""

import os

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


def looped_laplacian(y, x, create_graph=True):
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return sum(
        torch.autograd.grad(first[:, i].sum(), x, None, True, create_graph)[0][:, i]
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


def nested_laplacians(y, x):
    return torch.stack([looped_laplacian(field, x) for field in y.unbind(1)], 1)


def deepxde_laplacians(y, x):
    os.environ["DDE_BACKEND"] = "pytorch"
    import deepxde

    fields, dimensions = y.shape[1], x.shape[1]
    columns = [
        sum(deepxde.grad.hessian(y, x, component=k, i=i, j=i) for i in range(dimensions))
        for k in range(fields)
    ]
    deepxde.grad.clear()
    return torch.cat(columns, 1)


def time_fields(fields, dimensions, points):
    layers = [m for size in (dimensions, 64, 64) for m in (nn.Linear(size, 64), nn.Tanh())]
    model = nn.Sequential(*layers, nn.Linear(64, fields))
    x = torch.randn(points, dimensions, requires_grad=True)
    ways = {
        "nested": lambda: nested_laplacians(model(x), x),
        "deepxde": lambda: deepxde_laplacians(model(x), x),
        "laplacian": lambda: safe.laplacian(model(x), x).view(points, fields),
        "forward": lambda: safe.forward_laplacian(model, x)[2],
    }
    for way in ways.values():
        torch.testing.assert_close(way(), ways["nested"]())
    steps = {name: lambda way=way: way().square().mean().backward() for name, way in ways.items()}
    t = interleaved(steps, rounds=11)
    speed_ups = t["nested"] / t["forward"], t["deepxde"] / t["forward"]
    return [fields, dimensions, points, *(s * 1e3 for s in t.values()), *speed_ups]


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
    print_table(
        "Safe: Laplacians through a 3 × 64 tanh network, with forward and backward (ms)",
        [
            *("fields", "dimensions", "points", "nested autograd", "DeepXDE", "safe.laplacian"),
            *("forward_laplacian", "speed-up on nested", "speed-up on DeepXDE"),
        ],
        [time_fields(*case) for case in [(4, 3, 1024), (1, 20, 1024), (1, 2, 1024), (4, 3, 64)]],
    )


if __name__ == "__main__":
    main()
