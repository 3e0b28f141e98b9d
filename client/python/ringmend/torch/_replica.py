"""A plain training loop that replacements can join."""

import inspect
import secrets
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import ringmend
from ringmend.torch import _tree
from ringmend.torch._future import untraced
from ringmend.torch._gradients import Averager
from ringmend.torch._tensors import broadcast_from_any
from ringmend.torch._training_state import Stateful, TrainingState

_NO_RANK = 2**31 - 1


class Replica:
    """One rank's copy of a model and its optimizer. It needs no torch.distributed.

        replica = ringmend.torch.Replica(model, optimizer)
        for step in replica.steps(1000):
            ...  # Shard the batch by replica.group.index and replica.group.size.

    Each backward pass averages the gradients over the ranks that took part. A replacement also
    receives the `state_dict` of each of `others`, such as a scheduler or a second optimizer.
    Without `group`, it joins the job itself.
    """

    __module__ = "ringmend.torch"

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *others: Stateful,
        group: ringmend.Group | None = None,
    ) -> None:
        self._state = TrainingState(model, [optimizer, *others])
        for each in self._state.optimizers:
            closure = inspect.signature(type(each).step).parameters.get("closure")
            if closure is not None and closure.default is closure.empty:
                raise TypeError(
                    f"{type(each).__name__} needs a closure, whose loss would differ between ranks"
                )
        # A state_dict that raises should do so now, and not when the first replacement arrives.
        _tree.encode(self._state.capture())
        self.group = group or ringmend.init()
        self._averager = Averager(self.group, lambda: self._state.parameters().values())
        self._begun = False
        self._warned = False

    def steps(self, stop: int, start: int = 0) -> Iterator[int]:
        """Counts like `range(start, stop)`, and admits replacements before each step.

        A replacement begins at the step that the others have reached.
        """
        step = self._sync(start)
        with register_optimizer_step_pre_hook(self._before_optimizer_step):
            while step < stop:
                yield step
                self._averager.end_step()
                step = self._sync(step + 1)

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

    def _sync(self, step: int) -> int:
        nonce = secrets.randbits(63)  # sync overwrites it only on a replacement.
        synced = self.group.sync({"step": step, "begun": self._begun, "nonce": nonce})
        if self.group.continues:
            self._transfer_state(is_replacement=synced["nonce"] != nonce)
        if not synced["begun"]:
            broadcast_from_any(self.group, self._state.tensors())
        if not self._begun:
            self._averager.mark_identical()
        self._begun = True
        return int(synced["step"])

    def _transfer_state(self, is_replacement: bool) -> None:
        """Broadcasts the state of the lowest other member, if sync has admitted a replacement.

        sync itself cannot carry the state, since a replacement does not know its layout.
        """
        group = self.group
        while True:  # Ends, because each retry has fewer members.
            ranks = [_NO_RANK, group.rank] if is_replacement else [group.rank, _NO_RANK]
            lowest = torch.tensor(ranks, device="cpu")
            group.all_reduce(lowest, "min")
            donor, replacement = lowest.tolist()
            if replacement == _NO_RANK:
                return
            if donor == _NO_RANK:
                raise ringmend.Error("every rank that had the training state has been lost")
            if donor == group.rank:
                _tree.send(group, _tree.encode(self._state.capture()))
                return
            try:
                received = _tree.receive(group, donor, keep=is_replacement)
                break
            except ringmend.PeerLostError:
                if donor in group.members:
                    raise
        if is_replacement:
            try:
                self._state.install(received)
            except Exception as error:
                group._leave(error)  # Or the others would wait for this rank's first step.
                raise
