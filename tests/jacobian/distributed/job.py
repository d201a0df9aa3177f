"""Gloo processes on loopback that stay up, so that many tests share one start."""

import functools
import multiprocessing
import os
import socket
import sys
import traceback
from datetime import timedelta
from importlib import import_module
from multiprocessing.connection import wait
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

PATIENCE = 120
"""Seconds after which a test counts as hanging. Gloo's own timeout is longer, to hide no hang."""


class Place(NamedTuple):
    """What a test that runs on every rank receives as `job`."""

    rank: int
    size: int


def loopback():
    return next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))


def on_every_rank(test):
    """Run the body of `test` in each process of its `job` fixture."""

    @functools.wraps(test)
    def from_pytest(job, **arguments):
        job.run(test.__module__, test.__name__, arguments)

    return from_pytest


class Job:
    def __init__(self, size, folder):
        self.size, self._folder, self._starts = size, folder, 0
        self._processes, self._pipes = [], []

    def run(self, module, name, arguments):
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((module, name, arguments))
        pending, failure, ended = list(self._pipes), None, False
        while pending and failure is None:
            if not (ready := wait(pending, PATIENCE)):
                failure = f"Ranks {[self._pipes.index(pipe) for pipe in pending]} hang."
            for pipe in ready:
                pending.remove(pipe)
                try:
                    failure = pipe.recv() or failure
                except EOFError:
                    process, ended = self._processes[self._pipes.index(pipe)], True
                    process.join()
                    if process.exitcode:
                        failure = f"{process.name} ended with code {process.exitcode}."
        if failure or ended:
            self.stop()
        if failure:
            pytest.fail(failure, pytrace=False)

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "pytest"])
        self._starts += 1
        store = (self._folder / f"store{self._starts}").as_uri()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = Place(rank, self.size), store, theirs
            process = context.Process(target=_serve, args=arguments, name=f"Rank {rank}")
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def stop(self):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self._processes, self._pipes = [], []


def _serve(place, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = loopback()
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    timeout = timedelta(seconds=3 * PATIENCE)
    dist.init_process_group("gloo", store, timeout, place.size, place.rank)
    while True:
        try:
            module, name, arguments = pipe.recv()
        except EOFError:
            sys.exit()
        torch.manual_seed(0)
        try:
            getattr(import_module(module), name).__wrapped__(place, **arguments)
        except BaseException:  # pytest's own failures are not Exceptions
            pipe.send(f"On rank {place.rank}:\n{traceback.format_exc()}")
        else:
            pipe.send(None)
