"""Splits a data set among simulated clients."""

import collections
import itertools
import math
import random
from collections.abc import Sequence
from typing import Any, overload

from instep._support import checks

Parts = list[list[int]]


@overload
def partition(
    labels: Any,
    clients: int,
    *,
    scheme: str = ...,
    alpha: float = ...,
    seed: int = ...,
    shards: int = ...,
) -> Parts: ...
@overload
def partition(
    labels: Any,
    clients: int,
    *,
    scheme: str = ...,
    alpha: float = ...,
    seed: int = ...,
    shards: int = ...,
    test_labels: Any,
) -> tuple[Parts, Parts]: ...
def partition(
    labels: Any,
    clients: int,
    *,
    scheme: str = "dirichlet",
    alpha: float = 0.5,
    seed: int = 0,
    shards: int = 2,
    test_labels: Any = None,
) -> Parts | tuple[Parts, Parts]:
    """Splits a data set among clients: each sample goes to exactly one, and none is empty. Local.

    Args:
        labels: Each sample's class, a number or string; as a list, array or tensor.
        clients: How many parts to make.
        scheme: "iid" deals the samples at random. "dirichlet" splits each class in shares drawn
            from Dirichlet(`alpha`). "shards" sorts by label, and deals out equal runs.
        alpha: For "dirichlet"; lower is more skewed.
        seed: The same seed gives the same split, on every rank.
        shards: For "shards", the runs that each client gets.
        test_labels: Those of a test set, to be split with each client's own mix of classes.

    Returns:
        A sorted list of indices for each client. With `test_labels`, those lists and the lists
        of test indices, of which a very small client's may be empty.

    Raises:
        TypeError, ValueError: An argument is wrong, a label is NaN, or the samples are too few.
    """
    classes = _classes("labels", labels)
    clients = checks.integer("clients", clients, 1)
    generator = random.Random(str(checks.integer("seed", seed)))  # As numbers, 1 and -1 are one.
    checks.choice("scheme", scheme, ("iid", "dirichlet", "shards"))
    parts = _split(list(classes.values()), clients, scheme, alpha, shards, generator)
    if test_labels is None:
        return parts
    return parts, _split_alike(parts, classes, _classes("test_labels", test_labels), generator)


def _split(
    classes: Parts, clients: int, scheme: str, alpha: float, shards: int, generator: random.Random
) -> Parts:
    count = sum(map(len, classes))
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


def _split_alike(
    parts: Parts,
    classes: dict[Any, list[int]],
    tests: dict[Any, list[int]],
    generator: random.Random,
) -> Parts:
    """Each client gets the same share of a class's test samples as of its training samples."""
    owners = {index: client for client, part in enumerate(parts) for index in part}
    alike: Parts = [[] for _ in parts]
    for label, members in tests.items():
        if label not in classes:
            raise ValueError(f"test_labels has the class {label!r}, which labels lacks")
        generator.shuffle(members)
        counts = collections.Counter(owners[index] for index in classes[label])
        _share_out(members, [counts[client] for client in range(len(parts))], alike)
    return [sorted(part) for part in alike]


def _share_out(members: list[int], shares: Sequence[float], parts: Parts) -> None:
    bounds = list(itertools.accumulate(shares))
    cuts = [0, *(round(len(members) * bound / bounds[-1]) for bound in bounds)]
    for part, (start, stop) in zip(parts, itertools.pairwise(cuts), strict=True):
        part += members[start:stop]


def _classes(name: str, labels: Any) -> dict[Any, list[int]]:
    """The indices of each label, in the labels' order."""
    if len(getattr(labels, "shape", (0,))) != 1:
        raise ValueError(f"{name} must have one dimension, not the shape {list(labels.shape)}")
    members: dict[Any, list[int]] = {}
    try:
        for index, label in enumerate(labels.tolist() if hasattr(labels, "tolist") else labels):
            label = label.tolist() if hasattr(label, "tolist") else label
            if label != label:
                raise ValueError(f"{name[:-1]} {index} is NaN")
            members.setdefault(label, []).append(index)
        return {label: members[label] for label in sorted(members)}
    except TypeError as error:
        raise TypeError(f"{name} must be a sequence of numbers or of strings: {error}") from None


def _dirichlet(classes: Parts, clients: int, alpha: float, generator: random.Random) -> Parts:
    parts: Parts = [[] for _ in range(clients)]
    for members in classes:
        # Gamma(a) is Gamma(a + 1) * U^(1/a). As a logarithm it survives a tiny alpha.
        logs = [
            math.log(generator.gammavariate(alpha + 1, 1)) - generator.expovariate(1) / alpha
            for _ in parts
        ]
        highest = max(logs)
        _share_out(members, [math.exp(each - highest) for each in logs], parts)
    for part in parts:
        if not part:
            part.append(max(parts, key=len).pop())
    return parts
