"""Measures examples/elastic_gpt2.py. As a program, it is one rank that reports on its steps."""

import importlib.util
import itertools
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from support.processes import RINGMEND, TIMEOUT_SECONDS, JobError, Processes

from harness.text import KIB, MIB, print_table

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"
RANKS = 4
_MARK = "event "
# Names a file. Until it exists, the ranks do not begin their last step.
_GATE = "BENCH_GATE"
Event = dict[str, Any]


class Run:
    """A launcher's output. Times are on the clock of time.monotonic()."""

    def __init__(self, launcher: "subprocess.Popen[bytes]") -> None:
        self.log: list[str] = []
        self.events: list[Event] = []
        self.standby: psutil.Process | None = None  # The latest that was ready.
        self.has_no_standby = False
        self._launcher = launcher

    def __iter__(self) -> Iterator[Event]:
        assert self._launcher.stdout is not None
        for line in self._launcher.stdout:
            self.log.append(line.decode(errors="replace"))
            for text in re.findall(_MARK + r"(\{.*?\})", self.log[-1]):
                self.events.append(json.loads(text))
                yield self.events[-1]
            if ready := re.search(r"a standby is ready \(process (\d+)", self.log[-1]):
                self.standby = psutil.Process(int(ready[1]))
            self.has_no_standby |= "keeping no standby" in self.log[-1]
            if ready or self.has_no_standby:
                yield {"name": "standby", "rank": None, "size": None}
        if self._launcher.wait() != 0:
            raise JobError("the job failed:\n" + "".join(self.log))

    def named(self, name: str, **fields: object) -> list[Event]:
        wanted = {"name": name, **fields}.items()
        return [event for event in self.events if wanted <= event.items()]


@contextmanager
def launch(
    launcher: Sequence[str], mode: str, gate: Path | None = None, **flags: object
) -> Iterator[Run]:
    if importlib.util.find_spec("transformers") is None:
        raise JobError(f"this needs: {sys.executable} -m pip install transformers tqdm")
    arguments = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
    variables = {_GATE: str(gate)} if gate else {}
    with Processes() as job:
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        yield Run(job.start([*launcher, "-m", __name__, mode, *arguments], variables, **streams))


def ringmend_run(on_failure: str, *flags: str, ranks: int = RANKS) -> list[str]:
    options = ["-n", str(ranks), "--on-failure", on_failure, *flags]
    return [RINGMEND, "run", *options, "--", sys.executable]


def kill_in_last_step(run: Run, last: int, like: Run | None = None) -> tuple[float, float]:
    """Returns when rank 2 was killed, halfway through the step, and when all had begun one anew.

    The step before it, in this run or in `like`, tells how long it will take.
    """
    killed = None
    for event in run:
        if killed is None and event in run.named("begin", step=last, rank=2):
            begin, end = (
                (like or run).named(x, step=last - 1, rank=2)[0] for x in ("begin", "end")
            )
            time.sleep((end["time"] - begin["time"]) / 2)
            killed = time.monotonic()
            os.kill(event["pid"], signal.SIGKILL)
    again = [event for event in run.named("begin", step=last) if event["time"] > (killed or 0)]
    if killed is None or not again:
        raise JobError("the kill missed its step:\n" + "".join(run.log))
    return killed, max(event["time"] for event in again)


def await_standby(run: Run, last: int) -> psutil.Process:
    """Returns it once the ranks wait to begin step `last`, and it has made all their imports."""
    for _ in run:
        if run.has_no_standby or (run.standby and len(run.named("end", step=last - 1)) == RANKS):
            break
    if run.has_no_standby or run.standby is None:
        raise JobError("there is no standby:\n" + "".join(run.log))
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while run.standby.cpu_percent(interval=2) > 0 and time.monotonic() < deadline:
        pass
    return run.standby


