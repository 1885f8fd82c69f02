"""What differs between the tasks: their labels, the layout of their outputs, and guesses."""

import math
import numbers
import reprlib
from typing import Any

import torch
from torch import Tensor

from instep._support import limits
from instep.active import _labels

NAMES = ("classification", "regression", "multilabel", "segmentation")

Guess = dict[str, Any]
"""The model's "label" as a person would give it, and for one class its "confidence"; or a "mask"
of indices into "classes"."""


def multi_hot(indices: list[int], classes: int) -> Tensor:
    label = torch.zeros(classes, dtype=torch.float32, device="cpu")
    label[indices] = 1
    return label


def checked_label(task: str, id: int, label: Any) -> Any:
    """A regression's label in floats; any other as it is."""
    if task != "regression":
        return label
    with limits.JOURNAL_LINE.guard(f"the label of sample {id}"):
        return _in_floats(id, label)


def _in_floats(id: int, label: Any) -> Any:
    if label is None:
        return None
    if isinstance(label, list | tuple):
        floats = [_in_floats(id, each) for each in label]
        return floats if isinstance(label, list) else tuple(floats)
    if isinstance(label, dict):
        return {key: _in_floats(id, each) for key, each in label.items()}
    if getattr(label, "ndim", 0):
        return label * 1.0
    number = label.item() if hasattr(label, "item") else label
    is_huge = isinstance(number, int) and number.bit_length() > 1023  # No float holds it.
    if is_huge or not isinstance(number, numbers.Real) or not math.isfinite(number):
        raise ValueError(
            f'the task is "regression", but the label of sample {id}, {reprlib.repr(label)}, is '
            "not a finite number"
        )
    return float(number)


def by_position(task: str, strategy: str, output: Tensor) -> Tensor:
    """A view of shape (samples, positions, passes, classes). One class stands for yes or no."""
    count, has_passes = len(output), strategy in ("bald", "variance")
    passes = output if has_passes else output[:, None]
    if strategy == "variance":
        needs, fits = "outputs of shape (samples, passes, ...)", passes.ndim >= 2
    elif task == "regression":
        raise ValueError(
            f'{strategy} needs classes; for "regression" use variance, coreset, random, or a '
            "function"
        )
    else:
        axes = ["samples", *["passes"] * has_passes, "classes"]
        needs = f"logits of shape ({', '.join(axes)}{', *space' * (task == 'segmentation')})"
        fits = passes.ndim > 3 if task == "segmentation" else passes.ndim == 3
    wants_two = task == "classification" and strategy != "variance"
    fits = fits and passes.numel() > 0 and passes.shape[1] > has_passes
    if not fits or (wants_two and passes.shape[2] < 2):
        two = ["two passes"] * has_passes + ["two classes"] * wants_two
        is_binary = wants_two and output.numel() == count
        raise ValueError(
            f"{strategy} needs {needs}{', with at least ' * bool(two)}{' and '.join(two)}, but "
            f"predict_fn returned {list(output.shape)}"
            + ("; put a column of zeros beside a binary classifier's logit" if is_binary else "")
        )
    classes = 1 if strategy == "variance" or task == "multilabel" else passes.shape[2]
    return passes.reshape(count, passes.shape[1], classes, -1).permute(0, 3, 1, 2)


def are_probabilities(values: Tensor) -> bool:
    """Of `by_position`'s view. The tolerance is for bfloat16."""
    least, greatest = values.aminmax()
    if not 0 <= least <= greatest <= 1:
        return False
    return values.shape[-1] == 1 or bool((values.sum(-1) - 1).abs().max() < 0.01)


def as_logits(values: Tensor, *, from_probabilities: bool) -> Tensor:
    """Of `by_position`'s view: contiguous, and with a class for "no" if it has one."""
    if values.shape[-1] == 1 and from_probabilities:
        values = torch.cat([1 - values, values], -1)
    elif values.shape[-1] == 1:
        values = torch.cat([-values, values], -1).clamp(max=0)  # Also right for infinite logits.
    return (values.log() if from_probabilities else values).contiguous()


def guesses(
    task: str, output: Tensor, classes: list[str] | None, is_probability: bool
) -> list[Any]:
    """A Guess or None for each sample. `output` is of shape (samples, passes, ...)."""
    if task == "segmentation" and classes and output.ndim == 5:
        return [_mask(passes, classes, is_probability) for passes in output]
    if not output.numel():
        return [None] * len(output)
    output = output.reshape(*output.shape[:2], -1)
    width = output.shape[2]
    if task == "regression" and width == 1:
        means = output.mean((1, 2)).tolist()
        return [{"label": mean} if math.isfinite(mean) else None for mean in means]
    if task not in ("classification", "multilabel") or not classes or width != len(classes):
        return [None] * len(output)
    if not is_probability:
        output = output.sigmoid() if task == "multilabel" else output.softmax(2)
    rows = output.mean(1).nan_to_num().tolist()
    if task == "multilabel":
        return [
            {"label": [n for n, p in zip(classes, row, strict=True) if p > 0.5]} for row in rows
        ]
    return [
        {"label": classes[row.index(max(row))], "confidence": round(max(row), 3)} for row in rows
    ]


def _mask(passes: Tensor, classes: list[str], is_probability: bool) -> Guess | None:
    """`passes` is of shape (passes, classes, height, width)."""
    values = as_logits(passes.movedim(1, -1), from_probabilities=is_probability)
    if values.shape[-1] != len(classes):
        return None
    return {
        "mask": _labels.encode(0, values.softmax(-1).mean(0).argmax(-1).int()),
        "classes": classes,
    }
