"""Changes a library once the script has imported it.

Importing it earlier would not do, since scripts set variables above their imports.
"""

import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[Any], None]


def after_imports(actions: Mapping[str, Action]) -> None:
    """Calls each action with the module of its name."""
    sys.meta_path.insert(0, _Finder(actions))
    for name in actions.keys() & sys.modules.keys():
        actions[name](sys.modules[name])


class _Finder:
    def __init__(self, actions: Mapping[str, Action]) -> None:
        self._actions = actions

    def find_spec(self, name: str, *args: Any, **kwargs: Any) -> ModuleSpec | None:
        if name not in self._actions:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (x.find_spec(name, *args, **kwargs) for x in later)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # One loader may serve many modules.
                    self._actions[name](module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
