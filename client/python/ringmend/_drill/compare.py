"""The verdict on a trial, from its records and those of two undisturbed runs."""

import enum
import math
from typing import NamedTuple

from ringmend._drill.distance import distances, first_unequal
from ringmend._drill.records import BATCH_NORM, DROPOUT, LOW_PRECISION, RANDOM, Record
from ringmend._drill.trial import Trial

# These three are shares of how far training has moved the tensors.
_ROUNDING, _LOW_PRECISION_ROUNDING, _MOST_NOISE = 0.01, 0.1, 0.02
_NOISE_MARGIN = 5
_RATE_TOLERANCE = 1e-6
_MOST_VARIABLES = 3
_EXAMPLES = "the examples"
_DEPENDS_ON_SIZE = {
    DROPOUT: "dropout draws other numbers at another size",
    BATCH_NORM: "BatchNorm normalizes over other batches at another size",
    RANDOM: "each step draws random numbers, which reach other examples at another size",
}


class Outcome(enum.Enum):
    SAME = "same"
    DIFFERS = "DIFFERS"
    FAILS = "FAILS"
    INCONCLUSIVE = "inconclusive"

    def __str__(self) -> str:
        return self.value


class Verdict(NamedTuple):
    outcome: Outcome
    detail: str


class Comparison:
    def __init__(self, first: Trial, second: Trial) -> None:
        self._first, self._second = first.steps, second.steps
        self._steps = sorted(first.steps.keys() & second.steps.keys())
        names = ((self._first_exact(first.steps[x], second.steps[x]), x) for x in self._steps)
        self._noise = next((f"{name}, {_when(step)}" for name, step in names if name), None)
        if first.steps.keys() != second.steps.keys():
            self._noise = self._noise or "the number of steps"

    def describe_noise(self) -> tuple[str, str]:
        return ("noise", self._noise) if self._noise else (str(Outcome.SAME), "bit for bit")

    def judge(self, trial: Trial) -> Verdict:
        if not trial.has_killed:
            reason = trial.failure or "the training ended first"
            return Verdict(Outcome.INCONCLUSIVE, f"no kill happened: {reason}")
        if failure := trial.refusal or trial.failure:
            return Verdict(Outcome.FAILS, failure)
        start = trial.resumed[0]["step"] if trial.resumed else 0
        if not start:
            return Verdict(Outcome.INCONCLUSIVE, "the job did not go on from a trained state")
        unclear = None
        for step in (x for x in self._steps if x > start and x in trial.steps):
            verdict = self._judge_step(0 if self._noise else start, step, trial.steps[step])
            if verdict and verdict.outcome is Outcome.DIFFERS:
                return self._explain(trial, step, verdict.detail)
            unclear = unclear or verdict
        if unclear:
            return unclear
        if (steps := max(trial.steps)) not in (max(self._first), max(self._second)):
            detail = f"the number of steps, which is {steps} and not {max(self._first)}"
            return Verdict(Outcome.DIFFERS, detail)
        if self._noise:
            return Verdict(Outcome.SAME, "within the noise")
        return Verdict(Outcome.SAME, "up to rounding" if trial.plan.smaller_size else "bit for bit")

    @staticmethod
    def _first_exact(expected: list[Record], actual: list[Record]) -> str | None:
        return (
            _first_rate(expected, actual)
            or _other_examples(expected, actual)
            or first_unequal(expected, actual)
        )

    def _judge_step(self, start: int, step: int, actual: list[Record]) -> Verdict | None:
        """None if the step is the same. The detail of a difference is only its name."""
        expected, again = self._first[step], self._second[step]
        is_resized = len(actual) != len(expected)
        if not self._noise and not is_resized:
            name = self._first_exact(expected, actual)
            return Verdict(Outcome.DIFFERS, name) if name else None
        if noisy := _first_rate(expected, again):
            return _hidden(noisy)
        if name := _first_rate(expected, actual):
            return Verdict(Outcome.DIFFERS, name)
        if noisy := _other_examples(expected, again):
            return _hidden(noisy)
        examples = _other_examples(expected, actual)
        if examples and not is_resized:
            return Verdict(Outcome.DIFFERS, examples)
        verdict = self._judge_tensors(start, step, actual)
        if not verdict or verdict.outcome is not Outcome.DIFFERS or not is_resized:
            return verdict
        rows = _total(expected, "rows"), _total(actual, "rows")
        if rows[0] != rows[1] and _total(expected, "elements") != _total(actual, "elements"):
            return Verdict(Outcome.DIFFERS, f"{_EXAMPLES} ({rows[1]} in place of {rows[0]})")
        if reason := self._reason_to_depend_on_size():
            return Verdict(Outcome.INCONCLUSIVE, f"{reason}, which is no fault of the script")
        return Verdict(Outcome.DIFFERS, examples or verdict.detail)

    def _judge_tensors(self, start: int, step: int, actual: list[Record]) -> Verdict | None:
        before, expected = self._first[start], self._first[step]
        noise = {(x.owner, x.kind): x for x in distances(before, expected, self._second[step])}
        is_coarse = any(LOW_PRECISION in x["traits"] for x in expected)
        rounding = _LOW_PRECISION_ROUNDING if is_coarse else _ROUNDING
        loudest = max(noise.values(), key=lambda x: x.share, default=None)
        for distance in distances(before, expected, actual):
            own = noise.get((distance.owner, distance.kind))
            if distance.share > max(rounding, _NOISE_MARGIN * own.share if own else 0):
                return Verdict(Outcome.DIFFERS, distance.name)
        return _hidden(loudest.name) if loudest and loudest.share > _MOST_NOISE else None

    def _reason_to_depend_on_size(self) -> str | None:
        steps = [{x for each in self._first[s] for x in each["traits"]} for s in self._steps if s]
        traits = set[str]().union(*steps)
        if not all(RANDOM in each for each in steps):  # A loader draws once for each epoch.
            traits.discard(RANDOM)
        return next((text for trait, text in _DEPENDS_ON_SIZE.items() if trait in traits), None)

    def _explain(self, trial: Trial, step: int, name: str) -> Verdict:
        start = trial.resumed[0]["step"]
        earlier = self._first[start - 1], trial.steps[start - 1]
        if not self._noise and (noisy := self._first_exact(*earlier)):
            return _hidden(noisy)  # The two undisturbed runs were equal by chance.
        detail = f"{name}, {_when(step)}"
        lost = self._other_variables(start, trial.resumed)
        still = self._other_variables(step, trial.steps[step])
        if names := [x for x in lost if x in still][:_MOST_VARIABLES]:
            noun = "variable" + "s" * (len(names) > 1)
            detail += f"; the recovery changed the {noun} {', '.join(names)}"
        return Verdict(Outcome.DIFFERS, detail)

    def _other_variables(self, step: int, actual: list[Record]) -> list[str]:
        """Those that differ between undisturbed runs, as a time does, are left out."""
        runs = zip(self._first.get(step, ()), self._second.get(step, ()), actual, strict=False)
        names = [
            name
            for first, second, other in runs
            for name, value in first["variables"].items()
            if second["variables"].get(name) == value != other["variables"].get(name, value)
        ]
        return [*dict.fromkeys(names)]


