"""Turns off the frameworks' saving, resuming and uploads.

It changes the frameworks' own classes, so that it also covers those which a script derives.
"""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ringmend._drill.rank.imports import Action
from ringmend._drill.records import Folder


def _nothing(*_: object, **__: object) -> None:
    pass


def _turn_off(owner: Any, *names: str) -> None:
    for name in names:
        setattr(owner, name, _nothing)


def _intercept(owner: Any, name: str, prepare: Callable[[dict[str, Any]], bool | None]) -> None:
    """`prepare` may change a call's arguments, which it gets by name. False cancels the call."""
    method = getattr(owner, name)
    signature = inspect.signature(method)

    @functools.wraps(method)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        return None if prepare(call.arguments) is False else method(*call.args, **call.kwargs)

    setattr(owner, name, intercepted)


class Frameworks:
    def __init__(self, folder: Folder, is_in_function: Callable[[], bool]) -> None:
        self._folder, self._output, self._is_in_function = folder, folder.output, is_in_function

    def actions(self) -> dict[str, Action]:
        return {
            "transformers.trainer": self._transformers,
            "transformers.trainer_callback": self._transformers_callbacks,
            "transformers.modeling_utils": lambda x: self._pretrained(x.PreTrainedModel),
            "peft.peft_model": lambda x: self._pretrained(x.PeftModel),
            "huggingface_hub.hf_api": self._hub,
            "accelerate.accelerator": self._accelerate,
            "ringmend.accelerate": lambda x: _turn_off(x.Accelerator, "save_state"),
            "lightning.pytorch": self._lightning,
            "lightning.fabric.fabric": self._fabric,
            "ringmend.ray": lambda _: self._folder.refuse(
                "Ray starts its own workers, so a Ray Train script cannot be drilled"
            ),
        }

    def _transformers(self, module: Any) -> None:
        def redirect(call: dict[str, Any]) -> None:
            if (args := call.get("args")) is not None:
                args.output_dir, args.push_to_hub, args.report_to = str(self._output), False, []
                args.save_strategy, args.enable_jit_checkpoint = module.SaveStrategy.NO, False

        _intercept(module.Trainer, "__init__", redirect)
        _intercept(module.Trainer, "train", lambda call: call.update(resume_from_checkpoint=None))
        _turn_off(module.Trainer, "_save_checkpoint", "save_model", "init_hf_repo", "push_to_hub")

    @staticmethod
    def _transformers_callbacks(module: Any) -> None:
        def is_local(call: dict[str, Any]) -> bool:
            callback = call["callback"]
            bases = (callback if isinstance(callback, type) else type(callback)).__mro__
            return not any(x.__module__.startswith("transformers.integrations") for x in bases)

        _intercept(module.CallbackHandler, "add_callback", is_local)

    def _pretrained(self, kind: type) -> None:
        """Before its function, a script may convert a model that it then loads."""
        _intercept(kind, "save_pretrained", lambda _: not self._is_in_function())
        _turn_off(kind, "push_to_hub")

    @staticmethod
    def _hub(module: Any) -> None:
        for owner in (module, module.HfApi):
            _turn_off(owner, "create_commit", "upload_file", "upload_folder", "upload_large_folder")

    @staticmethod
    def _accelerate(module: Any) -> None:
        _turn_off(module.Accelerator, "save", "save_model", "save_state", "load_state")
        module.filter_trackers = lambda *_, **__: []

    def _is_own(self, path: Any) -> bool:
        return isinstance(path, str | os.PathLike) and Path(path).is_relative_to(self._output)

    def _logger(self) -> Any:
        """Scripts and callbacks count on having one."""
        from lightning.pytorch.loggers.logger import DummyLogger

        folders = dict.fromkeys(("save_dir", "log_dir", "root_dir"), str(self._output))
        return type("DrillLogger", (DummyLogger,), folders)()

    def _lightning(self, module: Any) -> None:
        def redirect(call: dict[str, Any]) -> None:
            call["default_root_dir"] = self._output
            if call.get("logger") is not False:
                call["logger"] = self._logger()

        def is_own(call: dict[str, Any]) -> bool:
            """The finders of a rate and of a batch size need their temporary checkpoints."""
            return self._is_own(call["filepath"])

        _intercept(module.Trainer, "__init__", redirect)
        _intercept(module.Trainer, "fit", lambda call: call.update(ckpt_path=None))
        _intercept(module.Trainer, "save_checkpoint", is_own)
        _intercept(module.strategies.Strategy, "remove_checkpoint", is_own)
        _turn_off(module.callbacks.ModelCheckpoint, "_link_checkpoint", "_remove_checkpoint")

    def _fabric(self, module: Any) -> None:
        def redirect(call: dict[str, Any]) -> None:
            if call.get("loggers"):
                call["loggers"] = self._logger()

        _intercept(module.Fabric, "__init__", redirect)
        # Without `state` it only returns the file's contents, of which a script may need some.
        _intercept(module.Fabric, "load", lambda call: call.update(state=None))
        _turn_off(module.Fabric, "save")
