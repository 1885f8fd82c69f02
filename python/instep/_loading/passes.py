"""What Loader and Steps share: epochs, loading a pass, and resuming it."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from instep._comm.communicator import Communicator
from instep._job.lookup import Group, calls_made, communicator_of, position
from instep._loading import fetching, loader_state, sampling
from instep._loading.batches import GlobalBatches, SamplerOrder, count_batches
from instep._loading.for_trainers import DEFAULTS, SamplerView, read_ahead_of
from instep._loading.position import Pass, require_same_pass
from instep._loading.same_data import SameData
from instep._support import checks, files

Deal = TypeVar("Deal", bound=Callable[[range], Sequence[Sequence[int]]])

_MADE_ANEW: tuple[str, ...] = (
    "_data_loader",
    "_requests",
    "_fetcher",
    "_same_data",
    "_ended",
    "_left",
)
_MADE_ANEW += ("_pool", "_pacing", "_epochs")  # Of Steps.


@dataclasses.dataclass
class Loaded(Generic[Deal]):
    """One step of a pass."""

    of: Pass
    number: int
    span: range
    deal: Deal
    whole: GlobalBatches | None
    """None for a stream."""
    batches: list[fetching.Batch] | Exception


class _Requests:
    """The DataLoader's sampler. It outlives a pass, as persistent workers do."""

    pending: Callable[[], Iterator[fetching.Request]]

    def __iter__(self) -> Iterator[fetching.Request]:
        return self.pending()


