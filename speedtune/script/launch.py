"""`speedtune run`: becomes `python script`, with a start-up hook on PYTHONPATH.

So arguments, streams, signals and the exit code need no passing on, and the processes that the
script launches as further ranks have the hook too.
"""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import wrapt

from speedtune.errors import UsageError

_OPTIONS = "SPEEDTUNE_RUN"


def launch(command: Sequence[str], options: dict[str, Any]) -> NoReturn:
    """`command` is what would follow `python`."""
    if command[0].startswith("-") and (command[0] != "-m" or len(command) < 2):
        raise UsageError(f"Can't run {command[0]}. Name a script, or a module with -m.")
    if command[0] != "-m" and not Path(command[0]).exists():
        raise UsageError(f"There is no file {command[0]}. Name a script, or a module with -m.")
    paths = [str(Path(__file__).with_name("boot")), *filter(None, [os.environ.get("PYTHONPATH")])]
    added = {"PYTHONPATH": os.pathsep.join(paths), _OPTIONS: json.dumps(options)}
    os.execve(sys.executable, [sys.executable, *command], os.environ | added)


def _watch(torch: ModuleType) -> None:
    from speedtune.script.hooks import Hooks

    Hooks(at_exit=True, **json.loads(os.environ[_OPTIONS])).install()


def boot() -> None:
    """Waits for the script to import torch, since it may set torch's variables first."""
    if _OPTIONS in os.environ:
        wrapt.register_post_import_hook(_watch, "torch")
