"""Hooks, attributes and modes are put back, wherever Ctrl-C strikes."""

import contextlib
import types

import pytest
import torch

from gradwright import safe
from gradwright.safe._shared.undo import Undo, interruptible
from tests.interrupts import interrupted_runs


def test_changes_last_as_long_as_the_block_even_if_it_raises():
    x, seen, owner = torch.ones(2, requires_grad=True), [], types.SimpleNamespace(value=1)
    with pytest.raises(ZeroDivisionError), Undo() as undo:  # noqa: PT012
        undo.hook(x.register_hook, seen.append)
        undo.set(owner, "value", 2)
        x.sum().backward()
        assert owner.value == 2
        raise ZeroDivisionError
    x.sum().backward()
    assert (len(seen), owner.value) == (1, 1)


def test_nested_changes_to_one_attribute_are_undone_in_order_wherever_ctrl_c_strikes():
    x, owner = torch.ones(2, requires_grad=True), types.SimpleNamespace(value=0)

    @contextlib.contextmanager
    def inner():
        with Undo() as undo:
            undo.set(owner, "value", 2)
            undo.hook(x.register_hook, print)
            yield

    @interruptible
    def call():
        with Undo() as undo:
            undo.set(owner, "value", 1)
            with torch.no_grad(), inner():
                assert owner.value == 2

    runs = 0
    for _ in interrupted_runs(call, safe):
        runs += 1
        assert owner.value == 0
        assert not x._backward_hooks
        assert torch.is_grad_enabled()
    assert runs > 30