class Passes(Generic[Deal]):
    """A subclass says how a global batch is dealt, and what a step yields."""

    _name: str
    _start: Pass
    """Where every iteration of this epoch begins, so that a peek uses nothing up."""
    _latest: Pass
    _keys: Any = None
    _data_loader: DataLoader[Any] | None
    _sampler: SamplerOrder | None
    _is_seed_drawn = False
    _left: Pass | None = None
    """This epoch's latest pass, until `set_epoch` names the epoch again."""
    _ended: Pass | None = None
    """The pass that has ended the epoch before."""

    def _set_up(
        self,
        dataset: Any,
        global_batch_size: Any,
        shuffle: Any,
        seed: Any,
        drop_last: Any,
        sampler: Any,
        batch_sampler: Any,
        group: Group,
        data_loader_args: Mapping[str, Any],
    ) -> None:
        self.dataset, self._group = dataset, group
        self._shuffle, self._drop_last = bool(shuffle), bool(drop_last)
        self._begin(0)
        comm = communicator_of(group)
        with comm.agree(self._name) as call:
            call.terms["seed"] = seed = None if seed is None else checks.integer("seed", seed)
            if seed is None:
                call.count = sampling.drawn_seed(comm, data_loader_args.get("generator"))
        self._seed, self._is_seed_drawn = call.count if seed is None else seed, seed is None
        with comm.agree(self._name) as call:
            self._choose_order(global_batch_size, sampler, batch_sampler)
            self._arguments = sampling.loader_arguments(
                self._name, data_loader_args, ["batch_size"]
            )
            self._equip()
            self._make_data_loader()  # It checks the arguments.
            call.terms.update(length=self._length(), **self._settings())
            call.terms.update(self._check_own_arguments())
            order = {"sampler": self._global_batches().checksum()} if self._sampler else {}
            orders = (sampler, batch_sampler, getattr(batch_sampler, "sampler", None))
            shard = next((each for each in orders if isinstance(each, DistributedSampler)), None)
            call.terms.update(order if shard is None else {"sampler": "a DistributedSampler"})
        if shard is not None:
            self._require_common_shard(comm, shard, order)
        if not self._is_stream():
            self._same_data.require(comm, self._name)

    def _check_own_arguments(self) -> dict[str, Any]:
        """Returns what the ranks must agree on, beyond the settings."""
        raise NotImplementedError

    def _deal(self, current: Pass, whole: GlobalBatches | None, rank: int, size: int) -> Deal:
        raise NotImplementedError

    @property
    def epoch(self) -> int:
        """The number of the pass that is under way or comes next."""
        return self._epoch + self._was_left()

    @property
    def drop_last(self) -> bool:
        """As given."""
        return self._drop_last

    @property
    def sampler(self) -> SamplerView:
        """For `loader.sampler.set_epoch(n)`. Lightning calls that, and never exhausts a pass."""
        return SamplerView(self._name, self.set_epoch)

    @property
    def batch_sampler(self) -> SamplerView:
        """Like `sampler`. Iterating either is a TypeError."""
        return self.sampler

    def __getattr__(self, name: str) -> Any:
        if name not in DEFAULTS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self._arguments.get(name, DEFAULTS[name])

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass that of `epoch`, an integer from 0 on. Local.

        Naming the present epoch keeps a loaded position. Without this call, the epoch advances
        when a pass is exhausted, or is left after two batches or after it was trained on.
        """
        if (epoch := checks.integer("epoch", epoch, 0)) != self._epoch:
            self._begin(epoch)
        self._left = None

    def __len__(self) -> int:
        """The steps of a whole pass, which are the same on all ranks. Local.

        Raises:
            TypeError: The dataset is a stream without a length.
        """
        count = len(self.dataset)
        if self._sampler is not None:
            count = self._sampler.count(self.epoch, count)
        if self.global_batch_size is None:
            return count
        return count_batches(count, self.global_batch_size, self._drop_last)

    def state_dict(self) -> dict[str, Any]:
        """The epoch and its steps that are done, as a dict for torch.save. Local.

        A Loader's batch is done once it is yielded. A step of Steps is done once `backward` or
        `global_step` has succeeded on it, so after an error the state goes on with that step. It is
        alike on all ranks, and carries a checksum, so it cannot be edited.
        """
        latest, epoch = self._latest, self._epoch
        if self._ended and latest is self._start and self._ended.read_ahead():
            latest, epoch = self._ended, self._ended.epoch
        ahead = latest.read_ahead()
        done = min(latest.counted, latest.yielded - ahead) if ahead else latest.counted
        generator = self._sampler.generator_state(epoch) if self._sampler else None
        order = latest.order if done else None
        segments = [each for each in latest.segments if each[0] < done]
        state = loader_state.LoaderState(self._settings(), epoch, done, order, segments, generator)
        return self._stored(state).to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on where `state` was taken, on any number of ranks. Local.

        Args:
            state: What `state_dict` returned.

        Raises:
            ValueError: `state` is damaged or of a newer instep; or it has another `shuffle`, or
                another `seed` than was given, or in mid-pass any other setting. Nothing has
                changed then.
        """
        saved = loader_state.from_dict(state)
        seed = saved.settings.get("seed", self._seed) if self._is_seed_drawn else self._seed
        for name, value in (self._settings() | {"seed": seed}).items():
            was = saved.settings.get(name)
            if was != value and (saved.batches or name in ("seed", "shuffle")):
                raise ValueError(f"the state was saved with {name}={was}, but here it is {value}")
        if self._sampler:
            try:
                self._sampler.restore(saved.generator)
            except RuntimeError as error:
                raise ValueError(f"the Loader state's generator is damaged: {error}") from None
            self._sampler.reseed(seed)
        self._seed, self._data_loader = seed, self._data_loader if seed == self._seed else None
        self._begin(saved.epoch, Pass(saved.batches, saved.legs, saved.order))
        self._adopt(saved)

    def __getstate__(self) -> dict[str, Any]:
        """It names no private class, so that those may move."""
        state = {name: value for name, value in vars(self).items() if name not in _MADE_ANEW}
        for name, each in (("_start", self._start), ("_latest", self._latest)):
            state[name] = {"yielded": each.counted, "legs": each.segments, "order": each.order}
        state["_was_cut_short"] = self._was_left()
        return {**state, "_sampler": self._sampler and vars(self._sampler), "_version": 1}

    def __setstate__(self, state: dict[str, Any]) -> None:
        files.require_version(f"the pickled {self._name}", state.pop("_version", 0), 1)
        was_left = state.pop("_was_cut_short", False)
        vars(self).update(state)
        self._start, self._latest = (
            Pass(each["yielded"], each["legs"], each["order"])
            for each in (state["_start"], state["_latest"])
        )
        self._left = Pass(is_trained=True) if was_left else None
        if state["_sampler"] is not None:
            self._sampler = object.__new__(SamplerOrder)
            vars(self._sampler).update(state["_sampler"])
        self._equip()

    def _settings(self) -> dict[str, int]:
        """What decides the global batches."""
        return {
            "global_batch_size": self.global_batch_size or 0,
            "shuffle": self._shuffle,
            "seed": self._seed,
            "drop_last": self._drop_last,
            "keys": self._keys is not None,
        }

    def _stored(self, state: loader_state.LoaderState) -> loader_state.LoaderState:
        """With what else decides the bits."""
        return state

    def _adopt(self, state: loader_state.LoaderState) -> None:
        """Takes back what `_stored` has added."""

    def _dealing(self) -> Any:
        """What decides who gets which samples."""
        return position(self._group)

    def _was_left(self) -> bool:
        last = self._left
        if last is None or last.running:
            return False
        return last.is_trained or last.yielded >= self._start.counted + 2

    def _choose_order(self, global_batch_size: Any, sampler: Any, batch_sampler: Any) -> None:
        orders = {"sampler": sampler, "batch_sampler": batch_sampler}
        given = ["shuffle=True"] * self._shuffle
        given += [f"a {name}" for name, order in orders.items() if order is not None]
        if len(given) > 1:
            raise ValueError(f"pass either {given[0]} or {given[1]}, not both")
        if self._is_stream() and given:
            raise ValueError(
                f"a stream has its own order, and takes no {given[0].removeprefix('a ')}"
            )
        if not self._is_stream():
            sampling.length_of(self.dataset)
        self.global_batch_size: int | None = None
        self._sampler = None
        if batch_sampler is not None:
            if global_batch_size is not None or self._drop_last:
                raise ValueError("batch_sampler takes the place of global_batch_size and drop_last")
            self._sampler = SamplerOrder(batch_sampler, self._seed, of_batches=True)
            return
        if global_batch_size is None:
            raise TypeError(f"{self._name}() needs global_batch_size or batch_sampler")
        self.global_batch_size = checks.integer("global_batch_size", global_batch_size, 1)
        if sampler is not None:
            self._sampler = SamplerOrder(sampler, self._seed, of_batches=False)

    def _require_common_shard(
        self, comm: Communicator, shard: DistributedSampler[Any], order: dict[str, int]
    ) -> None:
        """Collective. A shard that all ranks have in common is only a subset."""
        if comm.differing(self._name, shard.rank):
            raise ValueError(
                f"{type(shard).__name__} gives one rank's share, which {self._name} would split "
                "again. Leave it out, and pass shuffle=True or a sampler of the whole dataset"
            )
        with comm.agree(self._name, **order):
            pass

    def _equip(self) -> None:
        self._same_data = SameData(self.dataset, self._arguments)
        self._data_loader = None

    def _is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    def _length(self) -> int | None:
        return None if self._is_stream() else len(self.dataset)

    def _begin(self, epoch: int, start: Pass | None = None) -> None:
        self._epoch, self._left, self._ended = epoch, None, None
        self._start = self._latest = start or Pass()

    def _make_data_loader(self) -> DataLoader[Any]:
        self._fetcher = fetching.Fetcher(self.dataset, self.collate_fn, self._seed)
        self._requests, self._loaded_length = _Requests(), self._length()
        self._data_loader = fetching.data_loader(self._fetcher, self._requests, self._arguments)
        return self._data_loader

    def _global_batches(self) -> GlobalBatches:
        length = len(self.dataset)
        order: Any = range(length)
        if self._sampler is not None:
            order = self._sampler.order(self._epoch, length)
            if self._sampler.bounds is not None:
                return GlobalBatches(order, self._sampler.bounds)
        elif self._shuffle:
            order = sampling.order_of(length, True, self._seed, self._epoch)
        return GlobalBatches.of_size(order, self.global_batch_size or 1, self._drop_last)

    def _pass(self) -> Iterator[Loaded[Deal]]:
        """A batch that cannot be loaded gives its exception in place of the batches."""
        if self._was_left():
            self._begin(self._epoch + 1)
        start, outer = self._start, self._latest
        current = Pass(
            start.counted, list(start.segments), None, self._epoch, start.counted, running=True
        )
        calls = calls_made(self._group)
        if self._is_stream():
            current.read_ahead = read_ahead_of(inspect.currentframe())
        try:
            for step in self._dealt(current, outer.running):
                if self._start is start:
                    self._latest = self._left = current
                yield step
                # Once this rank has made a collective call within the pass, the others are in one
                # too, and so comparing them waits for nobody who is elsewhere.
                if not current.is_checked and calls != calls_made(self._group):
                    self._check(current)
        finally:
            current.running = False
            if self._latest is current and outer.running and current.yielded == start.counted + 1:
                self._latest = self._left = outer  # This was a peek from inside another pass.
        if self._start is start:
            self._begin(current.epoch + 1)
            self._ended = current
        current.plans.clear()

    def _dealt(self, current: Pass, is_nested: bool) -> Iterator[Loaded[Deal]]:
        """Deals each step to the ranks that there are when it starts. Workers load ahead."""
        place = None
        while place != (place := self._dealing()):
            for step in (self._read if self._is_stream() else self._load)(current, is_nested):
                current.yielded = step.number + 1
                yield step
                if self._dealing() != place:
                    break

    def _dealt_again(self, step: Loaded[Deal]) -> Loaded[Deal]:
        """As it would be dealt now. The rest of its pass follows by itself."""
        current, number, whole = step.of, step.number, step.whole
        if (deal := self._deal(current, whole, *position(self._group))) == step.deal:
            return step
        fetcher = fetching.Fetcher(self.dataset, self.collate_fn, self._seed)
        if whole is None:
            size = self.global_batch_size or 1
            reader = fetching.StreamReader(fetcher, current.epoch, number, size, deal)
            *_, batches = next(iter(fetching.data_loader(reader, None, self._arguments)))
        else:
            requests = _requests(current.epoch, whole, range(number, number + 1), deal)
            batches = next(fetching.fetch(fetching.data_loader(fetcher, requests, self._arguments)))
        return dataclasses.replace(step, deal=deal, batches=batches)

    def _check(self, current: Pass) -> None:
        """Collective."""
        current.is_checked = True
        comm = communicator_of(self._group)
        require_same_pass(comm, self._name, current, self._length())
        if not self._is_stream():
            self._same_data.require(comm, self._name)

    def _require_order(self, current: Pass) -> None:
        if self._start.order not in (None, current.order):
            raise ValueError(
                f"cannot resume epoch {self._epoch} at batch {current.yielded}: the dataset's "
                "length or the sampler's order has changed since the state was saved"
            )

    def _load(self, current: Pass, is_nested: bool) -> Iterator[Loaded[Deal]]:
        whole = self._global_batches()
        current.order = whole.checksum()
        if self._sampler and self._start.order not in (None, current.order):
            # The order of a state of version 1 may come from the program's own NumPy seed.
            self._sampler.draw(current.epoch, len(self.dataset), without=["numpy"])
            current.order = (whole := self._global_batches()).checksum()
        self._require_order(current)
        if current.yielded > len(whole):
            raise ValueError(
                f"the Loader state is damaged: it is at batch {current.yielded} of a pass of "
                f"{len(whole)}"
            )
        rank, size = position(self._group)
        deal, numbers = self._deal(current, whole, rank, size), range(current.yielded, len(whole))
        # Persistent workers hold the dataset as it was, and serve one pass at a time.
        loader = self._data_loader
        if loader is None or self._loaded_length != len(self.dataset) or is_nested:
            loader = self._make_data_loader()
        else:
            self._fetcher.renew()
        self._requests.pending = functools.partial(_requests, current.epoch, whole, numbers, deal)
        fetching.seed_workers(loader, self._arguments, self._seed, current.epoch, rank)
        fetched = fetching.fetch(loader)
        for number in numbers:
            try:
                batches: list[fetching.Batch] | Exception = next(fetched)
            except Exception as error:
                batches = error
            yield Loaded(current, number, whole.span(number), deal, whole, batches)

    def _read(self, current: Pass, _: bool) -> Iterator[Loaded[Deal]]:
        rank, size = position(self._group)
        deal, batch_size = self._deal(current, None, rank, size), self.global_batch_size or 1
        fetcher = fetching.Fetcher(self.dataset, self.collate_fn, self._seed)
        reader = fetching.StreamReader(fetcher, current.epoch, current.yielded, batch_size, deal)
        loader = fetching.data_loader(reader, None, self._arguments)
        fetching.seed_workers(loader, self._arguments, self._seed, current.epoch, 0)
        for number, (length, checksum, batches) in enumerate(loader, current.yielded):
            if current.order is None:
                current.order = checksum
                self._require_order(current)
            if length == batch_size or not self._drop_last:
                span = range(number * batch_size, number * batch_size + length)
                yield Loaded(current, number, span, deal, None, batches)


def _requests(
    epoch: int, whole: GlobalBatches, numbers: range, deal: Deal
) -> Iterator[fetching.Request]:
    for number in numbers:
        yield epoch, [(whole.indices(places), places) for places in deal(whole.span(number))]
