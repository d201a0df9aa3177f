"""Fixtures and settings shared by every package's tests."""

import contextlib

import pytest
import torch

from gradwright.jacobian._graph.ops import OPS

with contextlib.suppress(ModuleNotFoundError):  # The GPU checks run without it.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=40,
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )
    settings.load_profile("seeded")

needs_gpu = pytest.mark.gpu


def pytest_collection_modifyitems(config, items):
    """Leave out the cases for a device that is not there, so that a real skip stands out."""
    if not torch.cuda.is_available():
        absent = [item for item in items if item.get_closest_marker("gpu")]
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]
        config.hook.pytest_deselected(items=absent)


def pytest_terminal_summary(terminalreporter):
    if not torch.cuda.is_available():
        terminalreporter.write_line("No CUDA device is here, so its cases were deselected.")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _own_table_of_ops():
    """A site rule that a test registers, or a page of the manual, goes with that test."""
    entries, version = dict(OPS.entries), OPS.version
    yield
    OPS.entries, OPS.version = entries, version
