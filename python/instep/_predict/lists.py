"""Tells a list with an item for each sample from a list that is structure, such as a model's heads.

One batch cannot always tell: 2 heads for 2 samples look like 2 samples with 2 rows each. But the
length of a list of samples follows the batch's, and that of a structure does not.
"""

from collections.abc import Iterable
from typing import Any

from instep._predict.outputs import columns_of, is_array, is_column
from instep._torch import pytree
from instep._torch.pytree import Path


class Lists:
    """What the batches so far have shown of the lists in their outputs, by path."""

    def __init__(self, others: Iterable["Lists"] = ()) -> None:
        self.structure: set[Path] = set()
        self._of_samples: set[Path] = set()
        self._either: set[tuple[Path, int]] = set()  # With the batch's size.
        for other in others:
            self.structure |= other.structure
            self._of_samples |= other._of_samples
            self._either |= other._either

    def note(self, output: Any, samples: int, path: Path = ()) -> None:
        """Raises unless all of `output` has a row or an item for each sample."""
        for at, column in columns_of(output, path=path)[0].items():
            if isinstance(column, list) and _could_be_structure(column, samples):
                if len(column) == samples:
                    self._either.add((at, samples))
                else:
                    self.structure.add(at)
                for index, item in enumerate(column):
                    self.note(item, samples, (*at, index))
                continue
            _require_rows(at, column, samples)
            if isinstance(column, list):
                self._of_samples.add(at)

    def require_decided(self) -> None:
        """In batches of one, a list of one item is one of samples."""
        sizes: dict[Path, list[int]] = {}
        for path, samples in self._either:
            sizes.setdefault(path, []).append(samples)
        of_samples = self._of_samples | {
            path for path, seen in sizes.items() if len(seen) > 1 or seen == [1]
        }
        for path in sorted(sizes.keys() - self.structure, key=repr):
            if all(path[:length] not in of_samples for length in range(len(path) + 1)):
                raise ValueError(
                    f"predict() cannot tell whether the list in the output{pytree.subscripts(path)}"
                    f" has an item for each sample: it has {sizes[path][0]} items of as many rows "
                    "in every batch of that size. Return a model's heads as a tuple; for a list of "
                    "samples, stack them or choose another batch_size"
                )


def _could_be_structure(items: list[Any], samples: int) -> bool:
    return bool(items) and all(_has_rows(item, samples) for item in items)


def _has_rows(value: Any, samples: int) -> bool:
    if is_array(value):
        return bool(value.shape[:1] == (samples,))
    if is_column(value):
        is_list = isinstance(value, list)
        return len(value) == samples or (is_list and _could_be_structure(value, samples))
    columns = columns_of(value)[0]
    return () not in columns and _could_be_structure(list(columns.values()), samples)


def _require_rows(path: Path, column: Any, samples: int) -> None:
    name = f"the output{pytree.subscripts(path)}"
    if not is_column(column) and not is_array(column):
        raise TypeError(
            "fn must return a tensor, a list with an item per sample, or a dict, tuple or list of "
            f"those, but {name} is {type(column).__name__}"
        )
    count = "no" if getattr(column, "ndim", 1) == 0 else len(column)
    if count != samples:
        raise ValueError(f"{name} of fn has {count} rows for a batch of {samples} samples")
