"""transformers' Trainer on instep's loaders. `import instep` does not import this module."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import torch
import transformers
from accelerate.utils import find_batch_size, recursively_apply
from torch import Tensor, nn
from torch.utils.data import IterableDataset, RandomSampler

from instep._loading.loader import Loader
from instep._ops.combine import combine
from instep._ops.rows import all_gather_rows
from instep._support import checks
from instep._train.step import Step
from instep._train.steps import Steps

__all__ = ["Trainer"]

_IGNORED_LABEL = -100


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """A Trainer that trains to the same bits on any number of ranks, and evaluates exactly.

    Each optimiser step is one of `instep.Steps`, in micro-batches of `per_device_train_batch_size`.
    `self.args` is a copy, without gradient accumulation or `average_tokens_across_devices`, since
    a step does both.

    Args:
        *args: For transformers.Trainer.
        global_batch_size: The samples of one optimiser step, over all ranks. By default
            `per_device_train_batch_size` times `gradient_accumulation_steps` times the ranks.
        **kwargs: For transformers.Trainer.

    Raises:
        TypeError, ValueError: `global_batch_size` is bad, or a setting is not supported.

    Notes:
        - It refuses DeepSpeed, FSDP, tensor, context and sequence parallelism, several GPUs in one
          process, LOMO, `auto_find_batch_size`, `batch_eval_metrics`, `eval_use_gather_object`,
          `include_num_input_tokens_seen` and `batch_rebalance`.
        - Resuming with another `global_batch_size` is a ValueError. A checkpoint of transformers'
          own Trainer resumes in mid-epoch only with `ignore_data_skip=True`.
        - `evaluate` and `predict` give each prediction once, in order, and the mean loss over all
          items. `compute_loss` and `compute_loss_func` see one micro-batch, with its count as
          `num_items_in_batch`.
        - It overrides private parts of transformers' Trainer, which another release may change.
    """

    _evaluation: "_Evaluation | None" = None

    def __init__(self, *args: Any, global_batch_size: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.args: Any = copy.copy(self.args)
        self._refuse_unsupported()
        if global_batch_size is None:
            global_batch_size = super().get_total_train_batch_size(self.args)
        self.global_batch_size = checks.integer("global_batch_size", global_batch_size, 1)
        self.args.gradient_accumulation_steps = 1
        self.args.average_tokens_across_devices = False
        # transformers overlooks that GPT-2 and its like predict the next token too.
        names = {type(module).__name__ for module in self.model.modules()}
        self._loss_shifts_labels: bool = self._loss_shifts_labels or any(
            name.endswith("LMHeadModel") and not name.startswith("XL") for name in names
        )
        self.add_callback(_StepsPosition)

    def count_items(self, batch: Mapping[str, Any]) -> int | None:
        """What the loss of `batch` is a mean over: its labels other than -100, or None for samples.

        Override it for a loss that is averaged in another way.
        """
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, Tensor):
            return None
        if self._loss_shifts_labels and "shift_labels" not in batch:
            labels = labels[..., 1:]
        return int((labels != _IGNORED_LABEL).sum())

    def training_step(
        self, model: nn.Module, inputs: Step, num_items_in_batch: Any = None
    ) -> Tensor:
        """Backpropagates a whole step, and returns its loss. Collective."""
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        loss_fn = functools.partial(self._micro_batch_loss, model)
        loss = inputs.backward(model, loss_fn, self.accelerator.scaler)
        return torch.tensor(loss, device=self.args.device)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Step], num_batches: int, device: torch.device
    ) -> tuple[list[Step], None]:
        """The next step, which counts its items itself."""
        steps = list(itertools.islice(epoch_iterator, num_batches))
        if not all(isinstance(step, Step) for step in steps):
            raise TypeError("get_train_dataloader() must return an instep.Steps")
        return steps, None

    def get_resumed_dataloader(self, dataloader: Steps, num_batches: int) -> Steps:
        """The same steps, which have loaded their position from the checkpoint."""
        if _StepsPosition.__name__ not in self.state.stateful_callbacks:
            raise ValueError(
                "this checkpoint is from transformers' own Trainer, whose order is another. Set "
                "ignore_data_skip=True to begin its epoch again"
            )
        return dataloader

    def get_total_train_batch_size(self, args: Any) -> int:
        """`global_batch_size`."""
        return self.global_batch_size

    def floating_point_ops(self, inputs: Step) -> int:
        """Of this rank's micro-batches."""
        estimate = super().floating_point_ops
        return sum(estimate(batch) for _, batch in inputs)

    def evaluation_loop(
        self,
        dataloader: Loader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """transformers' loop, with each sample once in the predictions and the loss. Collective."""
        if not isinstance(dataloader, Loader):
            raise TypeError(f"evaluation needs an instep.Loader, not {type(dataloader).__name__}")
        self._evaluation = batches = _Evaluation(dataloader)
        self.gather_function = functools.partial(recursively_apply, batches.gather)
        output = super().evaluation_loop(
            batches, description, prediction_loss_only, ignore_keys, metric_key_prefix
        )
        loss_sum, count = combine((batches.loss_sum, batches.count))
        if count:
            output.metrics[f"{metric_key_prefix}_loss"] = loss_sum / count
        return output

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """transformers' step, whose loss is also added up."""
        count = self.count_items(inputs)
        loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        if loss is not None and self._evaluation is not None:
            self._evaluation.add(loss, count, inputs)
        return loss, logits, labels

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        epoch, steps = super()._init_training_state(*args, **kwargs)
        saved = self.state.stateful_callbacks.get(_StepsPosition.__name__)
        if saved is not None and not isinstance(self.train_dataset, Sized):
            epoch = saved["epoch"]  # Without a length, transformers takes it for the first.
        return epoch, steps

    def _micro_batch_loss(self, model: nn.Module, batch: Any) -> Any:
        count, inputs = self.count_items(batch), self._prepare_inputs(batch)
        items = None if count is None else torch.tensor(max(count, 1), device=self.args.device)
        with self.compute_loss_context_manager():
            loss = self.compute_loss(model, inputs, num_items_in_batch=items)
        if count is None:
            return loss
        # A model that takes its own mean gives NaN for a batch without labels.
        return (loss if count else loss.nan_to_num()) * count, count

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Any], Any] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Loader | Steps:
        args = self.args
        names = "num_workers", "pin_memory", "prefetch_factor", "multiprocessing_context"
        options = {name: getattr(args, f"dataloader_{name}") for name in names}
        options["seed"] = args.seed if args.data_seed is None else args.data_seed
        options["collate_fn"] = self._get_collator_with_removed_columns(
            self.data_collator, description
        )
        if sampler_fn is not None and not isinstance(dataset, IterableDataset):
            options.update(_order_of(sampler_fn(dataset), len(dataset)))
        if not is_training:
            return Loader(dataset, global_batch_size=batch_size * args.world_size, **options)
        return Steps(
            dataset,
            global_batch_size=self.global_batch_size,
            micro_batch_size=batch_size,
            drop_last=args.dataloader_drop_last,
            persistent_workers=args.dataloader_persistent_workers,
            **options,
        )

    def _refuse_unsupported(self) -> None:
        args = self.args
        settings = {
            "DeepSpeed": self.is_deepspeed_enabled,
            "FSDP": self.is_fsdp_enabled,
            "tensor, context or sequence parallelism": (
                self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1
            ),
            "several GPUs in one process; use torchrun": args.n_gpu > 1,
            "auto_find_batch_size": args.auto_find_batch_size,
            "batch_eval_metrics": args.batch_eval_metrics,
            "eval_use_gather_object": args.eval_use_gather_object,
            "include_num_input_tokens_seen": args.include_num_input_tokens_seen != "no",
            "batch_rebalance": args.train_sampling_strategy == "batch_rebalance",
            "LOMO": args.optim in ("lomo", "adalomo"),
        }
        for name, is_set in settings.items():
            if is_set:
                raise ValueError(f"instep.transformers.Trainer does not support {name}")


