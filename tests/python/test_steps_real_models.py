"""The same bits for a ResNet on Fashion-MNIST, a MONAI U-Net on MRI, and a job that is killed."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

import instep
from harness import ROOT, command, free_port, run
from steps_kit import assert_same_bits

FASHION = Path("/usr/share/datasets/fashion-mnist")
MRI = Path("/usr/share/mricron/templates")
EXAMPLE = ROOT / "examples/resumable_resnet.py"


def train(model, steps, loss_fn, precision, device="cpu"):
    """Adam, with a scale that is so high at first that a step is skipped."""
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler(device, 2.0**127, backoff_factor=2.0**-115)
    scaler = scaler if precision == "scaled" else torch.amp.GradScaler(device, enabled=False)
    first, losses = next(model.parameters()).clone(), []
    for _ in range(2):
        for step in steps:
            with torch.autocast(device, torch.bfloat16, enabled=precision != "float32"):
                losses.append(step.backward(model, lambda batch: 100 * loss_fn(batch), scaler))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert scaler.get_scale() == (2.0**12 if precision == "scaled" else 1)
    assert not torch.equal(first, next(model.parameters())) and losses[-1] == losses[-1]
    return losses, {name: each.cpu() for name, each in model.state_dict().items()}


def train_resnets(pixels, labels, device="cpu"):
    sys.path.insert(0, str(EXAMPLE.parent))
    from example_resnet import Augmented, resnet

    torch.backends.cudnn.deterministic = True
    results = []
    for precision in ("float32", "bfloat16", "scaled"):
        torch.manual_seed(0)
        model = resnet(4).to(device)
        options = {"global_batch_size": 28, "micro_batch_size": 4, "shuffle": True}
        steps = instep.Steps(Augmented(pixels, labels), **options)

        def loss(batch, model=model):
            return cross_entropy(model(batch[0].to(device)), batch[1].to(device))

        results.append(train(model, steps, loss, precision, device))
    return results


@pytest.mark.skipif(not FASHION.exists(), reason="needs dataset-fashion-mnist")
@pytest.mark.slow
def test_a_resnet_on_fashion_mnist(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    from example_data import fashion_mnist

    data = [each[:66].clone() for each in fashion_mnist(FASHION)[2:]]
    jobs = [run(train_resnets, ranks, *data) for ranks in (1, 2, 3, 5)]
    assert_same_bits(
        *(each for job in jobs for each in job), *run(train_resnets, 3, *data, hosts=2)
    )


@pytest.mark.gpu
def test_a_resnet_on_gpus():
    data = torch.rand(66, 784), torch.arange(66) % 10, "cuda"
    assert_same_bits(*run(train_resnets, 1, *data), *run(train_resnets, 2, *data))


@pytest.mark.skipif(not MRI.exists(), reason="needs mricron-data")
@pytest.mark.slow
def test_a_monai_unet_on_mri():
    def job():
        from monai import transforms
        from monai.data import Dataset
        from monai.losses import DiceCELoss
        from monai.networks.nets import UNet

        keys = ["image", "label"]
        files = {"image": MRI / "ch2.nii.gz", "label": MRI / "ch2bet.nii.gz"}
        loaded = transforms.LoadImaged(keys, ensure_channel_first=True)(files)
        image, brain = (loaded[key][:, ::4, ::4, ::4] for key in keys)
        augment = transforms.Compose(
            [
                transforms.RandSpatialCropd(keys, 16),
                transforms.RandFlipd(keys, 0.5),
                transforms.RandGaussianNoised("image", 0.8),
            ]
        )
        data = Dataset([{"image": image / 255, "label": (brain > 0).float()}] * 10, augment)
        dice, results = DiceCELoss(sigmoid=True), []
        # Subgroups, since each process takes long to import MONAI.
        for ranks in ([0], [1, 2], [0, 1, 2], [2, 3], range(5)):
            group = dist.new_group(list(ranks))
            for precision in ("float32", "scaled") if instep.rank() in ranks else ():
                torch.manual_seed(0)
                model = UNet(3, 1, 1, (4, 8), (2,), num_res_units=1, norm="batch", dropout=0.1)
                steps = instep.Steps(data, global_batch_size=7, micro_batch_size=1, group=group)

                def loss(batch, model=model):
                    return dice(model(batch["image"]).float(), batch["label"])

                results.append((precision, train(model, steps, loss, precision)))
        return results

    results = [each for rank in run(job, 5, hosts=[0, 0, 0, 1, 1], limit=240) for each in rank]
    for precision in ("float32", "scaled"):
        assert_same_bits(*(result for kind, result in results if kind == precision))


@contextlib.contextmanager
def machine(ranks, port, arguments):
    words = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    words += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(
        [*words, EXAMPLE, *arguments], env=environment, stdout=subprocess.PIPE, text=True
    ) as agent:
        limit = threading.Timer(200, kill_with_ranks, [agent])
        limit.start()
        try:
            yield agent
        finally:
            limit.cancel()
            kill_with_ranks(agent)


def kill_with_ranks(agent):
    if agent.poll() is None:
        ranks = Path(f"/proc/{agent.pid}/task/{agent.pid}/children").read_text().split()
        agent.kill()
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(int(rank), signal.SIGKILL)


@pytest.mark.slow
def test_the_example_saves_on_sigterm_under_torchrun_and_ends_with_an_unbroken_runs_bits(tmp_path):
    def lines(name):
        return command(sys.executable, EXAMPLE, "--checkpoint", tmp_path / name).stdout.splitlines()

    with machine(2, free_port(), ["--checkpoint", tmp_path / "broken", "--workers", "1"]) as agent:
        next(line for line in agent.stdout if line.startswith("epoch 1"))
        agent.terminate()
        agent.wait()
    (first, *_, last), (*_, unbroken) = lines("broken"), lines("whole")
    assert 15 < int(re.fullmatch(r"epoch \d from step (\d+) on 1 ranks", first)[1]) < 60
    assert last == unbroken and float(re.match(r"accuracy ([\d.]+)%", last)[1]) > 70
