import gc
import os
import sys
from typing import NamedTuple

os.environ["OMP_NUM_THREADS"] = "1"  # Before torch loads: ranks are forked, thread pools are not.

os.environ.update(OMPI_MCA_btl="self,sm")  # Keeps mpirun off the network.

import pytest
import torch
from hypothesis import settings

from instep._torch import adapter

settings.register_profile("instep", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("instep")

if torch.__version__ >= "2.16":  # MONAI 1.6 fails at import there, so it counts as absent.
    sys.modules["monai"] = None


def pytest_collection_finish():
    gc.freeze()  # Each collection would visit all that the tests have imported.


@pytest.fixture(scope="session", autouse=True)
def _adapter_is_built():
    """So that no job's time limit pays for the compiler."""
    adapter.build()


@pytest.fixture(params=[1, 2], ids=["one_host", "two_hosts"])
def hosts(request):
    return request.param


class Rig(NamedTuple):
    """A kind of device, and the `backend=` of a job that uses it."""

    device: str
    backend: str


@pytest.fixture(
    params=[
        pytest.param(Rig("standin", "cpu:instep,standin:standin"), id="standin"),
        pytest.param(Rig("standin", "cpu:instep,standin:instep"), id="standin_staged"),
        # init() takes NCCL if each rank has a GPU of its own, and else stages through the CPU.
        pytest.param(Rig("cuda", "instep"), id="cuda", marks=pytest.mark.gpu),
        pytest.param(Rig("cuda", "gloo"), id="cuda_on_gloo", marks=pytest.mark.gpu),
    ]
)
def rig(request):
    return request.param


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        if torch.cuda.device_count() < (needed := mark.kwargs.get("count", 1)):
            pytest.skip(f"needs {needed} GPU(s)")
