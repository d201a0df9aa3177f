"""The scalarisers against TorchJD's, over a short run."""

import io

import pytest
import torch

from gradwright.jacobian import scalarization

theirs = pytest.importorskip("torchjd.scalarization")
SHAPE = (2, 3)
WEIGHTS, FLOOR = torch.arange(1, 7).view(SHAPE) / 8, -torch.arange(6).view(SHAPE) / 8
CASES = [
    *((name, ()) for name in ("Mean", "Sum", "Random", "GeometricMean", "DWA")),
    *((name, (SHAPE,)) for name in ("UW", "IMTLL", "FAMO")),
    ("Constant", (WEIGHTS,)),
    ("STCH", (0.1,)),
    ("STCH", (0.5, WEIGHTS, FLOOR)),
    ("COSMOS", (2.0, WEIGHTS)),
    ("PBI", (5.0, WEIGHTS)),
    ("PBI", (0.5, WEIGHTS, FLOOR)),
    ("DWA", (0.5,)),
    ("FAMO", (SHAPE, FLOOR, 0.1, 0.01)),
]
every = pytest.mark.parametrize(("name", "arguments"), CASES)


def run(scalarizer, steps, device="cpu"):
    """Return the value and gradient of each step, as a training loop would drive it."""
    record, scalarizer = [], scalarizer.to(device)
    for step in steps:
        torch.manual_seed(step)
        values, later = (torch.rand(2, *SHAPE) + 0.1).to(device)
        loss = scalarizer(values.requires_grad_())
        loss.backward()
        record.append((loss.detach().cpu(), values.grad.cpu()))
        for param in scalarizer.parameters():
            if param.grad is not None:
                param.data -= 0.1 * param.grad
                param.grad = None
        if hasattr(scalarizer, "update"):
            scalarizer.update(later)
        if hasattr(scalarizer, "step") and step % 2:
            scalarizer.step()
    return record


def test_the_names_are_torchjds():
    assert set(scalarization.__all__) == set(theirs.__all__) == {"Scalarizer", *dict(CASES)}


@every
def test_values_and_gradients(name, arguments, device):
    ours, oracle = (getattr(source, name)(*arguments) for source in (scalarization, theirs))
    expected = run(oracle, range(9), device if name == "Random" else "cpu")
    torch.testing.assert_close(run(ours, range(9), device), expected, rtol=1e-4, atol=1e-5)
    if hasattr(oracle, "reset"):
        ours.reset()
        torch.testing.assert_close(run(ours, range(9), device), expected, rtol=1e-4, atol=1e-5)


@every
def test_a_resumed_run_continues_identically(name, arguments):
    first, second = (getattr(scalarization, name)(*arguments) for _ in range(2))
    run(first, range(5))
    torch.save(first.state_dict(), file := io.BytesIO())
    file.seek(0)
    second.load_state_dict(torch.load(file, weights_only=True))
    torch.testing.assert_close(run(second, range(5, 9)), run(first, range(5, 9)), rtol=0, atol=0)


@every
def test_lists_bfloat16_and_bad_values(name, arguments):
    scalarizer, values = getattr(scalarization, name)(*arguments), torch.ones(SHAPE).bfloat16()
    assert scalarizer(list(values)).isfinite()
    with pytest.raises(ValueError, match="at least one"):
        scalarizer(torch.empty(0))
    if arguments and not isinstance(arguments[-1], float):
        with pytest.raises(ValueError, match=r"must have the shape of .* \(2, 3\), but has \(3,\)"):
            scalarizer(values[0])


def test_an_overflow_spares_the_state():
    good, bad = torch.tensor([1.0, 2]), torch.tensor([torch.inf, 1])
    dwa, famo = scalarization.DWA(), scalarization.FAMO(2)
    for _ in range(2):
        dwa(good), dwa(bad), dwa.step()
    famo(bad), famo.update(good)
    assert dwa(good) == 3
    assert famo(good) == scalarization.FAMO(2)(good)


def test_values_out_of_range_are_refused():
    for scalarizer in (scalarization.GeometricMean(), scalarization.FAMO(2)):
        with pytest.raises(ValueError, match="`values` must not be"):
            scalarizer(torch.tensor([1.0, -1]))
    with pytest.raises(ValueError, match="call the FAMO first"):
        scalarization.FAMO(2).update(torch.ones(2))
    with pytest.raises(ValueError, match="`mu` must be"):
        scalarization.STCH(0)


def test_any_iterable_serves_but_a_dict():
    losses = {"a": torch.tensor(1.0), "b": torch.tensor(3.0)}
    assert scalarization.Constant([2, 1])(losses.values()) == 5
    with pytest.raises(TypeError, match="by position"):
        scalarization.Mean()(losses)


def test_a_learned_weight_in_a_list_gets_its_gradient():
    weight = torch.nn.Parameter(torch.tensor(2.0))
    scalarization.Constant([1, weight])(torch.tensor([1.0, 3.0])).backward()
    assert weight.grad == 3
