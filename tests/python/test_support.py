"""Argument checks and random state, which every workflow shares."""

import math
import random

import numpy as np
import pytest
import torch

from instep._support import checks, rng


@pytest.mark.parametrize("value", [3, np.int8(3), np.array(3), torch.tensor(3)])
def test_an_integer_of_any_library_becomes_pythons(value):
    assert type(checks.integer("n", value, 3)) is int
    assert checks.count("n", value) == checks.rank("n", value, 4) == checks.number("n", value) == 3


@pytest.mark.parametrize(
    "value", [True, np.True_, torch.tensor(True), 3.0, torch.tensor(3.0), np.ones(2, int), "3"]
)
def test_what_only_resembles_an_integer_is_refused_by_name(value):
    with pytest.raises(TypeError, match=r"^n must be an integer"):
        checks.integer("n", value)


@pytest.mark.parametrize(
    ("check", "arguments"),
    [
        (checks.integer, (0, 1)),
        (checks.count, (-1,)),
        (checks.rank, (2, 2)),
        (checks.number, (10**400,)),
        (checks.decay, (1,)),
        (checks.seconds, (math.nan,)),
        (checks.choice, (["a"], {"a", "b"})),
    ],
)
def test_a_value_out_of_range_is_refused_by_name(check, arguments):
    with pytest.raises(ValueError, match=r"^n "):
        check("n", *arguments)


def draws():
    return torch.rand(()).item(), random.gauss(0, 1), np.random.normal()


def test_a_seeded_block_draws_from_its_seed_and_leaves_the_generators_alone():
    draws()  # Python and NumPy now hold a spare normal value.
    before = rng.RandomState()
    with rng.seeded(7):
        inside = draws()
    after = draws()
    before.restore()
    assert after == draws()
    assert inside[:2] == (
        torch.rand((), generator=torch.Generator().manual_seed(7)).item(),
        random.Random(7).gauss(0, 1),
    )
    with rng.seeded(7):
        assert draws() == inside


def test_torch_and_numpy_do_not_draw_the_same_bits():
    with rng.seeded(7):
        assert torch.randint(1 << 16, (9,)).tolist() != np.random.randint(1 << 16, size=9).tolist()


def test_seeds_of_many_places_and_epochs_all_differ():
    seeds = rng.Seeds(0, "samples")
    assert len({seeds.at(epoch, at) for epoch in range(30) for at in range(10_000)}) == 300_000


def test_generators_that_are_left_out_run_on():
    before = rng.RandomState()
    expected = [draws()[2:] for _ in range(2)]
    before.restore()
    with rng.seeded(7, without=["numpy"]):
        inside = draws()
    assert [inside[2:], draws()[2:]] == expected
