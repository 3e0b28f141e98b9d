"""The files in a trial's folder, through which the drill and the ranks talk."""

import fcntl
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn, TypedDict

FOLDER_VARIABLE = "_RINGMEND_DRILL_FOLDER"
PARAMETERS = "parameters"


@dataclass(frozen=True)
class Plan:
    ranks: int
    steps: int
    victim: int | None = None
    kill_step: int = 0  # The victim dies at the end of this step, counted from 1.
    smaller_size: int | None = None  # Without it, the victim is replaced.


class Summary(TypedDict):
    """Of one rank's part of a tensor."""

    kind: str  # PARAMETERS, "buffers", or a key of an optimizer's state.
    digest: str
    epsilon: float
    # Elements at places that depend only on the whole tensor's shape. None if another rank has it.
    samples: list[float | None]


class Examples(TypedDict):
    """What the trained modules were called with in one step."""

    digest: str
    rows: int
    elements: int
    sum_of_rows: int  # Of their hashes, so that it does not matter which rank had which.


class Record(TypedDict):
    """One rank after one step, or as it begins."""

    step: int
    rank: int
    size: int
    is_after_kill: bool
    smaller_sizes: list[int]  # Those to which the job would shrink.
    examples: Examples
    traits: list[str]  # Those of the constants below that the step has shown.
    rates: dict[str, float]
    tensors: dict[str, dict[str, Summary]]  # By the name of their owner, and then by their own.
    variables: dict[str, str]


DROPOUT, BATCH_NORM, RANDOM, LOW_PRECISION = "dropout", "BatchNorm", "random", "low precision"


class Folder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.output = self.path / "output"  # In place of the script's own folders.
        self.lock = self.path / "lock"  # The drill holds it for as long as the trial lasts.

    def write(self, name: str, value: Any) -> None:
        """A reader sees all of it or nothing."""
        partial = self.path / f"{os.getpid()}.partial"
        partial.write_text(json.dumps(value))
        partial.replace(self.path / f"{name}.json")

    def read(self, pattern: str) -> list[Any]:
        return [json.loads(x.read_text()) for x in sorted(self.path.glob(f"{pattern}.json"))]

    def write_plan(self, plan: Plan) -> None:
        self.write("plan", asdict(plan))

    def read_plan(self) -> Plan:
        return Plan(**self.read("plan")[0])

    def has_kill_happened(self) -> bool:
        return bool(self.read("killed"))

    def stop(self, name: str, value: Any) -> NoReturn:
        """Writes a rank's last word. No more of the script runs, not even a `finally` block."""
        self.write(f"{name}-{os.getpid()}", value)
        with self.lock.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH)  # The drill kills this process, unless it is gone.
        os._exit(1)

    def refuse(self, reason: str) -> NoReturn:
        self.stop("refused", reason)