def _order_of(sampler: Any, length: int) -> dict[str, Any]:
    """instep's own shuffle is the same in every release of torch."""
    if type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == length:
        return {"shuffle": True}
    return {"sampler": sampler}


class _StepsPosition(transformers.TrainerCallback):  # type: ignore[misc]
    """Keeps the steps' state in trainer_state.json, so that a changed batch size is noticed."""

    def on_train_begin(
        self, args: Any, state: Any, control: Any, *, train_dataloader: Steps, **_: Any
    ) -> None:
        saved = state.stateful_callbacks.get(_StepsPosition.__name__)
        if saved is None or args.ignore_data_skip:
            return
        if (generator := saved["generator"]) is not None:
            generator = torch.tensor(generator, dtype=torch.uint8, device="cpu")
        train_dataloader.load_state_dict({**saved, "generator": generator})

    def on_step_end(
        self, args: Any, state: Any, control: Any, *, train_dataloader: Steps, **_: Any
    ) -> None:
        now = train_dataloader.state_dict()
        generator = None if now["generator"] is None else now["generator"].tolist()
        state.stateful_callbacks[_StepsPosition.__name__] = {**now, "generator": generator}


class _Evaluation:
    """One pass of a Loader as plain batches, whose fillers count for nothing."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self.dataset = loader, loader.dataset
        self._weight, self.loss_sum, self.count = 0.0, 0.0, 0

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for batch, weight in self._loader:
            self._weight = weight
            yield batch

    def gather(self, values: Tensor) -> Tensor:
        rows = torch.atleast_1d(values)
        return all_gather_rows(rows if self._weight else rows[:0])

    def add(self, loss: Tensor, count: int | None, batch: Any) -> None:
        if count is None:
            count = find_batch_size(batch)
        if self._weight and count:
            self.loss_sum += loss.item() * count
            self.count += count
