"""Asks the user, chooses the trials and prints their rows. cli/drill.cc calls `main`."""

import argparse
import contextlib
import shlex
import signal
import sys
from collections.abc import Iterator

from ringmend._drill.compare import Comparison, Outcome
from ringmend._drill.records import Plan
from ringmend._drill.trial import Command, Trial, run_trial

_EXIT_DIFFERS, _EXIT_CANNOT_RUN, _EXIT_INCONCLUSIVE = 1, 2, 3
# A recovery may go back two steps, and one to the very start would test nothing.
_EARLIEST_KILL = 3
_NOTICE = """\
The drill runs the first {steps} steps of `{command}` several times, and kills ranks.
Checkpoints go to a temporary folder, the frameworks do not save, resume or upload, and the code
after the loop does not run. Other files that the script writes, in its steps or before them, are
written as usual. The script can tell a drill by RINGMEND_DRILL=1."""


class _CannotRun(Exception):
    pass


def main() -> int:
    parser = argparse.ArgumentParser(prog="ringmend drill")
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--launcher", required=True)
    parser.add_argument("--yes", action="store_true")
    parser.add_argument("--interpreter", action="append", required=True)
    parser.add_argument("--program", action="append", required=True, type=lambda x: x[1:])
    args = parser.parse_args()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    text = shlex.join([*args.interpreter, *args.program])
    print(_NOTICE.format(steps=args.steps, command=text), flush=True)
    try:
        if not args.yes:
            _ask()
        command = Command(args.launcher, args.interpreter, args.program)
        return _conclude(_drill(command, Plan(args.ranks, args.steps)))
    except _CannotRun as error:
        print(f"ringmend drill: {error}", file=sys.stderr)
        return _EXIT_CANNOT_RUN


def _ask() -> None:
    answer = ""
    with contextlib.suppress(EOFError, RuntimeError):  # Standard input may be closed.
        answer = input("Go on? [y/N] ")
    if not (sys.stdin and sys.stdin.isatty()):
        print(flush=True)
    if answer.strip().lower() not in ("y", "yes"):
        raise _CannotRun("nothing was run: answer y, or give --yes")


def _drill(command: Command, plan: Plan) -> list[Outcome]:
    first = _run_undisturbed(command, plan)
    steps = max(first.steps)
    last = first.steps[steps][0]
    if last["size"] < 2:
        raise _CannotRun("the script trains on one rank, so no other could outlive it")
    plan = Plan(last["size"], plan.steps)  # Without spares, which would stand in for a victim.
    print()
    _print_row("Trial", "Result", "Detail")
    _print_row(f"undisturbed, {plan.ranks} ranks", "reference", f"{steps} steps")
    comparison = Comparison(first, _run_undisturbed(command, plan))
    _print_row("undisturbed again", *comparison.describe_noise())
    outcomes = []
    for each in _plans_with_kill(plan, steps, last["smaller_sizes"]):
        trial = run_trial(command, each)
        outcome, detail = comparison.judge(trial)
        then = "replaced" if each.smaller_size is None else f"shrunk to {each.smaller_size}"
        _print_row(f"rank {each.victim} killed in step {each.kill_step}, {then}", outcome, detail)
        if outcome is Outcome.FAILS and outcome not in outcomes:
            print(trial.output, file=sys.stderr, flush=True)
        outcomes.append(outcome)
    return outcomes


def _run_undisturbed(command: Command, plan: Plan) -> Trial:
    trial = run_trial(command, plan)
    if trial.refusal:
        raise _CannotRun(trial.refusal)
    if trial.failure:
        print(trial.output, file=sys.stderr)
        raise _CannotRun(f"the script fails although no rank was killed: {trial.failure}")
    if not max(trial.steps, default=0):
        raise _CannotRun("the script's training ended before it had finished a step")
    return trial


def _plans_with_kill(plan: Plan, steps: int, smaller_sizes: list[int]) -> Iterator[Plan]:
    for size in (None, *sorted(smaller_sizes, reverse=True)):
        for victim, step in ((0, steps // 2), (plan.ranks - 1, steps // 2 + 1)):
            yield Plan(plan.ranks, plan.steps, victim, max(step, _EARLIEST_KILL), size)


def _print_row(trial: str, result: object, detail: str) -> None:
    print(f"{trial:<38} {result!s:<13} {detail}".rstrip(), flush=True)


def _conclude(outcomes: list[Outcome]) -> int:
    total, unclear = len(outcomes), outcomes.count(Outcome.INCONCLUSIVE)
    if bad := outcomes.count(Outcome.DIFFERS) + outcomes.count(Outcome.FAILS):
        print(f"\nFailed: a lost worker changed the training in {bad} of {total} trials.")
        return _EXIT_DIFFERS
    if unclear:
        print(f"\nInconclusive: no trial differs, but {unclear} of {total} could not be judged.")
        return _EXIT_INCONCLUSIVE
    print(f"\nPassed: the training was the same in all {total} trials.")
    return 0
