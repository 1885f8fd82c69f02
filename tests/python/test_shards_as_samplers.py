"""Shards as a loader's order, and ShardSampler as a DistributedSampler."""

import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler

import instep
from harness import expect, launch, run


@pytest.mark.parametrize("sampler", [DistributedSampler, instep.ShardSampler])
@pytest.mark.parametrize("in_batches", [False, True])
def test_a_loader_refuses_a_shard_as_its_order(sampler, in_batches):
    def job():
        shard = sampler(range(8))
        if in_batches:
            instep.Steps(range(8), batch_sampler=BatchSampler(shard, 2, False), micro_batch_size=1)
        else:
            instep.Loader(range(8), global_batch_size=2, sampler=shard)

    expect(launch(job, 2), ValueError, None, sampler.__name__, "would split again")


def test_a_shard_that_all_ranks_share_is_a_subset():
    def job(seeds):
        shard = DistributedSampler(range(16), 2, rank=1, seed=seeds[instep.rank()])
        loader = instep.Loader(range(16), global_batch_size=8, sampler=shard)
        return [batch.tolist() for batch, _ in loader]

    whole = list(DistributedSampler(range(16), 2, rank=1))
    assert run(job, 2, [0, 0]) == [[whole[:4]], [whole[4:]]]
    expect(launch(job, 2, [0, 1]), instep.MismatchError, None, "sampler")


def test_a_subgroup_may_split_a_shard_that_its_ranks_share():
    def job():
        group, _ = torch.distributed.new_subgroups(2)
        shard = DistributedSampler(range(8), 2, instep.rank() // 2, shuffle=False)
        loader = instep.Loader(range(8), global_batch_size=4, sampler=shard, group=group)
        return [batch.tolist() for batch, _ in loader]

    assert run(job, 4) == [[[0, 2]], [[4, 6]], [[1, 3]], [[5, 7]]]


def test_a_shard_sampler_has_a_distributed_samplers_attributes():
    def job():
        sampler = instep.ShardSampler(range(5), shuffle=True, seed=7)
        names = "rank", "num_replicas", "num_samples", "total_size", "shuffle", "seed", "drop_last"
        return [getattr(sampler, name) for name in names]

    assert run(job, 2) == [[0, 2, 3, 5, True, 7, False], [1, 2, 2, 5, True, 7, False]]
