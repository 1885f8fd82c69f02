"""The file from which `rounds` resumes."""

import os
import pickle
from pathlib import Path
from typing import Any

import torch

from instep.federated._state import State, difference
from instep.federated._strategies import Strategy

_FORMAT = "instep.federated"
_VERSION = 1


class Checkpoint:
    """Rank 0's. `settings` are those that a resumed run must share."""

    def __init__(
        self, folder: Path, state: State, strategy: Strategy, settings: dict[str, Any]
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / "rounds.pt"
        self._state, self._strategy, self._settings = state, strategy, settings
        self._has_proved_loadable = False

    def restore(self, rounds: int) -> int:
        """Sets the model and the strategy's state, and returns the number of finished rounds."""
        if not self._path.exists():
            return 0
        saved = self._read()
        for name, value in self._settings.items():
            if saved["settings"][name] != value:
                raise ValueError(
                    f"{self._path} is of a run with {name}={saved['settings'][name]}, but this one "
                    f"has {name}={value}; use another folder to start afresh"
                )
        layout = saved["layout"]
        if layout != self._state.layout:
            change = difference(layout, "there", self._state.layout, "here")
            raise ValueError(f"{self._path} is of another model: {change}")
        if saved["rounds"] > rounds:
            raise ValueError(
                f"{self._path} is already {saved['rounds']} rounds on, but rounds is {rounds}"
            )
        self._state.assign(list(saved["model"].values()))
        self._strategy.state.clear()
        self._strategy.state.update(saved["strategy"])
        return int(saved["rounds"])

    def _read(self) -> dict[str, Any]:
        with self._path.open("rb") as file:
            try:
                saved = torch.load(file, map_location="cpu", weights_only=True)
            except Exception as error:
                raise ValueError(f"{self._path} is damaged, or is no checkpoint") from error
        if not isinstance(saved, dict) or saved.get("format") != _FORMAT:
            raise ValueError(f"{self._path} is no checkpoint of instep.federated.rounds")
        if saved["version"] > _VERSION:
            raise ValueError(
                f"{self._path} has format version {saved['version']}, but this instep reads only "
                f"up to {_VERSION}; upgrade instep"
            )
        return saved

    def save(self, rounds: int) -> None:
        """A crash at any point leaves the previous checkpoint or the new one."""
        layout, tensors = self._state.layout, self._state.readable()
        saved = {
            "format": _FORMAT,
            "version": _VERSION,
            "rounds": rounds,
            "settings": self._settings,
            "layout": [tuple(slot) for slot in layout],
            "model": {slot.name: each.detach() for slot, each in zip(layout, tensors, strict=True)},
            "strategy": self._strategy.state,
        }
        draft = self._path.with_suffix(".partial")
        try:
            with draft.open("wb") as file:
                torch.save(saved, file)
                file.flush()
                os.fsync(file.fileno())
            self._prove_loadable(draft)
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)
        folder = os.open(self._path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def _prove_loadable(self, draft: Path) -> None:
        """So that a strategy's unsuitable state shows after one round, not after a crash."""
        if self._has_proved_loadable:
            return
        try:
            torch.load(draft, map_location="meta", weights_only=True)
        except pickle.UnpicklingError as error:
            raise TypeError(
                "strategy.state may hold only tensors, numbers and strings, in lists and dicts"
            ) from error
        self._has_proved_loadable = True
