"""Runs the script with seeded generators, and reports how it ends."""

import os
import random
import sys
import traceback
from typing import Any, NoReturn

import ringmend
from ringmend._drill.rank.frameworks import Frameworks
from ringmend._drill.rank.imports import after_imports
from ringmend._drill.records import FOLDER_VARIABLE, Folder
from ringmend._standby.program import Program

_NO_FUNCTION = (
    "the script {} without having called an elastic function: decorate its training with "
    "`ringmend.torch.elastic`, or with the `elastic` of its framework's module"
)
_SEED_OF_REPLACEMENT = 1_000_003


def run_program(extends_path: bool) -> None:
    _Rank(Folder(os.environ.pop(FOLDER_VARIABLE))).run(Program(extends_path))


class _Rank:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._process = folder, os.getpid()
        self._recorder: Any = None  # Set once the script has imported ringmend.torch.
        # As without a drill, no two processes of one job begin with the same generators.
        self._seed = int(os.environ["RINGMEND_RANK"]) + 1
        self._seed += _SEED_OF_REPLACEMENT * folder.has_kill_happened()

    def run(self, program: Program) -> None:
        random.seed(self._seed)
        own = {
            "numpy.random": lambda module: module.seed(self._seed),
            "torch": self._prepare_torch,
            "ringmend.torch": self._install_recorder,
        }
        after_imports(own | Frameworks(self._folder, self._has_called_function).actions())
        try:
            program.run()
        except BaseException as error:
            if os.getpid() != self._process:
                raise
            if not isinstance(error, SystemExit) or error.code:
                self._report(error)
        if os.getpid() == self._process:
            self._folder.refuse(_NO_FUNCTION.format("ended"))

    def _has_called_function(self) -> bool:
        return self._recorder is not None and bool(self._recorder.is_called)

    def _prepare_torch(self, torch: Any) -> None:
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        torch.manual_seed(self._seed)
        register_optimizer_step_pre_hook(self._before_update)

    def _install_recorder(self, _: Any) -> None:
        from ringmend._drill.rank.recorder import Recorder
        from ringmend.torch._elastic import observer

        observer.current = self._recorder = Recorder(self._folder)

    def _before_update(self, *_: object) -> None:
        """Nothing else would stop such a script. One may fit a small model before its function."""
        if self._has_called_function():
            return
        is_defined = self._recorder is not None and self._recorder.is_defined
        if not is_defined or sys.modules["torch.distributed"].is_initialized():
            self._folder.refuse(_NO_FUNCTION.format("began to train"))

    def _report(self, error: BaseException) -> NoReturn:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (
            __name__,
            Program.__module__,
        ):
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        summary = f"{type(error).__name__}: {error}".strip().splitlines()[0]
        if isinstance(error, SystemExit) and isinstance(error.code, int):
            summary, text = f"it exited with {error.code}", ""
        is_from_another_rank = isinstance(error, ringmend.Error)
        self._folder.stop(
            "error",
            {"summary": summary, "traceback": text, "is_from_another_rank": is_from_another_rank},
        )
