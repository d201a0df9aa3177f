"""Running code written for one example over a batch."""

import contextlib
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
    return stack(each(function, examples(operands, batch), workers), batch, name)


def examples(operands: Sequence[Any], batch: Shape) -> list[list[Any]]:
    operands = [t if t is None else t.detach() for t in operands]
    return [[t if t is None else t[index] for t in operands] for index in np.ndindex(*batch)]


def each(function: Callable[[Any], Any], examples: Sequence[Any], workers: int) -> list[Any]:
    """Apply `function` to each list of tensors, on up to `workers` threads."""
    if workers == 1 or len(examples) < 2:
        return [function(example) for example in examples]
    gpu = next((t.device for t in examples[0] if isinstance(t, Tensor) and t.is_cuda), None)
    stream = None if gpu is None else torch.cuda.current_stream(gpu)

    def work(example: Any) -> Any:
        # A new thread inherits neither the grad mode nor the stream. And it must run its own
        # backward passes: in a backward pass, the device's thread is the one that waits here.
        on_stream = torch.cuda.stream(stream) if stream else contextlib.nullcontext()
        with torch.no_grad(), torch.autograd.set_multithreading_enabled(False), on_stream:
            return function(example)

    pool = ThreadPoolExecutor(workers)
    try:
        return list(pool.map(work, examples))
    finally:
        pool.shutdown(cancel_futures=True)


def stack(rows: Sequence[Sequence[Tensor]], batch: Shape, name: str) -> list[Tensor]:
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
