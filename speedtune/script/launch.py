"""`speedtune run`: becomes `python script`, with a start-up hook on PYTHONPATH.

So arguments, streams, signals and the exit code need no passing on, and the processes that the
script launches as further ranks have the hook too.
"""

import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from speedtune.common.switch import is_disabled
from speedtune.errors import UsageError

_OPTIONS = "SPEEDTUNE_RUN"


def _become(command: list[str], environment: dict[str, str]) -> NoReturn:
    if sys.platform != "win32":
        os.execve(command[0], command, environment)
    import subprocess

    # Windows can't replace a process. Ctrl-C reaches both, and is the script's to handle.
    signal.signal(signal.SIGINT, lambda *_: None)
    raise SystemExit(subprocess.call(command, env=environment))


def launch(command: Sequence[str], options: dict[str, Any] | None) -> NoReturn:
    """`command` is what would follow `python`. If `options` is None, it gets no hook."""
    if command[0].startswith("-") and (command[0] != "-m" or len(command) < 2):
        raise UsageError(f"Can't run {command[0]}. Name a script, or a module with -m.")
    if command[0] != "-m" and not Path(command[0]).exists():
        raise UsageError(f"There is no file {command[0]}. Name a script, or a module with -m.")
    paths = [str(Path(__file__).with_name("boot")), *filter(None, [os.environ.get("PYTHONPATH")])]
    added = {"PYTHONPATH": os.pathsep.join(paths), _OPTIONS: json.dumps(options)}
    _become([sys.executable, *command], os.environ | ({} if options is None else added))


def boot() -> None:
    """Waits for the script to import torch, since it may set torch's variables first."""
    import wrapt

    from speedtune.script.hooks import TORCHDATA, Hooks

    def watch(torch: ModuleType) -> None:
        if not is_disabled():
            hooks.install()

    if _OPTIONS in os.environ:
        hooks = Hooks(at_exit=True, **json.loads(os.environ[_OPTIONS]))
        wrapt.register_post_import_hook(watch, "torch")
        wrapt.register_post_import_hook(hooks.hook_torchdata, TORCHDATA)  # If that imports torch.
