"""Runs one job of a drill, and reads what its ranks have recorded."""

import fcntl
import os
import subprocess
import tempfile
import threading
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from ringmend._drill.records import FOLDER_VARIABLE, Folder, Plan, Record

_POLL_SECONDS = 0.05
_LINES_KEPT = 40
_SECONDS_TO_END = 10


@dataclass(frozen=True)
class Command:
    launcher: str
    interpreter: list[str]
    program: list[str]


@dataclass(frozen=True)
class Trial:
    plan: Plan
    steps: dict[int, list[Record]]  # By step and then by rank. A repeated step has its last run.
    resumed: list[Record]  # The ranks as they began again after the kill.
    has_killed: bool
    refusal: str | None  # Why the script cannot be drilled.
    failure: str | None  # How it ended, if not at the drill's wish.
    output: str  # Its last lines.


def run_trial(command: Command, plan: Plan) -> Trial:
    with tempfile.TemporaryDirectory(prefix="ringmend-drill-", ignore_cleanup_errors=True) as path:
        folder = Folder(path)
        folder.output.mkdir()
        folder.write_plan(plan)
        with folder.lock.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            code, output = _run_job(command, plan, folder)
        records: list[Record] = sorted(folder.read("step-*"), key=lambda x: x["rank"])
        repeated = {x["step"] for x in records if x["is_after_kill"]}
        steps: dict[int, list[Record]] = {}
        for record in sorted(records, key=lambda x: x["step"]):
            if record["is_after_kill"] or record["step"] not in repeated:
                steps.setdefault(record["step"], []).append(record)
        errors = sorted(folder.read("error-*"), key=lambda x: x["is_from_another_rank"])
        failure = errors[0]["summary"] if errors else f"the job exited with {code}"
        return Trial(
            plan=plan,
            steps=steps,
            resumed=sorted(folder.read("resumed-*"), key=lambda x: x["rank"]),
            has_killed=folder.has_kill_happened(),
            refusal=next(iter(folder.read("refused-*")), None),
            failure=None if _is_done(folder) else failure,
            output=(errors and errors[0]["traceback"]) or output,
        )


def _is_done(folder: Folder) -> bool:
    sizes = folder.read("done-*")
    return bool(sizes) and len(sizes) >= max(sizes)


def _run_job(command: Command, plan: Plan, folder: Folder) -> tuple[int | None, str]:
    """Returns the launcher's exit code, if it has ended by itself, and its last lines."""
    is_replaced = plan.victim is not None and plan.smaller_size is None
    flags = ["-n", str(plan.ranks), "--nnodes", "1", "--on-failure", "continue"]
    flags += ["--respawn", "1", "--standby", "0"] * is_replaced
    start = str(Path(__file__).with_name("start.py"))
    variables = {"RINGMEND_DRILL": "1", FOLDER_VARIABLE: str(folder.path), "WANDB_MODE": "disabled"}
    job = subprocess.Popen(
        [command.launcher, "run", *flags, "--", *command.interpreter, start, *command.program],
        env={"PYTHONHASHSEED": "0", **os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,  # Ctrl-C must not reach a script that would answer by saving.
    )
    lines = deque[str](maxlen=_LINES_KEPT)
    reader = threading.Thread(target=lambda: lines.extend(job.stdout or ()), daemon=True)
    reader.start()
    try:
        while job.poll() is None and not (
            _is_done(folder) or folder.read("error-*") or folder.read("refused-*")
        ):
            reader.join(_POLL_SECONDS)
        code = job.poll()
    finally:
        job.kill()  # Its supervisor then kills every descendant, and so closes the pipe.
        job.wait()
        reader.join(_SECONDS_TO_END)
    return code, "".join(lines.copy())
