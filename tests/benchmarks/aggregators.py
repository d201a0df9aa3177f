"""The aggregators against TorchJD's: `python -m tests.benchmarks.aggregators`."""

import warnings
from functools import partial

import torch
import torchjd.aggregation

from gradwright.jacobian import aggregation, gramian
from tests.benchmarks.timing import interleaved, print_table
from tests.workloads import WORKLOADS

ARGUMENTS = {
    "DualProj": (),
    "MGDA": (),
    "PCGrad": (),
    "CAGrad": (0.5,),
    "IMTLG": (),
    "AlignedMTL": (),
    "ConFIG": (),
    "NashMTL": (16,),
    "FairGrad": (2.0,),
    "GradVac": (),
    "GradDrop": (),
    "ExcessMTL": (),
    "PCD": (),
    "Krum": (2,),
    "TrimmedMean": (2,),
}
HEADER = ["Gradwright (ms)", "TorchJD (ms)", "speed-up"]


def compare(ours, theirs, argument, **options):
    contestants = {"ours": partial(ours, argument), "theirs": partial(theirs, argument)}
    seconds = interleaved(contestants, **options)
    return [1e3 * seconds["ours"], 1e3 * seconds["theirs"], seconds["theirs"] / seconds["ours"]]


def upgrad_on_random_rows():
    rows = []
    for m, rounds, calls in ((2, 15, 20), (8, 15, 20), (32, 15, 5), (128, 5, 1)):
        pair = aggregation.UPGrad(), torchjd.aggregation.UPGrad()
        rows.append([m, *compare(*pair, torch.randn(m, 4 * m), rounds=rounds, calls=calls)])
    print_table("UPGrad of `randn(m, 4m)`", ["m", *HEADER], rows)


def upgrad_on_real_gramians():
    rows = []
    for name, build in WORKLOADS.items():
        matrix = gramian(build().losses())
        pair = aggregation.UPGrad().weights, torchjd.aggregation.UPGradWeighting()
        rows.append([name, len(matrix), *compare(*pair, matrix)])
    print_table("UPGrad's weights from a model's Gramian", ["model", "m", *HEADER], rows)


def the_others():
    rows, matrix = [], torch.randn(16, 4096)
    for name, arguments in ARGUMENTS.items():
        pair = [getattr(source, name)(*arguments) for source in (aggregation, torchjd.aggregation)]
        rows.append([name, *compare(*pair, matrix, rounds=7)])
    print_table("Other aggregators of `randn(16, 4096)`", ["aggregator", *HEADER], rows)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="cvxpy|torchjd")
    torch.manual_seed(0)
    upgrad_on_random_rows()
    upgrad_on_real_gramians()
    the_others()
