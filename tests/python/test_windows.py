import itertools
import random
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import instep
from harness import die, expect, launch, peak_memory, reset_peak_memory, run
from instep._torch.pytree import tree_map_only

SHAPES = [(2, 23, 17), (2, 3, 30), (2, 8, 8), (2, 5, 2), (2, 31, 9)]


def volumes_of(shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(shape, generator=generator) for shape in shapes]


def by_window(windows):
    """Depends on a voxel's place in its window, and on all else that is in it, padding too."""
    flat = windows.flatten(1)
    ramp = torch.linspace(0, 1, windows[0, 0].numel()).view(windows.shape[2:])
    mean = flat.mean(1).view(-1, *[1] * ramp.ndim)
    return torch.stack([windows[:, 0] * ramp + mean, windows[:, -1] - ramp, mean + 0 * ramp], 1)


def outputs(*args, **options):
    found = list(instep.predict_windows(*args, **options))
    assert [index for index, _ in found] == list(range(len(found)))
    return [output for _, output in found]


@st.composite
def layouts(draw):
    axis = st.tuples(
        st.integers(1, 14), st.integers(1, 9), st.sampled_from([0, 0.1, 0.25, 0.5, 0.9])
    )
    return zip(*draw(st.lists(axis, min_size=1, max_size=3)), strict=True)


@pytest.mark.parametrize("mode", ["constant", "gaussian"])
@given(layouts(), st.integers(1, 5))
def test_it_matches_monai(mode, layout, batch_size):
    inferers = pytest.importorskip("monai.inferers")
    space, size, overlap = layout
    volumes = volumes_of([(2, *space), (1, *reversed(space))])
    found = outputs(
        by_window, volumes, size=size, overlap=overlap, mode=mode, batch_size=batch_size
    )
    expected = [
        inferers.sliding_window_inference(each[None], size, batch_size, by_window, overlap, mode)[0]
        for each in volumes
    ]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("mode", ["constant", "gaussian"])
@pytest.mark.parametrize(
    ("space", "size"),
    [((40, 28), 8), ((4, 60), 8), ((60, 52, 44), 44), ((8, 12, 400), (16, 8, 40))],
)
def test_heads_of_other_resolutions_match_monai(mode, space, size):
    inferers = pytest.importorskip("monai.inferers")

    def as_tuple(windows):
        scaled = [nn.functional.interpolate(windows, scale_factor=x) for x in (0.5, 0.25, 2)]
        return by_window(windows), *map(by_window, scaled)

    def as_dict(windows):
        return dict(zip("acbd", as_tuple(windows), strict=True))

    (volume,) = volumes_of([(1, *space)])
    for fn in (as_tuple, as_dict, lambda windows: as_tuple(windows)[1]):
        (found,) = outputs(fn, [{"label": None, "image": volume}], size=size, mode=mode)
        expected = inferers.sliding_window_inference(volume[None], size, 1, fn, mode=mode)
        expected = tree_map_only(torch.Tensor, lambda each: each[0], expected)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_an_unpadded_network_gives_its_output_on_the_padded_volume():
    def job():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(2, 3, (3, 5)), nn.Tanh(), nn.Conv2d(3, 2, 3))
        volumes = volumes_of(SHAPES)
        expected = [model(nn.functional.pad(each, (3, 3, 2, 2))) for each in volumes]
        with pytest.raises(ValueError, match=r"\[8, 12\] into \[4, 6\]. Pass margin"):
            outputs(model, volumes, size=(8, 12))
        for options in ({"size": 14}, {"size": (-1, 12), "margin": (2, 3)}):
            found = outputs(model, volumes, mode="gaussian", **options)
            torch.testing.assert_close(found, [] if instep.rank() else expected)

    run(job, 3)


def test_labels_come_from_the_nearest_window():
    def first_voxel(windows):
        return {"label": windows[..., :1].expand_as(windows).to(torch.int16), "score": windows}

    (found,) = outputs(first_voxel, [torch.arange(8.0)[None]], size=4, overlap=0.5)
    assert found["label"].dtype == torch.int16
    assert found["label"].tolist() == [[0, 0, 0, 2, 2, 4, 4, 4]]
    posts = {"score": lambda scores: scores[0] > 5}
    (found,) = outputs(first_voxel, [torch.arange(8.0)[None]], size=4, post=posts)
    assert found["score"].tolist() == [False] * 6 + [True] * 2


