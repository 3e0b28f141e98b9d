"""A plain training loop that replacements can join."""

import contextlib
import hashlib
import inspect
import operator
import secrets
import time
import warnings
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import ringmend
from ringmend.torch import _tree
from ringmend.torch._domain import current_domain
from ringmend.torch._future import untraced
from ringmend.torch._gradients import Averager
from ringmend.torch._rank_state import RankState
from ringmend.torch._replica_groups import ReplicaGroups
from ringmend.torch._stateful import as_stateful, global_generators, seed_global_generators
from ringmend.torch._tensors import broadcast_from_any
from ringmend.torch._training_state import TrainingState
from ringmend.torch._transfer import Received, transfer

T = TypeVar("T")

# A sync that was pending when this rank was suspended fails, and the next one waits.
_SYNC_ATTEMPTS = 3


class Replica:
    """One rank's copy of a model and its optimizer. It needs no torch.distributed.

        replica = ringmend.torch.Replica(model, optimizer)
        for step in replica.steps(1000):
            optimizer.zero_grad()
            for share in replica.shares(16):
                loss_of(batch(step, share)).backward()
            optimizer.step()

    Outside `shares`, each backward pass averages the gradients over the ranks that took part.

    A replacement also receives `others` from a member, and `per_rank` as the lost rank had it. Each
    is an object with a `state_dict`, a dict, a list, a dataclass or a random generator. Without
    `group`, a Replica joins the job itself.
    """

    __module__ = "ringmend.torch"

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *others: object,
        per_rank: Sequence[object] = (),
        group: ringmend.Group | None = None,
    ) -> None:
        if not isinstance(per_rank, list | tuple):
            raise TypeError(f"per_rank must be a list, not a {type(per_rank).__name__}")
        own_parts = [as_stateful(part) for part in per_rank]
        self._state = TrainingState(model, [as_stateful(part) for part in (optimizer, *others)])
        for each in self._state.optimizers:
            closure = inspect.signature(type(each).step).parameters.get("closure")
            if closure is not None and closure.default is closure.empty:
                raise TypeError(
                    f"{type(each).__name__} needs a closure, whose loss would differ between ranks"
                )
        # A state_dict that raises should do so now, and not when the first replacement arrives.
        _tree.encode([self._state.capture_identical(), self._state.capture_rest()])
        self._groups = _groups_for(self._state, group)
        self.group = self._groups.job
        self._model = model
        self._rank_state = RankState(self.group.rank, own_parts)
        self._averager = Averager(self._groups, lambda: self._state.parameters().values())
        self._step = 0
        self._seed: int | None = None  # Agreed before the first step.
        self._shares_in_step = 0
        self._share_loops: weakref.WeakSet[Generator[int, None, None]] = weakref.WeakSet()
        self._is_replacement: bool | None = None  # Known from the first sync.
        self._synced_early = False
        self._needs_state = False
        self._has_groups = False
        self._installs = 0
        self._warned = False

    @property
    def is_replacement(self) -> bool:
        """Whether this process joined a job that was running, in a lost rank's place or a new one.

        Asking before `steps` joins at once, so the other ranks wait from then until `steps` begins.
        """
        if self._is_replacement is None:
            self._sync()
            self._synced_early = True
        return bool(self._is_replacement)

    @property
    def should_save(self) -> bool:
        """True on the lowest member only. With a sharded model, on all ranks of its domain."""
        groups = self._groups
        is_lowest = self.group.members[0] == self.group.rank - groups.position
        return is_lowest and not groups.suspended and not self._needs_state

    def steps(self, stop: int, start: int = 0) -> Iterator[int]:
        """Counts like `range(start, stop)`, and admits replacements before each step.

        A replacement begins at the step that the others have reached.
        """
        self._step = start
        self._begin_step()
        self._state.prepare_scalers()
        with self._hooks():
            while self._step < stop:
                self._shares_in_step = 0
                yield self._step
                for loop in list(self._share_loops):  # One may have been left, yet still be held.
                    loop.close()
                self._averager.end_step()
                self._step += 1
                self._begin_step()

    def shares(self, count: int, *, overlap: bool = True) -> Iterator[int]:
        """Yields this rank's part of `range(count)`, and then its part of a lost rank's.

        Call backward() once for each. After the loop, the mean over all shares has been added to
        the gradients. Each share runs with the global random generators seeded by `seed`. Without
        `overlap` nothing is sent during backward(), so a share may call it more than once.
        """
        count, shards = operator.index(count), self._groups.shards
        if count < 1:
            raise ValueError(f"the number of shares must be at least 1, but is {count}")
        if count % shards:
            raise ValueError(
                f"the number of shares must be a multiple of domain-size, {shards}, but is {count}"
            )
        self._check_in_step("shares")
        loop = self._seeded(count, overlap)
        self._share_loops.add(loop)
        return loop

    def _seeded(self, count: int, overlap: bool) -> Generator[int, None, None]:
        first, self._shares_in_step = self._shares_in_step, self._shares_in_step + count
        saved = [(each, each.state_dict()) for each in global_generators().values()]
        try:
            with contextlib.closing(self._averager.shares(count, overlap)) as loop:
                for share in loop:
                    seed_global_generators(self.seed(self._step, first + share))
                    yield share
        finally:
            for generator, state in saved:
                generator.load_state_dict(state)

    def seed(self, step: int, share: int) -> int:
        """The seed of that share, on any rank. It follows the lowest rank's `torch.manual_seed`."""
        if self._seed is None:
            raise RuntimeError("seed() is known only once steps() has begun")
        digest = hashlib.sha256(b"%d %d %d" % (self._seed, step, share)).digest()
        return int.from_bytes(digest[:8], "little") >> 1

    def skip(self) -> None:
        """Takes the place of backward() for a bad batch or share. The mean is over the others.

        This rank still gets that mean, and must step its optimizer as the others do.
        """
        self._check_in_step("skip")
        self._averager.skip()

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        """Iterates over `loader`, epoch after epoch, and from its new state once it gets one."""
        empty_epochs = 0
        while empty_epochs < 2:  # A loader that was saved at the end of an epoch has one.
            self._check_in_step("batches")
            installs = self._installs
            empty_epochs += 1
            for batch in loader:
                empty_epochs = 0
                yield batch
                if installs != self._installs:
                    break
        raise ValueError("the loader has no batches, or cannot be iterated over again")

    def _check_in_step(self, name: str) -> None:
        if not self._groups.in_steps:
            raise RuntimeError(f"{name}() works only inside the loop over steps()")

    @contextlib.contextmanager
    def _hooks(self) -> Iterator[None]:
        groups = self._groups

        def count_pass(change: int) -> Any:
            @untraced
            def hook(*_: Any) -> None:
                groups.passes_running += change

            return hook

        with contextlib.ExitStack() as hooks:
            hooks.enter_context(register_optimizer_step_pre_hook(self._before_optimizer_step))
            if self._state.is_sharded:
                model = self._model
                hooks.enter_context(model.register_forward_pre_hook(count_pass(1), prepend=True))
                hooks.enter_context(model.register_forward_hook(count_pass(-1), always_call=True))
            hooks.callback(setattr, groups, "in_steps", False)
            groups.in_steps = True
            yield

    @untraced
    def _before_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """torch calls this for every optimizer in the process."""
        # A wrapper, such as Lookahead, shares its groups with the optimizer inside it.
        if not any(optimizer.param_groups is own.param_groups for own in self._state.optimizers):
            ours = set(map(id, self._state.parameters().values()))
            if not any(id(x) in ours for group in optimizer.param_groups for x in group["params"]):
                return
            if self.group.continues and not self._warned:
                self._warned = True
                warnings.warn(
                    f"this {type(optimizer).__name__} was not given to Replica, so a replacement "
                    "would lack its state and drift apart: pass it among `others`, or use "
                    "add_param_group on an optimizer that Replica has",
                    RuntimeWarning,
                    stacklevel=4,
                )
        self._averager.before_optimizer_step()

    def _begin_step(self) -> None:
        """Admits newcomers and gives them the state. On a suspended rank, waits to be one."""
        while True:  # Each further round follows a loss in this domain, and a new admission.
            if not self._synced_early:
                self._sync()
            self._synced_early = False
            with self._groups.noting_suspension():
                self._exchange_state()
                if self._seed is None:
                    self._start_from_lowest_rank()
                return

    def _sync(self) -> None:
        nonce = secrets.randbits(63)  # sync overwrites it only on a rank that it admits.
        for attempts_left in reversed(range(_SYNC_ATTEMPTS)):
            try:
                admitted = self.group.sync({"nonce": nonce})["nonce"] != nonce
                break
            except ringmend.PeerLostError:
                if not attempts_left or not self._groups.may_be_suspended:
                    raise
        self._groups.suspended = False
        self._needs_state |= admitted
        if self._is_replacement is None:
            self._is_replacement = admitted

    def _start_from_lowest_rank(self) -> None:
        seed = torch.tensor([torch.initial_seed()], dtype=torch.uint64, device="cpu")
        broadcast_from_any(self.group, [seed])
        broadcast_from_any(self._groups.peers, self._state.tensors())
        self._averager.mark_identical()
        self._seed = int(seed.item())

    def _exchange_state(self) -> None:
        """Serves the newcomers, and then saves each rank's own state with the others.

        sync itself cannot carry the state, since a newcomer does not know its layout.
        """
        began = time.monotonic()
        if not self.group.continues:
            self._rebuild_groups(admitted=False)
            return
        for attempt in range(2 * self.group.size + 2):  # Only a loss makes a transfer fail.
            changes = b"" if self._needs_state else self._rank_state.changes()
            status = torch.tensor([self._needs_state, len(changes)], device="cpu")
            self.group.all_reduce(status, "max")
            has_newcomers, longest = status.tolist()
            if attempt == 0:
                self._rebuild_groups(admitted=has_newcomers)
            if not has_newcomers:
                if longest:
                    self._rank_state.exchange(self._groups, changes, longest)
                return
            received = None
            with contextlib.suppress(ringmend.PeerLostError):  # The next attempt has other donors.
                received = self._transfer()
            if received is not None:
                self._install(received, began)
        raise ringmend.Error("the training state could not be sent to the ranks that have joined")

    def _rebuild_groups(self, admitted: bool) -> None:
        if admitted or not self._has_groups:
            self._groups.rebuild(own_domain=self._needs_state or not self._has_groups)
            self._has_groups = True

    def _transfer(self) -> Received | None:
        peers = self._groups.peers
        members = self._groups.peer_ranks()
        flags = bytearray(self._needs_state and rank == peers.rank for rank in members)
        peers.all_reduce(flags, "max")
        newcomers = [rank for rank, flag in zip(members, flags, strict=True) if flag]
        if not newcomers:
            return None
        return transfer(peers, newcomers, self._state.capture_identical, self._capture_rest)

    def _capture_rest(self) -> dict[str, Any]:
        own = {"step": self._step, "seed": self._seed, "ranks": self._rank_state.capture()}
        return {**self._state.capture_rest(), **own}

    def _install(self, received: Received, began: float) -> None:
        try:
            state = self._state.install(received.identical, received.rest)
            self._rank_state.install(state["ranks"])
        except Exception as error:
            self.group._leave(error)  # Or the others would wait for this rank's first step.
            raise
        self._step, self._seed = state["step"], state["seed"]
        self._averager.mark_identical()
        self._needs_state = False
        self._installs += 1
        text = f"rank {self.group.rank} received the training state from ranks {received.donors}"
        self.group._note(text, time.monotonic() - began, self._step)


def _groups_for(state: TrainingState, group: ringmend.Group | None) -> ReplicaGroups:
    domain = current_domain()
    if domain is None:
        if state.is_sharded:
            raise ValueError(
                "a Replica's model can be sharded only over ringmend.torch.domain_mesh()"
            )
        return ReplicaGroups(group or ringmend.init())
    if group not in (None, domain.groups.job):
        raise ValueError("Replica and domain_mesh must be given the same group")
    if domain.groups.shards > 1 and (name := state.first_unsharded_parameter()):
        raise ValueError(
            f"{name!r} is trained but not sharded, so the ranks of a domain would drift apart: "
            "call fully_shard on the whole model, and make the optimizer after that"
        )
    return domain.groups
