import sys

import pytest
import torch.distributed as dist

from tests.jacobian.distributed.job import Job


@pytest.fixture(scope="package")
def jobs(tmp_path_factory):
    if sys.platform == "win32" or not dist.is_available():
        pytest.skip("needs gloo and a fork server")
    jobs = {size: Job(size, tmp_path_factory.mktemp("job")) for size in (2, 3, 4)}
    yield jobs
    for job in jobs.values():
        job.stop()


@pytest.fixture
def job(request, jobs):
    return jobs[getattr(request, "param", 3)]
