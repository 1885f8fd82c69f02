"""Brings what `predict_fn` returns into one form: logits, and perhaps embeddings."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def called(fn: Callable[[Any], Any], batch: Any) -> Any:
    """transformers' models take their batch as keywords."""
    is_theirs = isinstance(fn, nn.Module) and hasattr(getattr(fn, "module", fn), "main_input_name")
    return fn(**batch) if is_theirs and isinstance(batch, Mapping) else fn(batch)  # type: ignore[call-arg]


def plain(output: Any, batch: Any, task: str, *, embeds: bool) -> Any:
    """In place of transformers' output: its logits, or the pair with the embeddings."""
    if isinstance(output, tuple) and output and isinstance(output[0], Mapping):
        return plain(output[0], batch, task, embeds=False), *output[1:]
    if not isinstance(output, Mapping) or "logits" not in output:
        return output
    logits = output["logits"]
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    if task == "segmentation" and hasattr(output, "to_tuple") and logits.ndim == 3:
        logits = [each.T for each in _without_padding(logits, mask)]  # Their classes come last.
    if not embeds:
        return logits
    if not output.get("hidden_states"):
        raise TypeError(
            "this strategy needs embeddings: give the model output_hidden_states=True, or have "
            "predict_fn return the tuple (logits, embeddings)"
        )
    last = output["hidden_states"][-1]
    if last.ndim == 3:
        return logits, torch.stack([each.mean(0) for each in _without_padding(last, mask)])
    return logits, last.reshape(*last.shape[:2], -1).mean(2)


def _without_padding(tokens: Tensor, mask: Any) -> list[Tensor]:
    if not isinstance(mask, Tensor) or mask.shape != tokens.shape[:2]:
        return list(tokens)
    return [each[kept] for each, kept in zip(tokens, mask.to(tokens.device) != 0, strict=True)]


def logits(output: Any, count: int) -> Iterator[Tensor]:
    """The whole batch or, if its samples differ in shape, a batch for each."""
    values, what = (
        output[0] if isinstance(output, tuple) and output else output,
        "predict_fn's logits",
    )
    if isinstance(values, list) and len({getattr(each, "shape", ()) for each in values}) > 1:
        if len(values) != count:
            raise ValueError(f"{what} are a list of {len(values)} for a batch of {count} samples")
        return (tensor(each[None], 1, what, torch.float64) for each in values)
    return iter([torch.atleast_1d(tensor(values, count, what, torch.float64))])


def embeddings(output: Any, count: int) -> Tensor:
    if not isinstance(output, tuple) or len(output) != 2:
        raise TypeError(
            "this strategy needs predict_fn to return the tuple (logits, embeddings), not a "
            + (f"tuple of {len(output)}" if isinstance(output, tuple) else type(output).__name__)
        )
    rows = tensor(output[1], count, "predict_fn's embeddings", torch.float32)
    if rows.numel() == 0:
        raise ValueError(f"predict_fn's embeddings are empty: {list(rows.shape)}")
    return rows.view(count, -1)


def tensor(value: Any, count: int, what: str, dtype: torch.dtype) -> Tensor:
    """`value` as a contiguous CPU tensor, which must have `count` rows."""
    try:
        if isinstance(value, list) and value and isinstance(value[0], Tensor):
            value = torch.stack(value)
        found = value if isinstance(value, Tensor) else torch.as_tensor(value, dtype=dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{what} must be a tensor, not {type(value).__name__}") from error
    if found.is_complex():
        raise TypeError(f"{what} must be real, not {found.dtype}")
    if found.shape[:1] != (count,) and not (count == 1 and found.ndim == 0):
        raise ValueError(f"{what} have shape {list(found.shape)} for a batch of {count} samples")
    return found.detach().cpu().to(dtype).resolve_neg().contiguous()
