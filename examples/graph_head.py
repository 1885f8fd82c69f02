"""A graph convolutional network (Kipf and Welling) whose first layer runs on all ranks.

Each rank encodes its share of the nodes. The graph convolutions need all embeddings at once, and
run on rank 0.

    torchrun --nproc-per-node 2 examples/graph_head.py [--data cora.npz] [--seeds 10]
"""

import argparse
import statistics
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import instep

HIDDEN = 16
BATCH_SIZE = 512


class Graph(NamedTuple):
    features: Tensor  # (nodes, words), not negative
    labels: Tensor
    edges: Tensor  # (edges, 2), undirected
    train: Tensor  # Node numbers
    test: Tensor


def load_graph(path: str) -> Graph:
    import numpy

    with numpy.load(path) as arrays:
        if missing := [name for name in Graph._fields if name not in arrays]:
            raise SystemExit(f"{path} has no array called {' or '.join(missing)}")
        return Graph(*(torch.from_numpy(arrays[name]) for name in Graph._fields))


def generate_graph(nodes: int = 1200, classes: int = 4, words: int = 200) -> Graph:
    """Nodes mostly link to their own class, and use its words a little more often."""
    torch.manual_seed(0)
    labels = torch.arange(nodes) % classes
    own_word = labels[:, None] == torch.arange(words) % classes
    features = torch.rand(nodes, words) < torch.where(own_word, 0.08, 0.04)
    linked = torch.rand(nodes, nodes) < torch.where(labels[:, None] == labels, 0.02, 0.002)
    return Graph(
        features, labels, linked.triu(1).nonzero(), *torch.arange(nodes).tensor_split([80])
    )


def normalised_adjacency(graph: Graph) -> Tensor:
    loops = torch.arange(len(graph.labels)).expand(2, -1)
    links = torch.cat([graph.edges.T, graph.edges.T.flip(0), loops], 1).unique(dim=1)
    weights = links[0].bincount().rsqrt()[links].prod(0)
    return torch.sparse_coo_tensor(links, weights, check_invariants=True).coalesce()


class Encoder(nn.Module):
    """Dropout and a linear map on sparse features. A large model would take its place."""

    def __init__(self, words: int) -> None:
        super().__init__()
        self.weight = nn.init.xavier_uniform_(nn.Parameter(torch.empty(words, HIDDEN)))

    def forward(self, features: Tensor) -> Tensor:
        features = features.coalesce().clone()
        F.dropout(features.values(), 0.5, self.training, inplace=True)
        return features @ self.weight


class Head(nn.Module):
    def __init__(self, adjacency: Tensor, classes: int) -> None:
        super().__init__()
        self.adjacency = adjacency  # Not a buffer, which would be sent to every rank at each step.
        self.weight = nn.init.xavier_uniform_(nn.Parameter(torch.empty(HIDDEN, classes)))

    def forward(self, embeddings: Tensor) -> Tensor:
        hidden = F.dropout((self.adjacency @ embeddings).relu(), 0.5, self.training)
        return self.adjacency @ (hidden @ self.weight)


def train(graph: Graph, seed: int, epochs: int) -> float:
    """Returns the test accuracy."""
    features = F.normalize(graph.features.float(), p=1)
    own_nodes = torch.arange(instep.rank(), len(features), instep.world_size())
    batches = [(ids, features[ids].to_sparse()) for ids in own_nodes.split(BATCH_SIZE)]

    torch.manual_seed(seed)  # The same weights on every rank,
    encoder = Encoder(features.shape[1])
    head = Head(normalised_adjacency(graph), int(graph.labels.max()) + 1)
    torch.manual_seed(int(torch.randint(2**62, ())) + instep.rank())  # but its own dropout.
    optimizer = torch.optim.Adam(
        [{"params": encoder.parameters(), "weight_decay": 5e-4}, {"params": head.parameters()}],
        0.01,
    )

    def loss(embeddings: Tensor) -> Tensor:
        return F.cross_entropy(head(embeddings)[graph.train], graph.labels[graph.train])

    def accuracy(embeddings: Tensor) -> Tensor:
        return (head(embeddings).argmax(1) == graph.labels)[graph.test].float().mean()

    for _ in range(epochs):
        optimizer.zero_grad()
        instep.global_step(encoder, batches, loss, head=head)
        optimizer.step()
    encoder.eval()
    head.eval()
    with torch.no_grad():
        return instep.global_step(encoder, batches, accuracy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help=f"an .npz file with {', '.join(Graph._fields)}")
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=1, help="the number of runs")
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    graph = load_graph(arguments.data) if arguments.data else generate_graph()

    instep.init()
    accuracies = []
    for seed in range(arguments.seeds):
        accuracies.append(100 * train(graph, seed, arguments.epochs))
        if instep.rank() == 0:
            print(f"seed {seed}: test accuracy {accuracies[-1]:.1f}%", flush=True)
    if instep.rank() == 0 and len(accuracies) > 1:
        print(f"mean {statistics.mean(accuracies):.1f}% ± {statistics.stdev(accuracies):.1f}")


if __name__ == "__main__":
    main()
