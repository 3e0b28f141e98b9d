"""What bringing data back to its position needs: a check of the result, and no timeout."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

import ringmend
from ringmend.torch._backend.exchange import on_any_rank
from ringmend.torch._state.modules import is_dense
from ringmend.torch._state.packing import host_bytes

_MOST_VALUES, _MOST_ELEMENTS, _MOST_DEPTH = 1024, 256, 4
_PLAIN = (str, bytes, int, float, np.number)


def run_together(group: ringmend.Group, steps: Iterable[object]) -> None:
    """Exhausts `steps` on all ranks in step, so that `timeout` bounds one step and not them all."""
    for _ in steps:
        on_any_rank(group, True)
    while on_any_rank(group, False):
        pass


class Fingerprint:
    """A sample of a batch, which tells whether a replay has given that batch again."""

    def __init__(self, batch: Any) -> None:
        self._values = [*itertools.islice(_sampled_values(batch, 0), _MOST_VALUES)]

    @property
    def is_empty(self) -> bool:
        return not self._values

    def digest(self) -> str:
        """Only this waits for a GPU."""
        digest = xxhash.xxh3_64()
        for value in self._values:
            digest.update(host_bytes(value) if isinstance(value, Tensor) else value)
        return digest.hexdigest()


def _sampled_values(value: Any, depth: int) -> Iterator[Tensor | bytes]:
    if type(value) is Tensor and is_dense(value) and not value.is_nested:
        yield value.detach().flatten()[:: value.numel() // _MOST_ELEMENTS | 1].clone()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.flat[:: value.size // _MOST_ELEMENTS | 1].tobytes()
    elif isinstance(value, _PLAIN) or (
        isinstance(value, list | tuple) and value and isinstance(value[0], int | float)
    ):
        yield xxhash.xxh3_64_digest(value if isinstance(value, bytes) else ascii(value).encode())
    elif depth < _MOST_DEPTH:
        fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        children = value if isinstance(value, list | tuple) else fields.values()
        for child in itertools.islice(children, _MOST_VALUES):
            yield from _sampled_values(child, depth + 1)