def test_post_and_large_windows_have_the_bits_of_one_process(hosts):
    def job():
        def post(scores):
            voxels.append(scores[0].numel())
            return scores.softmax(0).sigmoid()

        voxels, volumes = [], volumes_of([(1, 101, 60, 53), (1, 50, 30, 333)])
        options = {"size": 47, "overlap": 0.5, "mode": "gaussian", "batch_size": 2}
        return outputs(by_window, volumes, post=post, **options), sum(voxels)

    (expected, voxels), found = job(), run(job, 3, hosts=hosts)
    torch.testing.assert_close(found[0][0], expected, rtol=0, atol=0)
    assert voxels == sum(each[0].numel() for each in expected) == sum(n for _, n in found)
    assert all(voxels / 5 < own < voxels / 2 for _, own in found)


@pytest.mark.parametrize("space", [(512, 64, 64), (64, 512, 64), (64, 64, 512)])
def test_with_post_and_a_mapped_scan_memory_follows_a_slab(tmp_path, space):
    def job():
        def fn(windows):
            return -(windows - torch.arange(64.0).view(-1, 1, 1, 1)).abs()

        scan = np.memmap(tmp_path / "scan", ">i2", "w+", shape=(1, *space))
        scan[0] = np.random.default_rng(0).integers(64, size=space)
        labels, before = torch.tensor(scan[0].astype("u1")), reset_peak_memory()
        (found,) = outputs(fn, [scan], size=32, overlap=0.1, post=lambda x: x.max(0)[1].byte())
        assert torch.equal(found, labels)
        return (peak_memory() - before) >> 20

    assert run(job, 1)[0] < 280  # All scores take 512.


def test_an_array_is_read_window_by_window():
    class InAFile:
        shape = (1, 100, 100)

        def __getitem__(self, cuts):
            return np.ones(self.shape, "f4")[cuts] if cuts[1].stop - cuts[1].start == 10 else None

    assert torch.equal(outputs(abs, [InAFile()], size=10)[0], torch.ones(1, 100, 100))


@pytest.mark.parametrize("backend", ["instep", "gloo"])
def test_a_sharded_model_gives_the_bits_of_the_whole_one(backend):
    def predicted(sharded):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(2, 5, 3), nn.Tanh(), nn.Conv2d(5, 3, 3, padding=1))
        for unit in (model[0], model[2], model) if sharded else ():
            fully_shard(unit, mesh=init_device_mesh("cpu", (3,)))

        def fail(*_):
            if instep.rank() == 1:
                raise KeyError("here")

        if sharded:
            error = KeyError if instep.rank() == 1 else instep.RemoteError
            with model[0].register_forward_hook(fail), pytest.raises(error, match="here"):
                outputs(model, volumes_of(SHAPES), size=8)
            with pytest.raises(ValueError, match=r"volume 1.*empty"):
                outputs(model, volumes_of([(2, 6, 6), (2, 0, 6)]), size=8)
            for _ in instep.predict_windows(model, volumes_of(SHAPES), size=8):
                break
        return [outputs(model, volumes_of(SHAPES[:n]), size=8, batch_size=2) for n in (5, 3)]

    found = run(predicted, 3, True, backend=backend)[0]
    torch.testing.assert_close(found, predicted(False), rtol=0, atol=0)


def test_the_values_of_a_small_case():
    (found,) = outputs(
        lambda x: x.cumsum(2), [torch.tensor([[1.0, 2, 3, 4, 5]])], size=3, overlap=0.5
    )
    assert found.tolist() == [[1, (3 + 2) / 2, pytest.approx((6 + 5 + 3) / 3), (9 + 7) / 2, 12]]


@pytest.mark.parametrize(
    ("given", "kept"),
    [(torch.float64,) * 2, (torch.bfloat16, torch.float32), (torch.bool,) * 2],
)
def test_types_arrays_and_four_dimensions(given, kept):
    volume = np.arange(2 * 3 * 4 * 5 * 2).astype(">i2").reshape(2, 3, 4, 5, 2)[:, ::-1]
    (found,) = outputs(lambda x: x.to(given), [volume], size=np.int64(3), mode="gaussian")
    torch.testing.assert_close(found, torch.from_numpy(volume.astype("i2")).to(given).to(kept))
    assert outputs(abs, [], size=3) == []


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return len(SHAPES)

    def __getitem__(self, index):
        return torch.rand(SHAPES[index]) + np.random.rand()


