import os

os.environ["OMP_NUM_THREADS"] = "1"  # Before torch loads: ranks are forked, thread pools are not.

os.environ.update(OMPI_MCA_btl="self,sm")  # Keeps mpirun off the network.

import pytest
from hypothesis import settings

from instep._torch import adapter

settings.register_profile("instep", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("instep")


@pytest.fixture(scope="session", autouse=True)
def _adapter_is_built():
    """So that no job's time limit pays for the compiler."""
    adapter.build()


@pytest.fixture(params=[1, 2], ids=["one_host", "two_hosts"])
def hosts(request):
    return request.param
