"""A plain training loop that replacements can join."""

import collections
import copy
import numbers
import secrets
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

import ringmend
from ringmend.torch._gradients import Averager
from ringmend.torch._process_group import broadcast_from_any


class _Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


class Replica:
    """One rank's copy of a model and its optimizer. It needs no torch.distributed.

        replica = ringmend.torch.Replica(model, optimizer)
        for step in replica.steps(1000):
            ...  # Shard the batch by replica.group.index and replica.group.size.

    Each backward pass averages the gradients over the ranks that took part. A replacement also
    receives the tensors and numbers in the `state_dict` of `others`, such as a scheduler. Without
    `group`, it joins the job itself.
    """

    __module__ = "ringmend.torch"

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *others: _Stateful,
        group: ringmend.Group | None = None,
    ) -> None:
        self._model = model
        self._optimizer = optimizer
        self._others = others
        self._slots = _state_after_a_step(optimizer)
        self.group = group or ringmend.init()
        self._averager = Averager(self.group, [p for p in model.parameters() if p.requires_grad])
        self._begun = False

    def steps(self, stop: int, start: int = 0) -> Iterator[int]:
        """Counts like `range(start, stop)`, and admits replacements before each step.

        A replacement begins at the step that the others have reached.
        """
        step = self._sync(start)
        while step < stop:
            yield step
            self._averager.reset()
            step = self._sync(step + 1)

    def _sync(self, step: int) -> int:
        model = [tensor.detach() for tensor in (*self._model.parameters(), *self._model.buffers())]
        mark = secrets.randbits(63)  # sync overwrites it only on a replacement.
        tree: dict[str, Any] = {
            "progress": {"step": step, "begun": self._begun, "mark": mark},
            "model": model,
            "options": [_options_of(group) for group in self._optimizer.param_groups],
            "others": [other.state_dict() for other in self._others],
            **self._optimizer_state(),
        }
        synced = self.group.sync(dict(_leaves(tree)))
        if synced["/progress/mark"] != mark:
            tree = _with_leaves(tree, synced)
            self._install(tree)
        if not tree["progress"]["begun"]:
            broadcast_from_any(self.group, model)
        self._begun = True
        return int(tree["progress"]["step"])

    def _optimizer_state(self) -> dict[str, Any]:
        """State that does not exist yet gets a placeholder, so that all ranks have one layout."""
        values, made = [], []
        for parameter, name, like in self._slots:
            value = self._optimizer.state.get(parameter, {}).get(name)
            made.append(value is not None)
            if value is None:
                value = torch.zeros_like(like, device="cpu") if isinstance(like, Tensor) else like
            values.append(value)
        return {"state": values, "made": torch.tensor(made, dtype=torch.bool)}

    def _install(self, tree: dict[str, Any]) -> None:
        self._optimizer.state.clear()
        for slot, value, made in zip(self._slots, tree["state"], tree["made"], strict=True):
            if made:
                self._optimizer.state[slot[0]][slot[1]] = value
        for group, options in zip(self._optimizer.param_groups, tree["options"], strict=True):
            group.update(options)
        for other, state in zip(self._others, tree["others"], strict=True):
            other.load_state_dict(state)


def _options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name != "params"}


def _state_after_a_step(optimizer: torch.optim.Optimizer) -> list[tuple[Tensor, str, Any]]:
    """Each entry of the optimizer's state, as one step of a throwaway copy makes them."""
    trial = copy.copy(optimizer)
    trial.state = collections.defaultdict(dict)
    trial.param_groups = []
    pairs: list[tuple[Tensor, Tensor]] = []
    for group in optimizer.param_groups:
        trained = [parameter for parameter in group["params"] if parameter.requires_grad]
        copies = [torch.zeros_like(parameter) for parameter in trained]
        for clone in copies:
            clone.grad = torch.zeros_like(clone)
        trial.param_groups.append({**copy.deepcopy(_options_of(group)), "params": copies})
        pairs += zip(trained, copies, strict=True)
    trial.step()
    return [
        (parameter, name, value.to("meta") if isinstance(value, Tensor) else value)
        for parameter, clone in pairs
        for name, value in trial.state[clone].items()
    ]


def _leaves(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The tensors and numbers in nested dicts, lists and tuples."""
    if isinstance(node, Tensor | numbers.Real):
        yield path, node
    elif isinstance(node, dict | list | tuple):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _leaves(child, f"{path}/{key}")


def _with_leaves(node: Any, leaves: dict[str, Any], path: str = "") -> Any:
    if isinstance(node, dict):
        result = copy.copy(node)  # Of the same class: a scheduler may keep a Counter.
        for key, child in node.items():
            result[key] = _with_leaves(child, leaves, f"{path}/{key}")
        return result
    if isinstance(node, list | tuple):
        return type(node)(_with_leaves(x, leaves, f"{path}/{i}") for i, x in enumerate(node))
    return leaves.get(path, node)
