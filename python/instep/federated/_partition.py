"""Splits a data set among simulated clients."""

import itertools
import math
import random
from typing import Any

from instep._support import checks


def partition(
    labels: Any,
    clients: int,
    *,
    scheme: str = "dirichlet",
    alpha: float = 0.5,
    seed: int = 0,
    shards: int = 2,
) -> list[list[int]]:
    """Splits a data set among clients: each sample goes to exactly one, and none is empty. Local.

    Args:
        labels: Each sample's class, a number or string; as a list, array or tensor.
        clients: How many parts to make.
        scheme: "iid" deals the samples at random. "dirichlet" splits each class in shares drawn
            from Dirichlet(`alpha`). "shards" sorts by label, and deals out equal runs.
        alpha: For "dirichlet"; lower is more skewed.
        seed: The same seed gives the same split, on every rank.
        shards: For "shards", the runs that each client gets.

    Returns:
        A sorted list of indices for each client.

    Raises:
        TypeError, ValueError: An argument is wrong, a label is NaN, or the samples are too few.
    """
    classes = _classes(labels)
    count = sum(map(len, classes))
    clients = checks.integer("clients", clients, 1)
    generator = random.Random(str(checks.integer("seed", seed)))  # As numbers, 1 and -1 are one.
    checks.choice("scheme", scheme, ("iid", "dirichlet", "shards"))
    if count < clients:
        raise ValueError(f"{count} samples are too few for {clients} clients")
    for members in classes:
        generator.shuffle(members)
    if scheme == "dirichlet":
        alpha = checks.number("alpha", alpha, positive=True)
        return [sorted(part) for part in _dirichlet(classes, clients, alpha, generator)]
    order = list(itertools.chain(*classes))
    if scheme == "iid":
        generator.shuffle(order)
    total = clients * (1 if scheme == "iid" else checks.integer("shards", shards, 1))
    if count < total:
        raise ValueError(f"{count} samples are too few for {clients} clients of {shards} shards")
    runs = [order[count * i // total : count * (i + 1) // total] for i in range(total)]
    generator.shuffle(runs)
    return [sorted(itertools.chain(*runs[client::clients])) for client in range(clients)]


def _classes(labels: Any) -> list[list[int]]:
    """The indices of each label, in the labels' order."""
    if len(getattr(labels, "shape", (0,))) != 1:
        raise ValueError(f"labels must have one dimension, not the shape {list(labels.shape)}")
    members: dict[Any, list[int]] = {}
    try:
        for index, label in enumerate(labels.tolist() if hasattr(labels, "tolist") else labels):
            label = label.tolist() if hasattr(label, "tolist") else label
            if label != label:
                raise ValueError(f"label {index} is NaN")
            members.setdefault(label, []).append(index)
        return [members[label] for label in sorted(members)]
    except TypeError as error:
        raise TypeError(f"labels must be a sequence of numbers or of strings: {error}") from None


def _dirichlet(
    classes: list[list[int]], clients: int, alpha: float, generator: random.Random
) -> list[list[int]]:
    parts: list[list[int]] = [[] for _ in range(clients)]
    for members in classes:
        # Gamma(a) is Gamma(a + 1) * U^(1/a). As a logarithm it survives a tiny alpha.
        logs = [
            math.log(generator.gammavariate(alpha + 1, 1)) - generator.expovariate(1) / alpha
            for _ in parts
        ]
        highest = max(logs)
        bounds = list(itertools.accumulate(math.exp(each - highest) for each in logs))
        cuts = [0, *(round(len(members) * bound / bounds[-1]) for bound in bounds)]
        for part, (start, stop) in zip(parts, itertools.pairwise(cuts), strict=True):
            part += members[start:stop]
    for part in parts:
        if not part:
            part.append(max(parts, key=len).pop())
    return parts
