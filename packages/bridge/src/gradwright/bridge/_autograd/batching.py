"""Running code written for one example over a batch."""

import contextlib
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._data.arrays import Shape, inexact


def loop(
    function: Callable[[list[Any]], Sequence[Tensor]],
    operands: Sequence[Any],
    batch: Shape,
    workers: int,
    name: str,
) -> list[Tensor]:
    """Apply `function` to each example of a batch that is not empty, and stack the results."""
    operands = [t if t is None else t.detach() for t in operands]
    examples = ([t if t is None else t[index] for t in operands] for index in np.ndindex(*batch))
    if workers > 1 and math.prod(batch) > 1:
        gpu = next((t.device for t in operands if t is not None and t.is_cuda), None)
        stream = None if gpu is None else torch.cuda.current_stream(gpu)

        def work(example: list[Any]) -> Sequence[Tensor]:
            # A new thread inherits neither the grad mode nor the stream.
            with torch.no_grad(), torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                return function(example)

        with ThreadPoolExecutor(workers) as pool:
            rows = list(pool.map(work, examples))
    else:
        rows = [function(example) for example in examples]
    shapes = {tuple(tuple(t.shape) for t in row) for row in rows}
    if len(shapes) > 1:
        first, second, *_ = sorted(shapes)
        raise RuntimeError(
            f"`{name}` returned shapes {list(first)} for one example and {list(second)} for "
            "another; under vmap they must all be the same."
        )
    columns = zip(*rows, strict=True)
    return [torch.stack(column).reshape((*batch, *column[0].shape)) for column in columns]


def made_up_example(operands: Sequence[Tensor], batch: Shape) -> list[Tensor]:
    """Return a harmless example, to learn the output shapes of an empty batch from."""
    random = np.random.default_rng(0)
    return [
        torch.as_tensor(random.uniform(0.25, 0.75, t.shape[len(batch) :]) * inexact(t.dtype)).to(t)
        for t in operands
    ]
