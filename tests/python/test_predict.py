import collections
import copy
import itertools
import time
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import instep
from harness import die, expect, launch, run
from instep._job.lookup import communicator_of
from instep._predict.predict import predict_share

Pair = collections.namedtuple("Pair", "low high")


def describe(batch):
    numbers, names = batch
    assert not torch.is_grad_enabled()
    return {
        "pair": Pair(numbers - 0.5, torch.stack([numbers, numbers + 1], 1).to(torch.int16)),
        "names": names,
        "ragged": [list(range(number)) for number in numbers],
        "array": numbers.numpy() * 2,
        "best": torch.stack([numbers, 3 - numbers]).max(0),
    }


def predict_every_way(group=None):
    rank, size = instep.rank(group=group), instep.world_size(group=group)
    for length, root in ((11, 0), (2, size - 1), (7, None)):
        dataset = [(number, f"n{number}") for number in range(length)]
        outputs = instep.predict(describe, dataset, batch_size=3, root=root, group=group)
        if root not in (None, rank):
            assert outputs is None
            continue
        with torch.no_grad():
            expected = describe(torch.utils.data.default_collate(dataset))
        assert outputs.pop("names") == list(expected.pop("names"))
        assert outputs.pop("ragged") == expected.pop("ragged")
        assert isinstance(outputs["array"], np.ndarray)
        assert outputs["pair"].high.shape == (length, 2)
        assert outputs["best"].indices.shape == (length,)
        torch.testing.assert_close(outputs, expected, rtol=0, atol=0)
    assert len(instep.predict(describe, [], batch_size=2, root=None, group=group)) == 0


def test_one_process_needs_no_set_up():
    predict_every_way()


@pytest.mark.parametrize("backend", ["instep", "gloo"])
def test_outputs_come_in_dataset_order(backend, hosts):
    def job():
        predict_every_way()
        group = dist.new_group([1, 2])
        if dist.get_rank() > 0:
            predict_every_way(group)

    run(job, 3, backend=backend, hosts=hosts)


