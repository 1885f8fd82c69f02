"""transformers' Trainer on instep's loaders. `import instep` does not import this module."""

import copy
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import torch
import transformers
from accelerate.utils import find_batch_size, recursively_apply
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from torch.utils.data import IterableDataset, RandomSampler

from instep._loading.loader import Loader
from instep._support import checks
from instep._train import losses
from instep._train.clipping import clip_grad_norm_
from instep._train.step import Step
from instep._train.steps import Steps
from instep._trainers import trl
from instep._trainers.checkpoints import POSITION, Resuming, StepsPosition
from instep._trainers.evaluation import Evaluation, WholeBatches

__all__ = ["Trainer"]


class Trainer(Resuming):
    """A Trainer that trains to the same bits on any number of ranks, and evaluates exactly.

    Each optimiser step is one of `instep.Steps`, in micro-batches of `per_device_train_batch_size`.
    `self.args` is a copy, without gradient accumulation or `average_tokens_across_devices`, since
    a step does both. It mixes into transformers' and TRL's subclasses, on either side:
    `class Exact(Trainer, Seq2SeqTrainer): ...`

    Args:
        *args: For transformers.Trainer.
        global_batch_size: The samples of one optimiser step, over all ranks. By default
            `per_device_train_batch_size` times `gradient_accumulation_steps` times the ranks.
        steps_args: More arguments for `Steps`, such as `merge`, `accumulate` or `deterministic`.
        **kwargs: For transformers.Trainer.

    Attributes:
        step: The latest step. `compute_loss` makes no collective calls, and can use `step.add`.

    Raises:
        TypeError, ValueError: `global_batch_size` is bad, or a setting is not supported.

    Notes:
        - The model may be sharded by FSDP2, through `fully_shard` or the `fsdp` argument.
        - It refuses DeepSpeed, FSDP1, tensor, context and sequence parallelism, several GPUs in one
          process, optimisers that step in the backward pass, `auto_find_batch_size`,
          `batch_eval_metrics`, `eval_use_gather_object`, `include_num_input_tokens_seen`,
          `batch_rebalance`, `split_batches`, and `average_tokens_across_devices=False`.
        - Resuming with another `global_batch_size` is a ValueError. A checkpoint of transformers'
          own Trainer resumes in mid-epoch only with `ignore_data_skip=True`.
        - `evaluate` and `predict` give each prediction once, in order, also with
          `dataloader_drop_last`, and the mean loss over all items. `compute_loss` and
          `compute_loss_func` see one micro-batch, with its count as `num_items_in_batch`.
    """

    step: Step | None = None
    _own_arguments: Mapping[str, Any] = {}

    def __init_subclass__(cls) -> None:
        """A class that comes before this one takes none of its arguments, so they go round it."""
        super().__init_subclass__()
        if "__init__" in vars(cls) or (inherited := cls.__init__) is Trainer.__init__:
            return

        def initialise(self: Trainer, *args: Any, **kwargs: Any) -> None:
            own: dict[str, Any] = {
                name: kwargs.pop(name)
                for name in ("global_batch_size", "steps_args")
                if name in kwargs
            }
            self._own_arguments = {**self._own_arguments, **own}
            inherited(self, *args, **kwargs)

        owner = next(each for each in cls.__mro__ if "__init__" in vars(each))
        if not issubclass(owner, Trainer):
            cls.__init__ = initialise  # type: ignore[method-assign]

    def __init__(
        self,
        *args: Any,
        global_batch_size: int | None = None,
        steps_args: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.args: Any = copy.copy(self.args)
        self._refuse_unsupported()
        self._steps_args = dict(self._own_arguments.get("steps_args", steps_args) or {})
        given = self._own_arguments.get("global_batch_size", global_batch_size)
        implied = super().get_total_train_batch_size(self.args)
        self.global_batch_size = checks.integer(
            "global_batch_size", implied if given is None else given, 1
        )
        if self.args.gradient_accumulation_steps > 1 and self.global_batch_size != implied:
            raise ValueError(
                f"global_batch_size is {given}, but gradient_accumulation_steps makes it "
                f"{implied}. Leave one of them out"
            )
        self.args.gradient_accumulation_steps = 1
        self.args.average_tokens_across_devices = False
        if self.args.optim == "adamw_torch_fused" and self.args.device.type == "cpu":
            # That kernel rounds an element by its place in the tensor, and so by the shards.
            self.args.optim = type(self.args.optim)("adamw_torch")
        if self._is_sharded() and not self.is_fsdp_enabled:
            self.is_distributed_loading_by_transformers = True  # So it is not wrapped in DDP.
        self.add_callback(StepsPosition)

    def count_items(self, batch: Mapping[str, Any]) -> int | None:
        """What the loss of `batch` is a mean over: its labels other than -100, or None for samples.

        Override it for a loss that is averaged in another way.
        """
        count = losses.count_items(self.model, batch)
        return None if count is None else int(count)

    def training_step(
        self, model: nn.Module, inputs: Step, num_items_in_batch: Any = None
    ) -> Tensor:
        """Backpropagates a whole step, and returns its loss. Collective."""
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        self.step, loss_fn = inputs, functools.partial(self._micro_batch_loss, model, inputs)
        loss = inputs.backward(model, loss_fn, self.accelerator.scaler)
        trl.log(self, "train", inputs.totals)
        period = self.args.torch_empty_cache_steps
        if period and self.state.global_step % period == 0:
            clear_device_cache()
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
        if POSITION not in self.state.stateful_callbacks:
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
        batches = Evaluation(
            dataloader, self.args.seed, self.args.process_index, self.args.world_size
        )
        self.gather_function = functools.partial(recursively_apply, batches.gather)
        # On the instance, since a subclass's own need not call this class's.
        own, step = (
            dict(vars(self)),
            functools.partial(self._evaluate_batch, batches, self.prediction_step),
        )
        self.prediction_step: Any = step
        try:
            output = super().evaluation_loop(
                batches, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        finally:
            del self.prediction_step
            if "prediction_step" in own:
                self.prediction_step = own["prediction_step"]
        trl.log(self, "eval", totals := batches.totals())
        if totals.get("count"):
            output.metrics[f"{metric_key_prefix}_loss"] = totals["loss"] / totals["count"]
        return output

    def _evaluate_batch(
        self,
        batches: Evaluation,
        step: Any,
        model: nn.Module,
        inputs: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        count = self.count_items(inputs)
        count = find_batch_size(inputs) if count is None else count
        with trl.noting(self, "eval", batches.add):
            loss, logits, labels = step(model, inputs, *args, **kwargs)
        if loss is not None and count:
            batches.add(loss=loss.item() * count, count=count)
        return loss, logits, labels

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """transformers overlooks that GPT-2 and its like predict the next token too."""
        counts = [self.count_items(each) for each in batch_samples]
        return (
            None
            if None in counts
            else torch.tensor(max(sum(filter(None, counts)), 1), device=device)
        )

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        self.accelerator.unscale_gradients()
        return clip_grad_norm_(model.parameters(), max(self.args.max_grad_norm, 0) or math.inf)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        return self._clip_grad_norm(model) if grad_norm is None else grad_norm

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        epoch, steps = super()._init_training_state(*args, **kwargs)
        saved = self.state.stateful_callbacks.get(POSITION)
        if saved is not None and not isinstance(self.train_dataset, Sized):
            epoch = saved["epoch"]  # Without a length, transformers takes it for the first.
        return epoch, steps

    def _micro_batch_loss(self, model: nn.Module, step: Step, batch: Any) -> Any:
        count, inputs = self.count_items(batch), self._prepare_inputs(batch)
        items = self._get_num_items_in_batch([batch], self.args.device)
        with trl.noting(self, "train", step.add), self.compute_loss_context_manager():
            loss = self.compute_loss(model, inputs, num_items_in_batch=items)
        if count is None:
            return loss
        # A model that takes its own mean gives NaN for a batch without labels.
        return (loss if count else loss.nan_to_num()).float() * count, count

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
        names = (
            "num_workers",
            "pin_memory",
            "prefetch_factor",
            "multiprocessing_context",
            "in_order",
        )
        options = {name: getattr(args, f"dataloader_{name}") for name in names}
        options["seed"] = args.seed if args.data_seed is None else args.data_seed
        collator = self.data_collator
        if isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ())):
            dataset = self._remove_unused_columns(dataset, description)
        else:
            collator = self._get_collator_with_removed_columns(collator, description)
        options["collate_fn"] = collator
        if sampler_fn is not None and not isinstance(dataset, IterableDataset):
            options.update(_order_of(sampler_fn(dataset), len(dataset)))
        if not is_training:
            return WholeBatches(dataset, global_batch_size=batch_size * args.world_size, **options)
        return Steps(
            dataset,
            global_batch_size=self.global_batch_size,
            micro_batch_size=batch_size,
            drop_last=args.dataloader_drop_last,
            persistent_workers=args.dataloader_persistent_workers,
            **options | self._steps_args,
        )

    def _refuse_unsupported(self) -> None:
        args = self.args
        settings = {
            "DeepSpeed": self.is_deepspeed_enabled,
            "FSDP1; set the version in fsdp_config to 2": (
                self.is_fsdp_enabled and self.accelerator.state.fsdp_plugin.fsdp_version != 2
            ),
            "tensor, context or sequence parallelism": (
                self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1
            ),
            "several GPUs in one process; use torchrun": args.n_gpu > 1,
            "auto_find_batch_size": args.auto_find_batch_size,
            "batch_eval_metrics": args.batch_eval_metrics,
            "eval_use_gather_object": args.eval_use_gather_object,
            "include_num_input_tokens_seen": args.include_num_input_tokens_seen != "no",
            "batch_rebalance": args.train_sampling_strategy == "batch_rebalance",
            f"{args.optim}, which steps in the backward pass": args.optim.endswith(
                ("lomo", "layerwise")
            ),
            "split_batches; pass global_batch_size": args.accelerator_config.split_batches,
            "average_tokens_across_devices=False": (
                args.world_size > 1 and not args.average_tokens_across_devices
            ),
        }
        kinds = type(self).__mro__
        for kind in kinds[kinds.index(Trainer) + 1 : kinds.index(transformers.Trainer)]:
            # TRL's own only adds the offloading.
            is_skipped = getattr(args, "activation_offloading", True) or not trl.is_of_trl(kind)
            if "training_step" in vars(kind):
                settings[
                    f"{kind.__name__}'s training_step after its own; list that class first"
                ] = is_skipped
        for name, is_set in settings.items():
            if is_set:
                raise ValueError(f"instep.transformers.Trainer does not support {name}")


def _order_of(sampler: Any, length: int) -> dict[str, Any]:
    """instep's own shuffle is the same in every release of torch."""
    if type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == length:
        return {"shuffle": True}
    return {"sampler": sampler}
