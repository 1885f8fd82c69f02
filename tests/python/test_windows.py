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
from torch.nn.parallel import DistributedDataParallel

import instep
from harness import die, expect, launch, peak_memory, reset_peak_memory, run, wait_for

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


def test_the_values_of_a_small_case():
    (found,) = outputs(
        lambda x: x.cumsum(2), [torch.tensor([[1, 2, 3, 4, 5]])], size=3, overlap=0.5
    )
    assert found.tolist() == [[1, (3 + 2) / 2, pytest.approx((6 + 5 + 3) / 3), (9 + 7) / 2, 12]]


@pytest.mark.parametrize(
    ("given", "kept"),
    [(torch.float64,) * 2, (torch.bfloat16, torch.float32), (bool, torch.float32)],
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
        for index, output in instep.predict_windows(model, on_device, size=4):
            assert layers.training and torch.is_grad_enabled()
            torch.testing.assert_close(output, expected[index], rtol=1e-3, atol=1e-3)
            expected[index] = None
        model(on_device[1]).sum().backward()
        return expected

    assert run(job, 2, backend=rig.backend)[0] == [None, None]


def test_ranks_share_a_volume_and_work_ahead_while_the_root_is_busy(tmp_path, hosts):
    def job():
        def fn(windows):
            (tmp_path / f"rank {instep.rank()} has volume {int(windows.max())}").touch()
            if windows.max() == 0:
                wait_for(tmp_path / f"rank {1 - instep.rank()} has volume 0")
            time.sleep(0.01)
            return windows

        volumes = [torch.full((1, 4), float(index)) for index in range(200)]
        for index, _ in instep.predict_windows(fn, volumes, size=2, overlap=0):
            wait_for(tmp_path / "rank 1 has volume 199")
            return index

    assert run(job, 2, hosts=hosts, limit=30) == [0, None]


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
    assert max(root, sender) < 130  # The queue takes 32, and an output 9; all outputs take 540.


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
            (lambda x: x[..., 1:], r"\[1, channels, 4, 4\], but it returned \[1, 2, 4, 3\]"),
            (lambda x: x[:, 0], "must return the shape"),
            (lambda x: x.repeat(2, 1, 1, 1), "must return the shape"),
            (lambda x: (x, x), "not tuple"),
            (lambda x: x * 1j, "real numbers"),
        ):
            check(f"volume 1, .*{text}", only_in_volume_1(change), before=1)
        steps = [torch.arange(1, 41).view(1, 40) // 40 + 1]
        check("1 channels .* but 2 channels", lambda x: x.repeat(1, int(x.max()), 1), steps)

    run(job, 3, hosts=hosts)


def test_volumes_whose_shapes_differ_between_ranks_are_refused(tmp_path):
    class Volumes:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return torch.ones(1, 4 + 2 * (index == 0) * instep.rank())

    def fn(windows):
        (tmp_path / str(instep.rank())).touch()
        wait_for(tmp_path / str(1 - instep.rank()))
        return windows

    expect(launch(lambda: outputs(fn, Volumes(), size=2), 2), ValueError, None, "other shapes")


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
