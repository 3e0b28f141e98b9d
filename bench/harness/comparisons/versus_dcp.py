"""Times elastic's checkpoints beside those of torch.distributed.checkpoint, in the same run."""

import functools
import resource
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

from harness.text import KIB, MIB, print_table


def _model(tensors: int, elements: int) -> Any:
    import torch

    torch.manual_seed(0)
    return torch.nn.ParameterList([torch.rand(elements) for _ in range(tensors)])


def _seconds_of(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def _time_ringmend(model: Any, folder: str) -> dict[str, float]:
    """A job's last step, which is a snapshot and a save, and then a new job's resume."""
    import ringmend.torch

    def save(job: ringmend.torch.ElasticJob) -> float:
        steps = job.steps(3, model=model, directory=folder)
        for _ in range(3):  # By then the snapshots' buffers are being reused.
            next(steps)
        return _seconds_of(lambda: next(steps, None))

    def resume(job: ringmend.torch.ElasticJob) -> float:
        return _seconds_of(lambda: job.steps(3, model=model, directory=folder))

    with ringmend.init() as group:
        run = ringmend.torch.elastic(group=group)
        return {"save": run(save)() or 0, "resume": run(resume)() or 0}


def _time_dcp(model: Any, folder: str) -> dict[str, float]:
    from torch.distributed.checkpoint.state_dict_loader import load
    from torch.distributed.checkpoint.state_dict_saver import save

    warnings.simplefilter("ignore")  # It says that it runs in one process.
    return {
        "save": _seconds_of(lambda: save(model.state_dict(), checkpoint_id=folder, no_dist=True)),
        "resume": _seconds_of(lambda: load(model.state_dict(), checkpoint_id=folder, no_dist=True)),
    }


def _measure(tensors: int, elements: int, rounds: int) -> list[dict[str, float]]:
    """Ringmend's medians and torch's. They take turns, each time in a new process."""
    from support.forked_job import in_child
    from support.processes import BIN

    def run(timer: Callable[[Any, str], dict[str, float]]) -> dict[str, float]:
        model = _model(tensors, elements)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        # Beside the build, since the usual folder for temporary files may be in memory.
        with tempfile.TemporaryDirectory(prefix="checkpoints-", dir=BIN.parent) as folder:
            seconds = timer(model, folder)
        return {
            **seconds,
            "memory": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * KIB / MIB,
        }

    timers = (_time_ringmend, _time_dcp)
    samples = [[in_child(functools.partial(run, x)) for x in timers] for _ in range(rounds)]
    return [
        {name: statistics.median(each[name] for each in column) for name in column[0]}
        for column in zip(*samples, strict=True)
    ]


def check_checkpoint(rounds: int, mebibytes: int) -> None:
    """Saving, verifying and resuming on one rank, beside dcp.save and dcp.load."""
    cases = [(f"{mebibytes} MiB in 64 tensors", 64, mebibytes * MIB // 64 // 4)]
    cases += [(f"{count:,} tensors of 4 KiB", count, KIB) for count in (100, 1000, 10_000)]
    rows = []
    for name, tensors, elements in cases:
        ours, theirs = _measure(tensors, elements, rounds)
        figures = [
            ours["save"],
            theirs["save"],
            ours["save"] / theirs["save"],
            ours["resume"],
            theirs["resume"],
        ]
        rows.append([name, *(f"{x:.2f}" for x in figures), f"{ours['memory']:.0f}"])
    columns = ["Save (s)", "`dcp.save`", "Ratio", "Resume (s)", "`dcp.load`", "Peak memory (MiB)"]
    print_table(["State", *columns], rows)
