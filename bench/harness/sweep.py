"""What bench/compare measures: one cell of a table, and the cells of one run."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

DDP = "ddp"  # Used as a collective's name, to time one training step.


@dataclass(frozen=True)
class Cell:
    ranks: int
    collective: str
    dtype: str
    size: int


@dataclass(frozen=True)
class Sweep:
    """The cells that one job times: every combination of collective, dtype and size."""

    ranks: int
    collectives: Sequence[str]
    dtypes: Sequence[str]
    sizes: Sequence[int]
    seconds: float

    def cells(self) -> list[Cell]:
        rows = itertools.product(self.collectives, self.dtypes, self.sizes)
        return [Cell(self.ranks, *row) for row in rows]

    def flags(self) -> list[str]:
        return [
            f"--collective={','.join(self.collectives)}",
            f"--dtype={','.join(self.dtypes)}",
            f"--sizes={','.join(map(str, self.sizes))}",
            f"--seconds={self.seconds}",
        ]