def with_random_draws(root=0, group=None):
    """An output depends on its batch, lies in memory that is reused, and takes any time."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.Dropout(0.1))
    memory, pace = torch.empty(3, 3, 8, 8), random.Random(instep.rank())

    def fn(windows):
        time.sleep(pace.random() / 500)
        return memory[: len(windows)].copy_(model(windows.sub_(windows.mean())))

    options = {"size": 8, "overlap": 0.6, "mode": "gaussian", "batch_size": 3, "eval": False}
    return outputs(fn, Noisy(), model=model, root=root, group=group, **options)


@pytest.mark.parametrize("backend", ["instep", "gloo"])
def test_the_bits_are_those_of_one_process(backend, hosts):
    def job():
        group = dist.new_group([1, 2])
        return with_random_draws(2), with_random_draws(0, group) if instep.rank() else []

    (expected,) = run(with_random_draws, 1)
    assert [each.shape[1:] for each in expected] == [shape[1:] for shape in SHAPES]
    found = run(job, 3, backend=backend, hosts=hosts)
    torch.testing.assert_close(found, [([], []), ([], expected), (expected, [])], rtol=0, atol=0)


def test_a_ddp_model_on_a_device_and_the_modes_in_the_loop(rig):
    def job():
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
        volumes = volumes_of([(1, 9, 4), (1, 4, 4)])
        expected = [layers[0](each).detach() for each in volumes]
        model = DistributedDataParallel(layers.to(rig.device))
        on_device = [each.to(rig.device) for each in volumes]

        def post(scores):
            assert scores.device.type == rig.device
            return scores

        for index, output in instep.predict_windows(model, on_device, size=4, post=post):
            assert layers.training and torch.is_grad_enabled()
            torch.testing.assert_close(output, expected[index], rtol=1e-3, atol=1e-3)
            expected[index] = None
        model(on_device[1]).sum().backward()
        return expected

    assert run(job, 2, backend=rig.backend)[0] == [None, None]


def test_a_slow_rank_takes_fewer_batches(hosts):
    def job():
        calls = []

        def fn(windows):
            calls.append(time.sleep(0.01 * instep.rank()))
            return windows

        outputs(fn, [torch.ones(1, 130)], size=1)
        return len(calls)

    fast, slow = run(job, 2, hosts=hosts)
    assert fast + slow == 130 and fast > slow


@pytest.mark.parametrize("backend", ["instep", "gloo"])
def test_collectives_in_fn_or_in_the_loop_are_refused(backend):
    def job():
        with pytest.raises((ValueError, instep.RemoteError), match=r"fn makes a .*test_windows"):
            outputs(lambda x: dist.all_reduce(x) or x, [torch.ones(1, 2)], size=1)
        for results in (
            lambda: instep.predict_windows(abs, torch.ones(500, 1, 2), size=1),
            lambda: instep.assemble([(0, instep.rank(), torch.ones(1))], sizes=[2]),
        ):
            for _ in results():
                with pytest.raises(ValueError, match=r"the loop over .* after the loop"):
                    dist.all_reduce(torch.ones(1))
                break
        return instep.combine(1)

    assert run(job, 2, backend=backend) == [2, 2]


@pytest.mark.parametrize("lagging", [0, 1])
def test_the_roots_memory_is_bounded_when_a_rank_lags(lagging):
    def job():
        def fn(windows):
            time.sleep(1 if next(calls) == 3 and instep.rank() == lagging else 0.001)
            return windows.expand(-1, 16, -1, -1)

        volumes = torch.arange(60.0).view(-1, 1, 1, 1).expand(-1, 1, 384, 384)
        calls, before = itertools.count(), reset_peak_memory()
        for index, output in instep.predict_windows(fn, volumes, size=128, overlap=0):
            assert output.min() == output.max() == index
        return (peak_memory() - before) >> 20

    root, sender = run(job, 2)
    print(f"growth in MiB: root {root}, sender {sender}")
    assert max(root, sender) < 220  # A turn takes 32 a rank, and an output 9; all outputs take 540.


def test_what_does_not_fit_is_a_value_error_on_every_rank(hosts):
    def job():
        def check(text, fn=abs, volumes=volumes_of(SHAPES), before=0, **options):  # noqa: B008
            seen = []
            with pytest.raises(ValueError, match=text):
                seen.extend(instep.predict_windows(fn, volumes, **{"size": 4, **options}))
            assert len(seen) == (0 if instep.rank() else before)

        def only_in_volume_1(change):
            return lambda x: change(x) if x[:, :, -1].count_nonzero() == 0 else x

        check(r"volume 0, of shape \[2, 23, 17\]: size must be at least 1, not 0", size=(4, 0))
        check("volume 0.* 2 dimensions after its channels, but size has 3", size=(4, 4, 4))
        check("volume 0.* but overlap has 1", overlap=[0.5])
        for overlap in (1, -0.1, float("nan")):
            check("volume 0.*overlap must be", overlap=overlap)
        check('mode must be "constant" or "gaussian"', mode="linear")
        check("volume 2.*empty", volumes=volumes_of([(1, 9), (1, 5), (1, 0)]), before=2)
        check("volume 1.*dimension of channels", volumes=volumes_of([(1, 9), (9,)]), before=1)
        for change, text in (
            (lambda x: x[..., 1:], r"\[4, 4\] into \[4, 3\]. Pass margin"),
            (lambda x: x[:, 0], "must return the shape"),
            (lambda x: x.repeat(2, 1, 1, 1), "must return the shape"),
            (lambda x: (x, [x]), "not list"),
            (lambda x: x * 1j, "real numbers"),
        ):
            check(f"volume 1, .*{text}", only_in_volume_1(change), before=1)
        check("volume 0 has no 'image'; pass one of ..t1.. as key", volumes=[{"t1": 0}])
        check("volume 0.*voxel by voxel", post=lambda x: x.sum(1))
        check("volume 0.*post has the key 'a'", post={"a": abs})
        check("volume 0.*leaves nothing", margin=2)
        steps = [torch.arange(1, 41).view(1, 40) // 40 + 1]
        check("1 channels .* but 2 channels", lambda x: x.repeat(1, int(x.max()), 1), steps)

    run(job, 3, hosts=hosts)


def test_volumes_whose_shapes_differ_between_ranks_are_refused():
    class Volumes:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return torch.ones(1, 4 + 2 * (index == 0) * instep.rank())

    expect(launch(lambda: outputs(abs, Volumes(), size=2), 2), ValueError, None, "other shapes")


def test_an_exception_reaches_all_ranks_and_leaves_the_group_usable(hosts):
    class Broken(list):
        def __getitem__(self, index):
            return {}[index] if index == 2 and instep.rank() == self.culprit else self.copy()[index]

    def job():
        for culprit in (0, 2):
            fails = instep.rank() == culprit

            def fn(windows, fails=fails):
                time.sleep(0.01)
                return {}[2] if fails else windows

            broken = Broken(volumes_of([(1, 3), (1, 3), (1, 10**5)]))
            type(broken).culprit = culprit
            for arguments in ((fn, [torch.ones(1, 10**5)]), (abs, broken)):
                with pytest.raises(KeyError if fails else instep.RemoteError):
                    outputs(*arguments, size=1)
        for _ in range(70):  # More than a group has counters.
            for _ in instep.predict_windows(abs, torch.ones(10**4, 1, 2), size=1):
                break
        return instep.all_gather(instep.rank())

    assert run(job, 3, hosts=hosts) == [[0, 1, 2]] * 3


@pytest.mark.parametrize("victim", [0, 2])
def test_a_lost_rank_is_named_on_all_others(victim, hosts):
    def fn(windows):
        time.sleep(0.01)
        return die() if instep.rank() == victim else windows

    outcomes = launch(lambda: outputs(fn, [torch.ones(1, 10**5)], size=1), 3, hosts=hosts, limit=30)
    expect(outcomes[:victim] + outcomes[victim + 1 :], instep.PeerLostError, [victim])


@pytest.mark.parametrize("what", ["size", "volumes"])
def test_ranks_that_differ_get_a_mismatch(what):
    def job():
        odd = {what: instep.rank()}
        outputs(abs, [torch.ones(1, 9) + odd.get("volumes", 0)], size=2 + odd.get("size", 0))

    expect(launch(job, 2), instep.MismatchError, None, "predict_windows(")
