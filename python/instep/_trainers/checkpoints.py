"""What a Trainer needs to go on after a kill: a whole checkpoint, its position, and its shards."""

import contextlib
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from instep._checkpoint.checkpoint import load, save
from instep._ops.values import once
from instep._torch import fsdp
from instep._train.steps import Steps

POSITION = "_StepsPosition"
_SHARDS = "instep"


class StepsPosition(transformers.TrainerCallback):  # type: ignore[misc]
    """Keeps the steps' state in trainer_state.json, so that a changed batch size is noticed."""

    def on_train_begin(
        self, args: Any, state: Any, control: Any, *, train_dataloader: Steps, **_: Any
    ) -> None:
        saved = state.stateful_callbacks.get(POSITION)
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
        state.stateful_callbacks[POSITION] = {**now, "generator": generator}


class Resuming(transformers.Trainer):  # type: ignore[misc]
    """transformers cannot store the optimiser of a model that the program has sharded, nor tied
    weights whose shards are uneven."""

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """transformers' own, but True takes the newest checkpoint that a kill has not cut short."""
        if resume_from_checkpoint is True and any(Path(self.args.output_dir).glob("checkpoint-*")):
            resume_from_checkpoint = once(lambda: _newest_whole(Path(self.args.output_dir)))
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """transformers' own. Collective for a sharded model, which rank 0 gathers in CPU memory."""
        if not self._is_sharded():
            return super().save_model(output_dir, _internal_call)  # type: ignore[no-any-return]
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        whole = get_model_state_dict(self.model, options=options)
        first: dict[int, Any] = {}
        for name, each in self.model.named_parameters(remove_duplicate=False) if whole else ():
            whole[name] = first.setdefault(id(each), whole[name])  # Tied again.
        once(lambda: self._save(output_dir or self.args.output_dir, whole))

    def _is_sharded(self) -> bool:
        return any(map(fsdp.is_fsdp2, self.model.modules()))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._is_sharded():
            return super()._save_optimizer_and_scheduler(output_dir)  # type: ignore[no-any-return]
        state = {"model": self.model, "optimizer": self.optimizer, "schedule": self.lr_scheduler}
        save(state, Path(output_dir, _SHARDS))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        state = {"optimizer": self.optimizer, "schedule": self.lr_scheduler}
        if checkpoint is None or not load(state, Path(checkpoint, _SHARDS)):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        shards = Path(resume_from_checkpoint, _SHARDS)
        if self._is_sharded() and load({"model": self.model}, shards):
            return
        if self._is_sharded() and not self.is_fsdp_enabled:
            raise ValueError(
                f"{resume_from_checkpoint} was saved from a whole model, or with save_only_model, "
                "so a sharded one cannot go on from it. Resume without fully_shard"
            )
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if not self._is_sharded():
            return super()._load_best_model()  # type: ignore[no-any-return]
        self._load_from_checkpoint(self.state.best_model_checkpoint)


def _newest_whole(folder: Path) -> str | None:
    """The trainer's state is written last."""
    steps = {}
    for path in folder.glob("checkpoint-*/trainer_state.json"):
        with contextlib.suppress(ValueError, KeyError):
            steps[json.loads(path.read_bytes())["global_step"]] = str(path.parent)
    return steps[max(steps)] if steps else None
