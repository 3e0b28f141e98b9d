"""Times a torch.distributed backend by the method of `ringmend bench`."""

import importlib
import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait

import torch
import torch.distributed as dist
from support.processes import TIMEOUT_SECONDS, JobError, Processes

from harness.comparisons.sweep import DDP, Cell, Sweep

MAX_BATCHES = 16
WARM_UP_SECONDS = 0.1
DDP_WIDTHS = (1024, 2048, 2048, 2048, 10)  # 10.5 million parameters.
DDP_BATCH = 32

Call = Callable[[], object]


def slowest(seconds: float) -> float:
    value = torch.tensor([seconds], dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return value.item()


def time_calls(call: Call, seconds: float) -> float:
    """The same algorithm as TimeCalls in cli/bench/sweep.cc."""
    times: list[float] = []
    calls, spent = 1, slowest(0)
    while not times or spent < seconds:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        took = slowest(time.perf_counter() - start)
        spent += took
        if took < seconds / MAX_BATCHES:
            calls *= 2
        else:
            times.append(took / calls)
    return statistics.median(times)


def checked_collective(cell: Cell) -> Call:
    """Returns the call that `cell` names, after checking its result once."""
    rank, ranks, dtype = dist.get_rank(), cell.ranks, getattr(torch, cell.dtype)
    parts = 1 if cell.collective in ("all-reduce", "broadcast") else ranks
    count = max(cell.size // dtype.itemsize // parts, 1)
    whole = torch.full((parts * count,), rank + 1, dtype=dtype)
    part = whole[:count].clone() if parts > 1 else whole
    total = [ranks * (ranks + 1) // 2]
    calls: dict[str, tuple[Call, torch.Tensor, list[int]]] = {
        "all-reduce": (lambda: dist.all_reduce(whole), whole, total),
        "broadcast": (lambda: dist.broadcast(whole, 0), whole, [1]),
        "all-gather": (lambda: dist.all_gather_single(whole, part), whole, [*range(1, ranks + 1)]),
        "reduce-scatter": (lambda: dist.reduce_scatter_single(part, whole), part, total),
    }
    call, output, values = calls[cell.collective]
    call()
    for piece, value in zip(output.chunk(len(values)), values, strict=True):
        if any(extreme != value for extreme in piece.aminmax()):
            raise JobError(f"a wrong result in {cell}")
    return call


def warm_training_step() -> Call:
    layers: list[torch.nn.Module] = []
    for inputs, outputs in itertools.pairwise(DDP_WIDTHS):
        layers += [torch.nn.Linear(inputs, outputs), torch.nn.ReLU()]
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(*layers[:-1]), gradient_as_bucket_view=True
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batch = torch.randn(DDP_BATCH, DDP_WIDTHS[0])
    labels = torch.randint(DDP_WIDTHS[-1], (DDP_BATCH,))

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch), labels).backward()
        optimizer.step()

    for _ in range(3):  # DDP rebuilds its buckets in the second step.
        step()
    return step


def run_rank(backend: str, variables: dict[str, str], sweep: Sweep, results: Connection) -> None:
    os.environ.update(variables)
    if backend == "ringmend":
        importlib.import_module("ringmend.torch")  # After the fork: gRPC is not fork-safe.
    dist.init_process_group(backend)
    torch.manual_seed(dist.get_rank())
    time_calls(lambda: slowest(0), WARM_UP_SECONDS)
    times = []
    for cell in sweep.cells():
        call = warm_training_step() if cell.collective == DDP else checked_collective(cell)
        times.append(time_calls(call, sweep.seconds) * 1e6)
    if dist.get_rank() == 0:
        results.send(times)
    dist.barrier()
    dist.destroy_process_group()


def time_backend(backend: str, daemons: bool, sweep: Sweep) -> list[float]:
    """Ranks are forked from this process, so that torch is imported once for all rounds."""
    importlib.import_module("torch._dynamo")  # Otherwise every rank would import it again.
    fork = multiprocessing.get_context("fork")
    reader, writer = fork.Pipe(duplex=False)
    with Processes() as job:
        shared = {
            "WORLD_SIZE": str(sweep.ranks),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(job.reserve_port()),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        running = {}
        for rank, worker in enumerate(job.plan_job(sweep.ranks)):
            daemon = job.start_daemon(worker)[1] if daemons else {}
            variables = {**shared, **daemon, "RANK": str(rank)}
            process = fork.Process(target=run_rank, args=(backend, variables, sweep, writer))
            process.start()
            job.callback(process.kill)
            running[process.sentinel] = process
        while running:
            if not (ended := wait(list(running), TIMEOUT_SECONDS)):
                raise JobError(f"the {backend} backend hung")
            for process in [running.pop(sentinel) for sentinel in [*running] if sentinel in ended]:
                process.join()
                if process.exitcode != 0:
                    raise JobError(f"a rank of the {backend} backend failed")
    return list(reader.recv())
