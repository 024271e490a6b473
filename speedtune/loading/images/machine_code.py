"""Finds the compiled kernels, has them built if there are none, and loads them.

Importing numba takes most of a second and 100 MB in each process, so a job never does. A file
holds the machine code, and llvmlite alone loads it.
"""

import ctypes
import functools
import hashlib
import json
import logging
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import llvmlite.binding as llvm
import PIL

from speedtune.common.cache import cache_folder
from speedtune.common.identity import hashed
from speedtune.loading.images.pixels import core

logger = logging.getLogger(__name__)

_HERE = Path(__file__).parent
_BUILD_SECONDS = 300
_DIGEST_BYTES = 32
_ARGUMENT_TYPES: dict[str, Any] = {"integer": ctypes.c_ssize_t, "float": ctypes.c_double}

kernels = SimpleNamespace()  # By their names in native/, once `load` has succeeded.
proved: set[str] = set()  # The operations that give this Pillow's bits on this machine.
_engines: list[Any] = []  # The code lives as long as its engine does.


@dataclass(frozen=True, kw_only=True)
class Compiled:
    code: bytes  # An object file.
    signatures: dict[str, list[str]]  # The kinds of each kernel's arguments.
    proved: list[str]

    def to_bytes(self) -> bytes:
        body = json.dumps([self.signatures, self.proved]).encode() + b"\n" + self.code
        return hashlib.sha256(body).digest() + body

    @classmethod
    def read(cls, path: Path) -> "Compiled | None":
        """None if the file is missing or damaged, as running damaged code would crash the job."""
        try:
            content = path.read_bytes()
        except OSError:
            return None
        digest, body = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if digest != hashlib.sha256(body).digest():
            return None
        heading, _, code = body.partition(b"\n")
        signatures, names = json.loads(heading)
        return cls(code=code, signatures=signatures, proved=names)


def target_machine() -> Any:
    """For this processor's own instructions."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    features = llvm.get_host_cpu_features().flatten()
    return target.create_target_machine(llvm.get_host_cpu_name(), features, opt=3, jit=True)


@functools.cache
def _file_name() -> str:
    """Other machines may share the folder, and a proof holds only for one build of Pillow."""
    files = sorted(_HERE.rglob("*.py"))
    sources = [hashlib.sha256(path.read_bytes()).hexdigest() for path in files]
    processor = llvm.get_process_triple(), llvm.get_host_cpu_features().flatten()
    pillow = PIL.__version__, os.path.getsize(core.__file__)
    return f"kernels-{hashed([sources, processor, llvm.get_host_cpu_name(), pillow])}.bin"


def places() -> list[Path]:
    """Beside Python's own compiled files or, for a read-only install, in the cache folder."""
    return [_HERE / "__pycache__" / _file_name(), Path(cache_folder(), _file_name()).absolute()]


def activate(compiled: Compiled) -> None:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(compiled.code))
    engine.finalize_object()
    for name, kinds in compiled.signatures.items():
        prototype = ctypes.CFUNCTYPE(ctypes.c_ssize_t, *(_ARGUMENT_TYPES[kind] for kind in kinds))
        setattr(kernels, name, prototype(engine.get_function_address(name)))
    proved.update(compiled.proved)
    _engines.append(engine)  # Last, as this tells other threads that all is ready.


def load() -> bool:
    """Gives whether this process has the kernels now. It never compiles."""
    if not _engines:
        compiled = next(filter(None, map(Compiled.read, places())), None)
        if compiled:
            activate(compiled)
    return bool(_engines)


class Build:
    """Compiles and proves the kernels in another process.

    That may outlast this one by some seconds. Otherwise short jobs would begin it again and again.
    """

    def __init__(self) -> None:
        environment = {k: v for k, v in os.environ.items() if not k.startswith("NUMBA_")}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        self._process = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.build", *map(str, places())],
            cwd=_HERE.parent,  # A file of the user's must not stand in for a library.
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def problem(self) -> str | None:
        """Waits for its end, and gives what went wrong."""
        try:
            errors = self._process.communicate(timeout=_BUILD_SECONDS)[1].strip()
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
            errors = f"it took over {_BUILD_SECONDS} s"
        if load():
            return None
        logger.debug("Compiling the kernels failed: %s", errors)
        return errors.rpartition("\n")[2] or f"it ended with status {self._process.returncode}"
