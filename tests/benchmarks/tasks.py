"""Many tasks on one trunk, in SGD steps: `python -m tests.benchmarks.tasks`."""

import warnings

import torch

from gradwright import jacobian
from gradwright.jacobian.aggregation import UPGrad
from tests.benchmarks.timing import interleaved, print_table
from tests.real_workloads import ManyTasks


def ratios(tasks):
    model, aggregator = ManyTasks(tasks), UPGrad()

    def step(backward):
        def run():
            model.zero_grad()
            backward(*model())

        return run

    sgd = step(lambda features, losses: sum(losses).backward())
    at = step(lambda features, losses: jacobian.aggregate_backward(losses, aggregator, at=features))
    whole = step(lambda features, losses: jacobian.aggregate_backward(losses, aggregator))
    seconds = interleaved({"sgd": sgd, "at": at}, rounds=25)
    slow = interleaved({"sgd": sgd, "whole": whole}, rounds=2)
    return [seconds["at"] / seconds["sgd"], slow["whole"] / slow["sgd"]]


if __name__ == "__main__":
    warnings.simplefilter("ignore", jacobian.SlowJacobianWarning)
    torch.manual_seed(0)
    print_table(
        "UPGrad on `many_tasks`, in SGD steps",
        ["tasks", "at the features", "at the parameters"],
        [[tasks, *ratios(tasks)] for tasks in (4, 24, 40)],
    )
