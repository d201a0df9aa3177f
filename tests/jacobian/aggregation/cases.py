"""The aggregators and matrices that the tests cross."""

import pytest
import torch

from gradwright.jacobian import aggregation

# Every test also fails if a solver says that it did not converge.
must_converge = pytest.mark.filterwarnings("error:.*did not converge")

ARGUMENTS = {
    "AlignedMTL": lambda m: (),
    "CAGrad": lambda m: (0.5,),
    "CRMOGM": lambda m: (aggregation.UPGrad(),),
    "ClippedMean": lambda m: (1.5,),
    "ConFIG": lambda m: (),
    "Constant": lambda m: (torch.linspace(1, 2, m, dtype=torch.float64),),
    "DualProj": lambda m: (),
    "ExcessMTL": lambda m: (),
    "FairGrad": lambda m: (2.0,),
    "GradDrop": lambda m: (),
    "GradVac": lambda m: (),
    "IMTLG": lambda m: (),
    "Krum": lambda m: (int(m > 3),),
    "MGDA": lambda m: (),
    "Mean": lambda m: (),
    "MoDo": lambda m: (),
    "NashMTL": lambda m: (m,),
    "PCD": lambda m: (),
    "PCGrad": lambda m: (),
    "Random": lambda m: (),
    "SDMGrad": lambda m: (),
    "Sum": lambda m: (),
    "TrimmedMean": lambda m: (int(m > 2),),
    "UPGrad": lambda m: (),
}
RANDOM = {"GradDrop", "GradVac", "PCGrad", "Random"}
ROBUST = {"Krum", "TrimmedMean"}
BY_COLUMN = {"GradDrop", "TrimmedMean"}


def every(*, but=()):
    return pytest.mark.parametrize("name", [name for name in ARGUMENTS if name not in but])


def make(name, m, source=aggregation):
    return getattr(source, name)(*ARGUMENTS[name](m))


def seeded(function, *arguments):
    torch.manual_seed(1)
    return function(*arguments)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def conflicting(m, n):
    """Rows of unlike norms, with a shared component that some of them oppose."""
    return (randn(m, n) + randn(m, 1) * randn(n)) * (randn(m, 1) / 2).exp()


def degenerate():
    a, b, c = randn(3, 7)
    return {
        "zero": torch.zeros(4, 7, dtype=torch.float64),
        "a zero row": torch.stack([a, 0 * a, b, c]),
        "duplicates": torch.stack([a, a, b, a]),
        "parallel": torch.stack([a, 3 * a, 0.1 * a]),
        "opposite": torch.stack([a, -a]),
        "opposite and others": torch.stack([a, -3 * a, b, c]),
        "one row": a[None],
        "one column": randn(5, 1),
        "no column": randn(5, 0),
        "tall": randn(24, 3),
        "tall in a half-space": randn(24, 3).abs(),
        "unlike norms": randn(5, 9) * torch.logspace(-9, 9, 5)[:, None],
    }


def assert_near(actual, expected, tolerance):
    """Compare vectors relative to the expected one's largest entry."""
    assert actual.shape == expected.shape
    error = (actual.double().cpu() - expected.double().cpu()).abs().max()
    assert error <= tolerance * expected.abs().max().cpu()