def check_recovery(batch: int, length: int, model: str) -> None:
    """From SIGKILL to the example's next step: shrinking, with a standby, and under torchrun."""
    flags: dict[str, Any] = {"steps": 3, "batch": batch, "length": length, "model": model}
    with launch(ringmend_run("continue"), "elastic", **flags) as shrunk:
        shrunk_span = kill_in_last_step(shrunk, 2)
    with tempfile.TemporaryDirectory() as directory:
        gate = Path(directory, "gate")
        with launch(ringmend_run("continue", "--respawn", "1"), "same-size", gate, **flags) as kept:
            standby = await_standby(kept, 2)
            memory = standby.memory_full_info()
            gate.touch()
            kept_span = kill_in_last_step(kept, 2, like=shrunk)  # Imports slowed its own steps.
    if not kept.named("begin", pid=standby.pid, size=RANKS):
        raise JobError("the standby did not replace the rank:\n" + "".join(kept.log))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}", "--max-restarts=1"]
    with (
        tempfile.TemporaryDirectory() as directory,
        launch(torchrun, "gloo", directory=directory, **flags) as theirs,
    ):
        their_span = kill_in_last_step(theirs, 2)

    def column(run: Run, killed: float, resumed: float) -> list[float]:
        """Each part ends when the last rank is through it."""
        names = ("left", "started", "building", "built")
        ends = [max([killed, *(x["time"] for x in run.named(name))]) for name in names]
        ends = list(itertools.accumulate([killed, *ends, resumed], max))
        return [*(after - before for before, after in itertools.pairwise(ends)), resumed - killed]

    parts = ["Leave the step", "End and start processes", "Import, or agree and copy"]
    parts += ["Build and shard the model", "Restore", "In all"]
    columns = column(shrunk, *shrunk_span), column(kept, *kept_span), column(theirs, *their_span)
    rows = [[part, *(f"{x:.2f}" for x in row)] for part, *row in zip(parts, *columns, strict=True)]
    print_table(["Seconds", "Shrinking", "With a standby", "torchrun"], rows)
    shrinking, replacing, restarting = (each[-1] for each in columns)
    print(f"Shrinking is {restarting / shrinking:.1f} times as fast as torchrun")
    print(f"A standby is {restarting / replacing:.1f} times as fast as torchrun", end=", ")
    print(f"and takes {replacing - shrinking:+.2f} s beside shrinking")
    print(f"The standby's memory: {memory.rss / MIB:.0f} MiB RSS, {memory.pss / MIB:.0f} MiB PSS")
    for run in (shrunk, kept):
        print(*{line.strip() for line in run.log if "went on at step" in line}, sep="\n")


def check_overhead(steps: int, batch: int, length: int) -> None:
    """The example's step and memory with `every=1`, beside the same loop under plain `abort`."""
    warm_up = 2  # The optimizer's state and the snapshots' buffers are made in these.
    flags: dict[str, Any] = {"steps": warm_up + steps + 1, "batch": batch, "length": length}
    modes = {"abort": "ringmend", "continue": "elastic"}
    ends: dict[str, list[Event]] = {name: [] for name in modes}
    times: dict[str, list[float]] = {name: [] for name in modes}
    pauses: dict[str, list[float]] = {name: [] for name in modes}
    for name in ("abort", "continue", "continue", "abort"):  # The machine's speed drifts.
        with launch(ringmend_run(name), modes[name], **flags) as run:
            list(run)
        begun, ended = (
            [x["time"] for x in run.named(k, rank=0)][warm_up:] for k in ("begin", "end")
        )
        times[name] += [b - a for a, b in itertools.pairwise(ended)]
        pauses[name] += [b - a for a, b in zip(ended, begun[1:], strict=False)]
        ends[name] += run.named("end")
        print(name, *(f"{x:.2f}" for x in times[name][-steps:]), file=sys.stderr)
    seconds, between = ([statistics.median(x) for x in each.values()] for each in (times, pauses))
    peaks = [max(event["peak"] for event in each) for each in ends.values()]
    shard = max(event["shard"] for event in ends["continue"])
    rows = [
        [name, f"{seconds[i]:.2f}", f"{between[i]:.2f}", f"{peaks[i] / MIB:.0f}"]
        for i, name in enumerate(("`abort`", "`elastic`"))
    ]
    columns = ["Step (s)", "Of that, between steps", "Peak of a rank (MiB)"]
    print_table([f"{batch} x {length} tokens", *columns], rows)
    print(f"A step takes {seconds[1] / seconds[0] - 1:+.1%}")
    print(f"Extra memory: {(peaks[1] - peaks[0]) / shard:.2f} shards of {shard // MIB} MiB")


def check_curve(steps: int, batch: int, length: int, plot: Path | None) -> None:
    """The example's loss through five kills with replacements, and undisturbed on one rank."""
    flags: dict[str, Any] = {"steps": steps, "batch": batch, "length": length}
    kills: list[int] = []
    with launch(ringmend_run("continue", "--respawn", "5"), "elastic", **flags) as disturbed:
        for event in disturbed:
            due = len(kills) < 5 and event.get("step", 0) > (kills[-1] + 1 if kills else 1)
            is_victim = (event["rank"], event["size"]) == (len(kills) % RANKS, RANKS)
            if event["name"] == "begin" and due and is_victim:
                time.sleep(0.5)
                os.kill(event["pid"], signal.SIGKILL)
                kills.append(event["step"])
    with launch(ringmend_run("continue", ranks=1), "elastic", **flags) as undisturbed:
        list(undisturbed)
    expected, losses = (
        dict(sorted({x["step"]: x["loss"] for x in run.named("end")}.items()))
        for run in (undisturbed, disturbed)
    )
    if len(kills) < 5 or losses.keys() != expected.keys():
        raise JobError(f"there were {len(kills)} kills in {len(losses)} steps: raise --steps")
    difference = max(abs(losses[step] - expected[step]) for step in expected)
    print_table(["Steps", "Kills", "Largest difference in loss"], [[steps, 5, f"{difference:.1e}"]])
    if plot is not None:
        draw(expected, losses, kills, plot)


