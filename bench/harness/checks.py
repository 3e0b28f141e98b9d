"""The command line of a program that runs one of several checks."""

import argparse
import sys
from collections.abc import Callable

from support.processes import JobError

from harness.text import parse_count


class Checks:
    def __init__(self, program: str, description: str | None) -> None:
        self._parser = argparse.ArgumentParser(program, description=description)
        self._commands = self._parser.add_subparsers(required=True, metavar="CHECK")

    def add(self, check: Callable[..., None], **counts: int) -> argparse.ArgumentParser:
        """`counts` are the check's whole-number arguments, with their defaults."""
        name = check.__name__.removeprefix("check_")
        command = self._commands.add_parser(name, help=check.__doc__, description=check.__doc__)
        command.set_defaults(check=check)
        for flag, count in counts.items():
            command.add_argument(f"--{flag}", type=parse_count, default=count, help=f"({count})")
        return command

    def run(self) -> None:
        arguments = vars(self._parser.parse_args())
        try:
            arguments.pop("check")(**arguments)
        except JobError as error:
            sys.exit(f"{self._parser.prog}: {error}")
