"""Fixtures and settings shared by every package's tests."""

import contextlib
import gc
import math
import zlib

import pytest
import torch

from tests import stand_in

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


def pytest_addoption(parser):
    parser.addoption(
        "--stand-in",
        type=int,
        metavar="N",
        help="run nothing but N cases of each test that takes a device, on the stand-in device",
    )


def pytest_configure(config):
    if config.getoption("--stand-in"):
        stand_in.register()


def by_test(items):
    """Return each test's cases, ranked by a checksum so that a sample survives new cases."""
    cases = {}
    for item in sorted(items, key=lambda item: zlib.crc32(item.name.encode())):
        cases.setdefault(item.function, []).append(item)
    return cases.values()


def marks_of(item):
    return {mark.name for mark in item.iter_markers()}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Leave out the cases for a device that is not there, so that a real skip stands out."""
    on_cpu = [item for item in items if not marks_of(item) & {"gpu", "stand_in", "slow"}]
    for cases in by_test(item for item in on_cpu if item.get_closest_marker("sweep")):
        for item in cases[math.ceil(len(cases) / 4) :]:
            item.add_marker(pytest.mark.slow)
    if each := config.getoption("--stand-in"):
        fitting = (
            item
            for item in items
            if "stand_in" in marks_of(item) and not marks_of(item) & {"gpu", "real_device", "slow"}
            if not hasattr(item.function, "hypothesis")
        )
        kept = {item for cases in by_test(fitting) for item in cases[:each]}
    else:
        absent = ["stand_in"] if torch.cuda.is_available() else ["stand_in", "gpu"]
        kept = {item for item in items if not any(map(item.get_closest_marker, absent))}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_collection_finish():
    """Spare each collection, and each search of the heap, the objects of imports and of pytest."""
    gc.collect()
    gc.freeze()


def pytest_terminal_summary(terminalreporter, config):
    if not torch.cuda.is_available() and not config.getoption("--stand-in"):
        terminalreporter.write_line("No CUDA device is here, so its cases were deselected.")


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cuda", marks=needs_gpu),
        pytest.param(stand_in.NAME, marks=pytest.mark.stand_in),
    ]
)
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_mode_left_behind():
    """Fail the test that leaves a mode on, such as a default device, and not those after it."""
    yield
    left = [
        torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())
    ]
    assert not left


@pytest.fixture
def exact_weight_norm():
    """CUDA's fused weight norm takes its root in float32, even in float64, which is too coarse for
    finite differences. This replaces that forward kernel. The node and its backward stay torch's.
    """

    def kernel(v, g, dim=0):
        norms = torch.norm_except_dim(v, 2, dim).reshape(g.shape)
        return v * (g / norms), norms.to(torch.promote_types(v.dtype, torch.float32))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_weight_norm_interface", kernel, "CUDA")
        yield
