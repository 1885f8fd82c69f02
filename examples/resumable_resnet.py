"""Trains a ResNet that ends with the same bits on any ranks, however often it is stopped.

    instep run --ranks 2 examples/resumable_resnet.py [--data FOLDER]

It runs under torchrun too, and goes on from its checkpoint. Without Fashion-MNIST's folder it takes
scikit-learn's digits. The last line has a checksum of the weights and buffers.
"""

import argparse
import zlib
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import instep
from example_data import digits, fashion_mnist
from example_resnet import Augmented, as_images, resnet


def say(text: str) -> None:
    if instep.rank() == 0:
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder of Fashion-MNIST's IDX files")
    parser.add_argument("--checkpoint", type=Path, default=Path("resnet"))
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--workers", type=int, default=0)
    args = parser.parse_args()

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
    )
    torch.manual_seed(0)
    model = resnet().to(device)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, args.epochs * len(steps))
    state = {"model": model, "optimizer": optimizer, "schedule": schedule}

    def loss_of(batch: list[Tensor]) -> tuple[Tensor, int]:
        images, labels = (each.to(device) for each in batch)
        return cross_entropy(model(images), labels, reduction="sum"), len(labels)

    for epoch in steps.epochs(args.epochs, state, checkpoint=args.checkpoint):
        say(f"epoch {epoch} from step {schedule.last_epoch} on {instep.world_size()} ranks")
        for step in steps:
            step.backward(model, loss_of)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

    logits = instep.predict(
        lambda images: model(images.to(device)), as_images(test_x), batch_size=200
    )
    if logits is not None:
        values = torch.cat([each.flatten().double() for each in model.state_dict().values()])
        accuracy = (logits.argmax(1) == test_y).double().mean()
        say(f"accuracy {accuracy:.2%}, checksum {zlib.crc32(values.cpu().numpy()):08x}")


if __name__ == "__main__":
    main()
