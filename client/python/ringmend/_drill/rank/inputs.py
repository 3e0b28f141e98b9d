"""What the trained modules are called with. Those are the examples, whatever has loaded them."""

import random
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from ringmend._drill.rank.summaries import bytes_in, readable_part
from ringmend._drill.records import BATCH_NORM, DROPOUT, LOW_PRECISION, RANDOM, Examples

_MOST_DEPTH = 4
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class Inputs:
    """Follows the outermost calls of modules that compute gradients."""

    def __init__(self) -> None:
        self._thread: int | None = None

    def start(self) -> None:
        if self._thread is None:
            register_module_forward_pre_hook(self._before_call)
            register_module_forward_hook(self._after_call, with_kwargs=True, always_call=True)
        self._thread = threading.get_ident()
        self._reset()

    def take(self) -> tuple[Examples, list[str]]:
        """The examples and the traits since the last call."""
        if self._before_step != _all_generators():
            self._traits.add(RANDOM)
        result = self._examples, sorted(self._traits)
        self._reset()
        return result

    def _reset(self) -> None:
        self._examples = Examples(digest="", rows=0, elements=0, sum_of_rows=0)
        self._traits: set[str] = set()
        self._depth = 0
        self._before_step, self._before_outermost = _all_generators(), b""

    def _is_followed(self) -> bool:
        return not torch.compiler.is_compiling() and threading.get_ident() == self._thread

    def _before_call(self, *_: object) -> None:
        if self._is_followed():
            if not self._depth:
                self._before_outermost = _torch_generators()
            self._depth += 1

    def _after_call(self, module: nn.Module, *call: Any) -> None:
        """`call` is the arguments, the keywords and the output. After an error it is shorter."""
        if not self._is_followed():
            return
        self._depth = max(self._depth - 1, 0)
        if isinstance(module, _BATCH_NORMS) and module.training:
            self._traits.add(BATCH_NORM)
        if isinstance(call[-1], Tensor) and call[-1].dtype in (torch.float16, torch.bfloat16):
            self._traits.add(LOW_PRECISION)
        if self._depth or not torch.is_grad_enabled():
            return
        if self._before_outermost != _torch_generators():
            self._traits.add(DROPOUT)
        if any(x.requires_grad for x in module.parameters()):
            self._add([x for each in call[:-1] for x in _data_in(each, 0)])

    def _add(self, tensors: list[Tensor]) -> None:
        examples, digest = self._examples, xxhash.xxh3_64(self._examples["digest"].encode())
        for tensor in tensors:
            digest.update(bytes_in(tensor).data)
        examples["digest"] = digest.hexdigest()
        if (first := next((x for x in tensors if x.ndim and x.numel()), None)) is not None:
            examples["rows"] += len(first)
            examples["elements"] += first.numel()
            rows = bytes_in(first).reshape(len(first), -1)
            examples["sum_of_rows"] += sum(xxhash.xxh3_64_intdigest(x.data) for x in rows)


def _data_in(value: Any, depth: int) -> Iterator[Tensor]:
    """A tensor that needs a gradient has come out of another module."""
    if isinstance(value, Tensor):
        if not value.requires_grad and (part := readable_part(value)) is not None:
            yield part
    elif depth < _MOST_DEPTH and isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _data_in(value[key], depth + 1)
    elif depth < _MOST_DEPTH and isinstance(value, list | tuple):
        for child in value:
            yield from _data_in(child, depth + 1)


def _torch_generators() -> bytes:
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state())
    return b"".join(x.numpy().tobytes() for x in states)


def _all_generators() -> object:
    _, keys, *rest = np.random.get_state()
    return _torch_generators(), random.getstate(), np.asarray(keys).tobytes(), rest