def draw(expected: dict[int, float], losses: dict[int, float], kills: list[int], to: Path) -> None:
    from matplotlib.figure import Figure  # Importing it takes a second.

    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(list(expected), list(expected.values()), label="Undisturbed, on 1 rank", linewidth=1)
    axes.plot(list(losses), list(losses.values()), ".", label="Five kills, on 3 or 4 ranks")
    for step in kills:
        label = "SIGKILL" if step == kills[0] else None
        axes.axvline(step, color="grey", linestyle=":", linewidth=1, label=label)
    axes.set(xlabel="Step", ylabel="Loss of the step's batch")
    axes.legend()
    figure.savefig(to, dpi=110)


def emit(name: str, **fields: object) -> None:
    rank, size = (int(os.environ[variable]) for variable in ("RANK", "WORLD_SIZE"))
    event = {"name": name, "time": time.monotonic(), "pid": os.getpid(), "rank": rank, "size": size}
    os.write(1, f"{_MARK}{json.dumps(event | fields)}\n".encode())


def load_example() -> Any:
    """The example, with its `build` and `train_step` reporting when they begin and end."""
    sys.path.insert(0, str(EXAMPLES))
    example: Any = importlib.import_module("elastic_gpt2")
    build, train_step = example.build, example.train_step

    def reporting_build(args: Any) -> Any:
        emit("building")
        state = build(args)
        emit("built")
        return state

    def reporting_step(state: dict[str, Any], *args: Any) -> Any:
        step = state["scheduler"].last_epoch
        is_last = step == state["scheduler"].total_iters - 1
        while is_last and _GATE in os.environ and not os.path.exists(os.environ[_GATE]):
            time.sleep(0.01)
        emit("begin", step=step)
        try:
            loss = train_step(state, *args)
        except RuntimeError:
            emit("left")
            raise
        moments = (x for each in state["optimizer"].state.values() for x in each.values() if x.ndim)
        shard = sum(x.to_local().nbytes for x in (*state["model"].parameters(), *moments))
        peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * KIB
        emit("end", step=step, loss=loss, peak=peak, shard=shard)
        return loss

    example.build, example.train_step = reporting_build, reporting_step
    return example


def train_at_same_size(example: Any) -> None:
    import ringmend.torch

    example.train = ringmend.torch.elastic(sizes=[RANKS])(example.train.__wrapped__)
    example.main()


def train_without_elastic(example: Any, backend: str) -> None:
    """The example's loop. With a directory, it keeps a checkpoint from before the last step."""
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch._C._distributed_c10d import PrefixStore
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.rendezvous import rendezvous

    from ringmend.torch._elastic.sampler import Sampler, Schedule

    args = example.parse_arguments()
    data = example.load_sequences(args)
    store, rank, size = next(rendezvous("env://")) if backend == "gloo" else (None, -1, -1)
    if store is not None:  # torchrun's store still has the addresses from before the restart.
        store = PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    state = example.build(args)
    model, optimizer, scheduler = state.values()
    sampler = Sampler(Schedule(len(data), args.batch), dist.get_rank(), dist.get_world_size(), int)

    def checkpoint() -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "scheduler": scheduler}

    resumes = args.directory is not None and Path(args.directory, ".metadata").exists()
    if resumes:
        saved = checkpoint()
        dcp.load(saved, checkpoint_id=args.directory)  # type: ignore[attr-defined]
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
    for step in range(scheduler.last_epoch, args.steps):
        if args.directory is not None and step == args.steps - 1 and not resumes:
            dcp.save(checkpoint(), checkpoint_id=args.directory)  # type: ignore[attr-defined]
        example.train_step(state, data[sampler[step]], sampler.weight)
    dist.destroy_process_group()


if __name__ == "__main__":
    emit("started")
    if (chosen := sys.argv.pop(1)) == "elastic":
        load_example().main()
    elif chosen == "same-size":
        train_at_same_size(load_example())
    else:
        train_without_elastic(load_example(), chosen)
