"""Trains a ResNet that ends with the same bits on any ranks, however often it is stopped.

    torchrun --nproc-per-node 2 --max-restarts 3 examples/resumable_resnet.py [--data FOLDER]

It saves every few steps and on SIGTERM, and goes on from its checkpoint. Without Fashion-MNIST's
folder it takes scikit-learn's digits. The last line has a checksum of the weights and buffers.
"""

import argparse
import os
import signal
import threading
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import instep
from example_data import digits, fashion_mnist
from example_resnet import Augmented, as_images, resnet


def save(parts: dict[str, Any], path: Path) -> None:
    """A kill at any moment leaves the earlier checkpoint or the new one."""
    unfinished = path.with_name(f"{path.name}.unfinished")
    with unfinished.open("wb") as file:
        torch.save({name: part.state_dict() for name, part in parts.items()}, file)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def outlast_sigterm(_worker: int) -> None:
    """torchrun signals the loader's workers too, whose death would end a rank before it saves."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def say(text: str) -> None:
    if instep.rank() == 0:
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder of Fashion-MNIST's IDX files")
    parser.add_argument("--checkpoint", type=Path, default=Path("resnet.pt"))
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    parser.add_argument("--workers", type=int, default=0)
    args = parser.parse_args()

    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.set_num_threads(1)  # The bits depend on it, and torchrun's choice on the ranks.
    instep.init()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    train_x, train_y, test_x, test_y = fashion_mnist(args.data) if args.data else digits()
    steps = instep.Steps(
        Augmented(train_x, train_y),
        global_batch_size=100,
        micro_batch_size=20,
        shuffle=True,
        seed=0,
        num_workers=args.workers,
        worker_init_fn=outlast_sigterm,
    )
    torch.manual_seed(0)
    model = resnet().to(device)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, args.epochs * len(steps))
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "steps": steps}

    # Rank 0 alone reads, so the hosts need share no folder as long as its host is the same.
    saved = instep.once(
        lambda: torch.load(args.checkpoint, "cpu") if args.checkpoint.exists() else {}
    )
    for name, state in saved.items():
        parts[name].load_state_dict(state)
    say(f"starting at step {schedule.last_epoch} on {instep.world_size()} ranks")

    def loss_of(batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return cross_entropy(model(images.to(device)), labels.to(device))

    while steps.epoch < args.epochs:
        for step in steps:
            loss = step.backward(model, loss_of)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            stops = instep.combine(stopping.is_set(), op="max")  # One rank's signal stops all.
            if stops or schedule.last_epoch % args.save_every == 0:
                instep.once(lambda: save(parts, args.checkpoint))
                say(f"saved at step {schedule.last_epoch}, loss {loss:.4f}")
            if stops:
                raise SystemExit(128 + signal.SIGTERM)  # A failure, so that torchrun restarts.

    logits = instep.predict(
        lambda images: model(images.to(device)), as_images(test_x), batch_size=200, model=model
    )
    if logits is not None:
        values = torch.cat([each.flatten().double() for each in model.state_dict().values()])
        accuracy = (logits.argmax(1) == test_y).double().mean()
        say(f"accuracy {accuracy:.2%}, checksum {zlib.crc32(values.cpu().numpy()):08x}")


if __name__ == "__main__":
    main()
