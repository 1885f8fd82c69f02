"""A few of the random programs that `make soak` compares with Gloo."""

import runpy

import pytest

from harness import ROOT


@pytest.mark.parametrize("seed", [0, 25], ids=["one_host", "two_hosts"])
@pytest.mark.slow
def test_random_programs_leave_the_same_memory_as_on_gloo(seed):
    differences = runpy.run_path(str(ROOT / "tests/soak/differential.py"))["differences"]
    assert list(differences(seed, 10)) == []


@pytest.mark.parametrize("seed", [0, 175], ids=["one_host", "five_hosts"])
@pytest.mark.slow
def test_the_guard_changes_nothing_in_them(seed):
    differences = runpy.run_path(str(ROOT / "tests/soak/differential.py"))["differences"]
    assert list(differences(seed, 8, "guarded")) == []
