"""The trainers' recipes on two processes, against one process on all the data."""

import os
from unittest import mock

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from gradwright.jacobian import weighted_loss
from gradwright.jacobian.aggregation import UPGrad
from tests.jacobian import trainers
from tests.jacobian.distributed.common import assert_identical_on_all_ranks, world
from tests.jacobian.distributed.job import on_every_rank
from tests.jacobian.reference import assert_near


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("no", 1e-5), ("bf16", 2**-4)])
@pytest.mark.parametrize("fit", trainers.RECIPES)
@pytest.mark.parametrize("job", [2], indirect=True)
@on_every_rank
def test_a_trainer_on_two_processes(job, fit, precision, tolerance, tmp_path):
    model, data = trainers.Regression(), trainers.samples()
    start = parameters_to_vector(model.parameters()).detach()
    expected = trainers.movement_by_hand(model, data, UPGrad(), ranks=job.size)
    # What torchrun would have set. The group exists already, so no port is opened.
    launch = {"RANK": job.rank, "LOCAL_RANK": job.rank, "GROUP_RANK": 0, "OMP_NUM_THREADS": 1}
    launch |= {"WORLD_SIZE": job.size, "LOCAL_WORLD_SIZE": job.size, "TORCHELASTIC_RUN_ID": "test"}
    launch |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}

    def reduce(losses):
        return weighted_loss(losses, UPGrad(), **world("shared"))

    with mock.patch.dict(os.environ, {name: str(value) for name, value in launch.items()}):
        torch.set_default_dtype(torch.float32)
        try:
            fit(model, data, reduce, precision, tmp_path)
        finally:
            torch.set_default_dtype(torch.float64)
    moved = parameters_to_vector(model.parameters()) - start
    assert_near(moved, expected, tolerance)
    assert_identical_on_all_ranks(moved)
