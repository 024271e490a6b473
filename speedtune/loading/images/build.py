"""`python -m speedtune.loading.images.build FILE...` compiles the kernels and proves them.

It writes the first of the files that it can.
"""

import sys
from dataclasses import replace
from pathlib import Path

import filelock
import llvmlite.binding as llvm

from speedtune.common.files import write_atomically
from speedtune.errors import UsageError
from speedtune.loading.images import machine_code, proofs
from speedtune.loading.images.machine_code import Compiled


def compile_kernels() -> Compiled:
    from speedtune.loading.images.native import resampling, values, warping  # noqa: F401
    from speedtune.loading.images.native.declaring import KERNELS

    machine = machine_code.target_machine()
    module = llvm.parse_assembly("")
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    signatures = {}
    for name, kernel in KERNELS.items():
        module.link_in(llvm.parse_assembly(kernel.inspect_llvm()))
        entry = module.get_function(kernel.native_name)
        entry.name = name
        kinds = (str(argument.type) for argument in entry.arguments)
        signatures[name] = ["float" if kind == "double" else "integer" for kind in kinds]
    # This drops numba's code for reporting exceptions, which calls into numba.
    for function in module.functions:
        if not (function.is_declaration or function.name in KERNELS):
            function.linkage = "internal"
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(module, passes)
    return Compiled(code=machine.emit_object(module), signatures=signatures, proved=[])


def build(path: Path) -> None:
    """The ranks of a job all ask at once, and one of them does the work."""
    with filelock.FileLock(path.with_suffix(".lock")):
        if Compiled.read(path) is None:
            compiled = compile_kernels()
            machine_code.activate(compiled)
            write_atomically(path, replace(compiled, proved=proofs.prove_all()).to_bytes())


def main() -> None:
    for name in sys.argv[1:]:
        try:
            return build(Path(name))
        except (OSError, UsageError) as error:
            problem = f"{error.__cause__ or error}. Set SPEEDTUNE_CACHE_DIR to a writable folder"
    sys.exit(problem)


if __name__ == "__main__":
    main()
