"""How far apart the tensors of two runs are, as a share of how far training has moved them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ringmend._drill.records import PARAMETERS, Record, Summary

# Adam turns the rounding in a gradient that should be zero, such as that of a bias before a
# normalization, into a whole update. So this share of the parameters' errors is left out.
_OUTLIERS = 0.2
_ROUNDINGS = 4  # Of a stored value, which count as no error.


@dataclass(frozen=True)
class Distance:
    """Of one kind of tensor of one owner, such as a model's parameters."""

    owner: str
    kind: str
    name: str  # The tensor with the largest error.
    share: float


def first_unequal(expected: list[Record], actual: list[Record]) -> str | None:
    """The first tensor that differs in any bit on any rank, between runs of one size."""
    for owner in dict.fromkeys(name for record in expected for name in record["tensors"]):
        for first, second in zip(expected, actual, strict=True):
            if owner not in first["tensors"] or owner not in second["tensors"]:
                continue  # A variable that an earlier step set is gone after a recovery.
            a, b = (
                {name: x["digest"] for name, x in each["tensors"][owner].items()}
                for each in (first, second)
            )
            if name := next((name for name in a | b if a.get(name) != b.get(name)), None):
                return name
    return None


def distances(
    start: list[Record], expected: list[Record], actual: list[Record]
) -> Iterator[Distance]:
    """`start` is an earlier step of the run that gave `expected`."""
    before, reference, other = map(_whole_tensors, (start, expected, actual))
    for (owner, kind), tensors in reference.items():
        errors, moved, rounding = {}, 0.0, 0.0
        for name, summary in tensors.items():
            a, b = _values(summary), _values(other.get((owner, kind), {}).get(name))
            if not len(a) or len(a) != len(b):
                continue
            earlier = _values(before.get((owner, kind), {}).get(name))
            errors[name] = np.square(a - b)
            moved += np.square(a - earlier if len(earlier) == len(a) else a).sum()
            rounding += np.square(a * summary["epsilon"] * _ROUNDINGS).sum()
        if not errors:
            continue
        squares = np.sort(np.concatenate([*errors.values()]))
        outliers = int(len(squares) * _OUTLIERS) if kind == PARAMETERS else 0
        error = squares[: len(squares) - outliers].sum()
        share = 0.0 if error <= rounding else float(np.sqrt(error / max(moved, error)))
        yield Distance(owner, kind, max(errors, key=lambda name: errors[name].sum()), share)


def _values(summary: Summary | None) -> np.ndarray:
    samples = np.array(summary["samples"] if summary else [], np.float64)
    return np.nan_to_num(samples, posinf=0, neginf=0)


def _whole_tensors(records: list[Record]) -> dict[tuple[str, str], dict[str, Summary]]:
    """Takes each sample from the first rank that has it."""
    whole: dict[tuple[str, str], dict[str, Summary]] = {}
    for record in records:
        for owner, tensors in record["tensors"].items():
            for name, summary in tensors.items():
                known = whole.setdefault((owner, summary["kind"]), {})
                merged = known.setdefault(name, summary.copy())
                if None in merged["samples"]:
                    pairs = zip(merged["samples"], summary["samples"], strict=False)
                    merged["samples"] = [b if a is None else a for a, b in pairs]
    return whole
