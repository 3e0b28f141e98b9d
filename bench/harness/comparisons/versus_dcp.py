"""Times elastic's checkpoints beside those of torch.distributed.checkpoint, in the same process."""

import functools
import resource
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from support.processes import BIN

from harness.text import KIB, MIB, print_table


def _seconds_of(function: Callable[..., object], *args: Any, **options: Any) -> float:
    start = time.perf_counter()
    function(*args, **options)
    return time.perf_counter() - start


def _take_turns(job: Any, model: Any, folder: Path, rounds: int) -> list[tuple[float, float]]:
    """Ringmend's time is that of a snapshot and its save. Each writes to an empty folder."""
    from torch.distributed.checkpoint.state_dict_saver import save

    def save_a_step() -> None:
        next(steps, None)
        job._checkpointer._saver.wait()

    steps = job.steps(rounds + 1, model=model, save_every=1)
    next(steps)
    samples = []
    for _ in range(rounds + 1):
        for earlier in folder.glob("*/step-*"):
            shutil.rmtree(earlier)
        theirs = _seconds_of(
            save, model.state_dict(), checkpoint_id=folder / "torch/step-0", no_dist=True
        )
        shutil.rmtree(folder / "torch")
        samples.append((_seconds_of(save_a_step), theirs))
    return samples[1:]  # In the first, the second snapshot's memory is new.


def _measure(tensors: int, elements: int, rounds: int) -> list[float]:
    import torch

    import ringmend.torch

    warnings.simplefilter("ignore")  # torch says that it saves in one process.
    model = torch.nn.Module()
    for number in range(tensors):
        model.register_parameter(f"p{number}", torch.nn.Parameter(torch.rand(elements)))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Beside the build, since the usual folder for temporary files may be in memory.
    with tempfile.TemporaryDirectory(dir=BIN.parent) as folder, ringmend.init() as group:
        elastic = ringmend.torch.elastic(group=group, directory=Path(folder, "ringmend"))
        samples = elastic(_take_turns)(model, Path(folder), rounds) or []
        peak = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * KIB / MIB
        resume = _seconds_of(elastic(lambda job: job.steps(job.step, model=model)))
    ours, theirs = map(statistics.median, zip(*samples, strict=True))
    return [ours, theirs, ours / theirs, resume, peak]


def check_checkpoint(rounds: int, mebibytes: int) -> None:
    """Saving and verifying on one rank, in turns with dcp.save."""
    from support.forked_job import in_child

    cases = [(f"{mebibytes:,} MiB in 64 tensors", 64, mebibytes * MIB // 64 // 4)]
    cases += [(f"{count:,} tensors of 4 KiB", count, KIB) for count in (100, 1000, 10_000)]
    rows = []
    for name, tensors, elements in cases:
        *figures, peak = in_child(functools.partial(_measure, tensors, elements, rounds))
        rows.append([name, *(f"{x:.2f}" for x in figures), f"{peak:,.0f}"])
    columns = ["Save (s)", "`dcp.save` (s)", "Ratio", "Resume (s)", "Peak memory (MiB)"]
    print_table(["State", *columns], rows)