@pytest.mark.parametrize(
    ("backend", "device"),
    [
        ("instep", "cpu"),
        ("gloo", "cpu"),
        ("standin", "standin"),
        pytest.param("gloo", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_ddp_model_with_batch_norm_and_2_samples_on_3_ranks(backend, device):
    def job():
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Dropout())
        model = DistributedDataParallel(layers.to(device))
        layers[3].eval()
        data = torch.randn(2, 3).to(device)
        for _ in range(2):  # DDP still works after the first time.
            model(torch.randn(5, 3).to(device) + instep.rank()).sum().backward()
            leading = instep.broadcast(copy.deepcopy(layers).cpu()).eval()
            outputs = instep.predict(model, data, batch_size=1, root=None)
            torch.testing.assert_close(outputs, leading(data.cpu()))
            assert torch.equal(layers[1].running_mean.cpu(), leading[1].running_mean)
            assert [layer.training for layer in (model, *layers)] == [True] * 4 + [False]
        modes = instep.predict(
            lambda batch: [layers.training], data, batch_size=1, model=model, eval=False, root=None
        )
        assert modes == [True, True]

    run(job, 3, backend=backend)


def test_workers_and_a_reused_output_buffer():
    def job():
        buffer = torch.empty(1, dtype=torch.int64)
        workers = {"num_workers": 1, "multiprocessing_context": "fork"}
        return instep.predict(buffer.copy_, range(6), batch_size=1, root=None, **workers).tolist()

    assert run(job, 2) == [list(range(6))] * 2


def test_a_share_of_given_indices_stays_on_its_rank():
    def job():
        seen = []

        def consume(ids, output):
            seen.append((ids.tolist(), output.tolist()))

        indices = torch.tensor([8, 1, 5, 2, 7])
        predict_share(
            communicator_of(None), "query", torch.neg, range(9), indices, consume, batch_size=2
        )
        return seen

    assert run(job, 2) == [[([8, 1], [-8, -1]), ([5, 2], [-5, -2])], [([7], [-7])]]


def test_errors_reach_all_ranks_and_leave_the_group_usable(hosts):
    def job():
        model = nn.Identity()

        def check(error, text, fn, **options):
            with pytest.raises(error, match=text):
                instep.predict(fn, range(4), model=model, **{"batch_size": 2, **options})
            assert model.training

        def own(error):
            return error if instep.rank() else instep.RemoteError

        check(own(IndexError), "out of bounds", lambda batch: torch.ones(3)[batch])
        check(own(ValueError), "1 rows for a batch of 2", lambda batch: batch[batch < 3])
        check(own(ValueError), "at least 1", model, batch_size=1 - instep.rank())
        check(ValueError, "no rows", torch.sum)
        check(TypeError, r"\['a'\] is int", lambda batch: {"a": 1})
        check(TypeError, "no shuffle", model, shuffle=True)
        check(ValueError, r"\[batch, 2\] for sample 2", lambda b: torch.ones(2, int(b[0])))
        return instep.predict(model, range(4), batch_size=2, root=None).tolist()

    assert run(job, 2, hosts=hosts) == [[0, 1, 2, 3]] * 2


@pytest.mark.parametrize(
    ("fail", "error"), [(lambda: 1 / 0, instep.RemoteError), (die, instep.PeerLostError)]
)
def test_a_failure_stops_the_others_long_before_their_share_is_done(fail, error, hosts):
    def job():
        def slow(batch):
            time.sleep(0.05)
            return fail() if instep.rank() else batch

        instep.predict(slow, range(100_000), batch_size=1)

    outcome = launch(job, 2, hosts=hosts, limit=30)[0]
    assert isinstance(outcome.error, error)
    assert outcome.error.ranks == [1]


def test_datasets_of_different_lengths_are_a_mismatch():
    for outcome in launch(lambda: instep.predict(abs, range(3 + instep.rank()), batch_size=2), 2):
        assert isinstance(outcome.error, instep.MismatchError)
        assert "samples=4" in str(outcome.error)


def test_lists_that_are_structure_are_not_taken_for_samples():
    def job():
        warnings.simplefilter("error")
        for (length, batch_size), heads in itertools.product([(4, 1), (5, 2), (4, 3)], [1, 2, 3]):
            data = torch.arange(length * 2.0).view(-1, 2)

            def check(fn, data=data, batch_size=batch_size):
                found = instep.predict(fn, data, batch_size=batch_size, root=None)
                torch.testing.assert_close(found, fn(data))

            check(lambda x: list(x))
            check(lambda x: {"rows": x.tolist(), "pairs": [[row, row] for row in x]})
            if heads > 1 or batch_size > 1:
                check(lambda x, n=heads: [x * head for head in range(n)])
            if batch_size > 1:
                check(lambda x, n=heads: {"a": [{"b": [x, -x]}, x[:, 0].tolist(), x][:n]})

    run(job, 1)
    run(job, 3)


def test_a_list_that_cannot_be_told_is_refused_after_one_call_for_each_batch():
    calls = []
    with pytest.raises(ValueError, match="heads as a tuple"):
        instep.predict(lambda x: calls.append(x) or [x, -x], torch.ones(4, 2), batch_size=2)
    assert len(calls) == 2


def test_a_subclass_loses_attributes_that_belong_to_one_batch():
    class Named(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            if isinstance(result := super().__torch_function__(*args, **kwargs), Named):
                result.scan = "of the first operand"
            return result

    found = instep.predict(lambda batch: batch.as_subclass(Named) * 2, range(3), batch_size=2)
    assert type(found) is torch.Tensor and found.tolist() == [0, 2, 4]


def sharded_and_plain():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 3))
    model, mesh = copy.deepcopy(plain), init_device_mesh("cpu", (instep.world_size(),))
    for part in (model[0], model[1], model):
        fully_shard(part, mesh=mesh)
    return model, plain


@pytest.mark.parametrize("backend", ["instep", "gloo"])
def test_a_sharded_model_with_uneven_shares_and_errors(backend):
    def job():
        (model, plain), data = sharded_and_plain(), torch.randn(13, 4)
        for count in (13, 2, 10):
            found = instep.predict(model, data[:count], batch_size=2, root=None)
            torch.testing.assert_close(found, plain(data[:count]))

        def fail(*_):
            if instep.rank() == 1:
                raise KeyError("here")

        for register in (model.register_forward_pre_hook, model[2].register_forward_hook):
            error = KeyError if instep.rank() == 1 else instep.RemoteError
            with register(fail), pytest.raises(error, match="here"):
                instep.predict(model, data, batch_size=2)
            for each in (model, plain):
                each(data).sum().backward()
                torch.optim.SGD(each.parameters(), 0.01).step()
            found = instep.predict(model, data, batch_size=4, root=None)
            torch.testing.assert_close(found, plain(data))

    run(job, 3, backend=backend)


def test_ranks_that_call_a_sharded_model_unequally_often_get_a_mismatch():
    def job():
        model = sharded_and_plain()[0]

        def fn(batch):
            return [model(batch) for _ in range(1 + instep.rank())][-1]

        instep.predict(fn, torch.ones(2, 4), batch_size=1, model=model)

    expect(launch(job, 2, backend="gloo"), instep.MismatchError, None, "next_sharded_module")
