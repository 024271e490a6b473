"""`speedtune run`: becomes `python script`, with a start-up hook on PYTHONPATH.

So arguments, streams, signals and the exit code need no passing on, and the processes that the
script launches as further ranks have the hook too.
"""

import json
import os
import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from speedtune.errors import UsageError

_OPTIONS = "SPEEDTUNE_RUN"


def launch(command: Sequence[str], options: dict[str, Any]) -> NoReturn:
    """`command` is what would follow `python`."""
    if command[0].startswith("-") and (command[0] != "-m" or len(command) < 2):
        raise UsageError(f"Can't run {command[0]}. Name a script, or a module with -m.")
    if command[0] != "-m" and not Path(command[0]).exists():
        raise UsageError(f"There is no file {command[0]}. Name a script, or a module with -m.")
    paths = [str(Path(__file__).with_name("boot")), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(paths),
        _OPTIONS: json.dumps(options),
    }
    os.execve(sys.executable, [sys.executable, *command], environment)


class _AfterImport(MetaPathFinder):
    """Calls `action` once a module has been imported."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self.name, self.action, self.looking = name, action, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self.name or self.looking:
            return None
        self.looking = True
        try:
            spec = find_spec(name)
        finally:
            self.looking = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                self.action()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _watch() -> None:
    from speedtune.script.hooks import Hooks

    Hooks(at_exit=True, **json.loads(os.environ[_OPTIONS])).install()


def boot() -> None:
    """Waits for the script to import torch, since it may set torch's variables first."""
    if _OPTIONS in os.environ:
        sys.meta_path.insert(0, _AfterImport("torch", _watch))
