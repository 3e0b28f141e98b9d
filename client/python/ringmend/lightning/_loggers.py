"""Has Lightning's loggers that write files go on in the same folder after a recovery."""

import csv
import os
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger


def _file_loggers(trainer: Any) -> list[Any]:
    return [x for x in trainer.loggers if isinstance(x, CSVLogger | TensorBoardLogger)]


def save_versions(trainer: Any) -> list[Any]:
    return [logger.version for logger in _file_loggers(trainer)] if trainer.is_global_zero else []


def continue_logs(trainer: Any, versions: list[Any], step: int) -> None:
    """`step` is the first that will be logged again. A new CSVLogger would delete its old rows."""
    for logger, version in zip(_file_loggers(trainer), versions, strict=False):
        if logger._experiment is not None or not trainer.is_global_zero:
            continue  # The script has begun to write to it.
        logger._version = version
        path = os.path.join(logger.log_dir, "metrics.csv")
        if isinstance(logger, CSVLogger) and get_filesystem(path).isfile(path):
            with get_filesystem(path).open(path, "r", newline="") as file:
                rows = [row for row in csv.DictReader(file) if _is_before(row, step)]
            logger.experiment.metrics[:0] = rows
            logger.save()


def _is_before(row: dict[str, Any], step: int) -> bool:
    """The last row is incomplete if its writer was killed."""
    return None not in row.values() and not (row["step"].isdigit() and int(row["step"]) >= step)
