"""The state of the global random generators, as numbers and text."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def get_generators() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    name, keys, *rest = np.random.get_state()
    states = {
        "torch": torch.get_rng_state().numpy().tobytes().hex(),
        "python": (version, np.array(words, "<u4").tobytes().hex(), gauss),
        "numpy": (name, np.asarray(keys, "<u4").tobytes().hex(), *rest),
    }
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state().numpy().tobytes().hex()
    return states


def set_generators(states: Mapping[str, Any]) -> None:
    def array(text: str, dtype: str) -> Any:
        return np.frombuffer(bytearray.fromhex(text), dtype)

    if "torch" in states:
        torch.set_rng_state(torch.from_numpy(array(states["torch"], "u1")))
    if "cuda" in states and torch.cuda.is_available():
        torch.cuda.set_rng_state(torch.from_numpy(array(states["cuda"], "u1")))
    if "python" in states:
        version, words, gauss = states["python"]
        random.setstate((version, tuple(array(words, "<u4").tolist()), gauss))
    if "numpy" in states:
        name, keys, *rest = states["numpy"]
        np.random.set_state((name, array(keys, "<u4"), *rest))