def _when(step: int) -> str:
    return f"in step {step}" if step else "before the first step"


def _hidden(name: str) -> Verdict:
    return Verdict(
        Outcome.INCONCLUSIVE, f"noise hides the result: undisturbed runs differ in {name}"
    )


def _first_rate(expected: list[Record], actual: list[Record]) -> str | None:
    for first, second in zip(expected, actual, strict=False):
        for name, value in first["rates"].items():
            other = second["rates"].get(name, value)
            if not math.isclose(value, other, rel_tol=_RATE_TOLERANCE):
                return f"{name} ({other:.6g} in place of {value:.6g})"
    return None


def _total(records: list[Record], field: str) -> int:
    return sum(x["examples"][field] for x in records)  # type: ignore[literal-required]


def _other_examples(expected: list[Record], actual: list[Record]) -> str | None:
    if len(expected) == len(actual):
        pairs = zip(expected, actual, strict=True)
        return _EXAMPLES if any(a["examples"] != b["examples"] for a, b in pairs) else None
    # Rows that are padded to other lengths cannot be compared.
    is_comparable = _total(expected, "elements") == _total(actual, "elements")
    differ = _total(expected, "sum_of_rows") != _total(actual, "sum_of_rows")
    return _EXAMPLES if is_comparable and differ else None
