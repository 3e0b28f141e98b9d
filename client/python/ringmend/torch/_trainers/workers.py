"""Lets a DataLoader skip batches without loading them, and keeps its workers' random state.

A worker sends its state along with each batch, once it has drawn a random number. So a recovery
need not replay the batches before it, nor the earlier passes of a persistent worker.
"""

import collections
import itertools
import json
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ringmend.torch._compat import data
from ringmend.torch._state.generators import seed_global_generators
from ringmend.torch._trainers.loader_state import LoaderState

States = dict[int, str]  # By worker, as JSON.
_HISTORY = 1024


class Workers:
    """Takes over the iterators of `loader`, which may also have no workers."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader
        # These three apply to the next pass.
        self.skip: int | None = 0  # None makes it empty.
        self.states: States = {}
        self.seed: int | None = None  # For new random numbers, where there are no `states`.
        self.has_started = False
        self.received = 0  # In this pass, counting the skipped batches.
        self._first: States = {}  # Before each worker's first batch of this pass.
        self._latest: States = {}
        self._history = collections.deque[tuple[int, int, str]](maxlen=_HISTORY)
        data.set_iterators(loader, lambda: _Batches(self))

    @staticmethod
    def of(loader: Any) -> "Workers | None":
        """For a DataLoader, or for Accelerate's or Fabric's wrapper of one."""
        inner = getattr(loader, "__dict__", {})
        loader = inner.get("base_dataloader", inner.get("_dataloader", loader))
        is_plain = issubclass(type(loader), DataLoader) and data.has_stock_iterator(loader)
        return Workers(loader) if is_plain else None

    def close(self) -> None:
        data.set_iterators(self.loader, None)

    @property
    def are_persistent(self) -> bool:
        return bool(self.loader.persistent_workers and self.loader.num_workers)

    def skippable(self, batches: int) -> int:
        """How many of the first `batches` need not be loaded for the others to come out right."""
        loader, workers = self.loader, max(self.loader.num_workers, 1)
        if isinstance(loader.dataset, IterableDataset) or not loader.in_order:
            return 0
        # The first batches after a skip are drawn and loaded in another order than they were.
        margin = 2 + workers * (loader.prefetch_factor or 0)
        skipped = max(batches - margin, 0) // workers * workers
        return skipped if self.received - skipped <= _HISTORY else 0

    def states_before(self, batch: int) -> States:
        later = {w: state for number, w, state in reversed(self._history) if number >= batch}
        return self._latest | (later if batch else self._first)

    def states_now(self) -> States:
        return dict(self._latest)

    def start_idle(self, states: States) -> None:
        """Starts persistent workers as they were after an earlier pass."""
        data.end_persistent_workers(self.loader)
        self.skip, self.states = None, states
        collections.deque(self.loader, 0)

    def note_pass(self, skipped: int) -> None:
        self.received, self._first = skipped, {}
        self._history.clear()

    def note_start(self, states: States) -> None:
        self.has_started, self._latest = True, dict(states)

    def note_batch(self, worker: int, before: str, after: str) -> None:
        self._first.setdefault(worker, before)
        self._history.append((self.received, worker, before))
        self._latest[worker] = after
        self.received += 1


class _Batches(data.Restartable):
    def __init__(self, workers: Workers) -> None:
        self._workers, loader = workers, workers.loader
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._sampler = _Skipping(getattr(loader, name))
        changes: dict[str, Any] = {name: self._sampler}
        if loader.num_workers:
            reporter = _Reporter(loader, workers.states, workers.seed)
            changes |= {"worker_init_fn": reporter.start, "collate_fn": reporter.collate}
        workers.note_start(workers.states)
        workers.states, workers.seed = {}, None
        self._loader = data.copy_with(loader, **changes)
        self.restart()

    def restart(self) -> None:
        self._sampler.skip, self._workers.skip = self._workers.skip, 0
        self._workers.note_pass(self._sampler.skip or 0)
        self._batches = iter(self._loader)

    def __len__(self) -> int:
        return len(self._sampler)

    def __next__(self) -> Any:
        if not self._loader.num_workers:
            return next(self._batches)
        batch, *report = next(self._batches)
        self._workers.note_batch(*report)
        return batch


class _Skipping:
    def __init__(self, sampler: Any) -> None:
        self.skip: int | None = 0
        self._sampler = sampler

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return iter(()) if self.skip is None else itertools.islice(self._sampler, self.skip, None)


class _Reporter:
    """Each worker gets a copy."""

    def __init__(self, loader: DataLoader[Any], states: States, seed: int | None) -> None:
        self._start, self._collate = loader.worker_init_fn, loader.collate_fn
        self._states, self._seed = states, seed

    def start(self, worker: int) -> None:
        if self._start is not None:
            self._start(worker)
        if self._seed is not None:
            seed_global_generators(self._seed + worker)
        self._worker = worker
        self._state = LoaderState(getattr(get_worker_info(), "dataset", None), self._collate)
        self._used: set[str] = set()  # The generators that this worker has drawn from.
        if stored := self._states.get(worker):
            self._state.load(json.loads(stored))
            self._used.update(json.loads(stored)["generators"])
        self._before = self._state.read()

    def collate(self, examples: Any) -> list[Any]:
        batch = self._collate(examples)
        readings = before, after = self._before, self._state.read()
        self._before = after
        self._used |= {k for k, x in after.generators.items() if before.generators.get(k) != x}
        self._state.find_changes()
        texts = [self._state.to_json(each, self._used) for each in readings]
        return [batch, self._worker, *texts]
