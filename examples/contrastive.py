"""Contrastive training under DDP, with every rank's samples as negatives.

Two towers learn to match generated pairs of vectors, which are two noisy views of the same hidden
factors. The numbers printed do not depend on the number of ranks.

    torchrun --nproc-per-node 2 examples/contrastive.py
"""

import argparse

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import instep

FEATURES = 32
BATCH_SIZE = 127  # Of all ranks together. It need not divide among them.
TEMPERATURE = 0.1


def generate_pairs(count: int) -> Tensor:
    """Of shape (count, 2, FEATURES)."""
    factors = torch.randn(count, 8) @ torch.randn(8, 2 * FEATURES) / 3
    return (factors.tanh() + 0.1 * torch.randn_like(factors)).view(count, 2, FEATURES)


class Towers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(FEATURES, 64), nn.GELU(), nn.Linear(64, 16)) for _ in range(2)
        )

    def forward(self, pairs: Tensor) -> Tensor:
        embeddings = [tower(pairs[:, side]) for side, tower in enumerate(self.towers)]
        return F.normalize(torch.stack(embeddings, 1), dim=2)


def similarities(model: nn.Module, pairs: Tensor) -> Tensor:
    """Of each first view with each second one. This rank encodes only its share of `pairs`."""
    own = pairs.tensor_split(instep.world_size())[instep.rank()]
    embeddings = instep.all_gather_rows(model(own))
    return embeddings[:, 0] @ embeddings[:, 1].T / TEMPERATURE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()

    instep.init()
    torch.manual_seed(0)
    train, test = generate_pairs(4500).split([4000, 500])
    model = DistributedDataParallel(Towers())
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for epoch in range(arguments.epochs):
        for pairs in train[torch.randperm(len(train))].split(BATCH_SIZE):
            logits, partners = similarities(model, pairs), torch.arange(len(pairs))
            loss = (F.cross_entropy(logits, partners) + F.cross_entropy(logits.T, partners)) / 2
            optimizer.zero_grad()
            loss.backward()  # No factor for the number of ranks.
            optimizer.step()
        with torch.no_grad():
            found = similarities(model, test).argmax(1) == torch.arange(len(test))
        if instep.rank() == 0:
            print(
                f"epoch {epoch}: loss {loss.item():.4f}, "
                f"finds its partner among {len(test)}: {found.float().mean():.1%}"
            )


if __name__ == "__main__":
    main()
