"""Checks speedtune on a real GPU: `make gpu-check`. It installs and downloads nothing.

It runs the tests marked `gpu`, then trains ResNet-50 on generated JPEGs with several loaders, and
writes one table. With --emulated it runs on the emulated accelerator, at a size that suits a CPU.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
TESTS_SECONDS = 240


def run_tests(emulated: bool) -> tuple[bool, str]:
    """Whether they passed, and pytest's last line."""
    more = ["-p", "emulator"] if emulated else ["tests/machine/test_cuda.py"]
    command = [sys.executable, "-m", "pytest", "-q", "tests/machine/test_gpu.py", *more]
    paths = [str(ROOT), str(ROOT / "tests/support"), os.environ.get("PYTHONPATH")]
    try:
        done = subprocess.run(
            command,
            cwd=ROOT,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))},
            capture_output=True,
            text=True,
            timeout=TESTS_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return False, f"not finished after {TESTS_SECONDS} s"
    print(done.stdout, done.stderr, file=sys.stderr)
    return done.returncode == 0, done.stdout.strip().rpartition("\n")[2].strip("= ")


def loaders_table(emulated: bool) -> list[str]:
    from speedtune.sources.demo import write_demo_images
    from studies.gpu.loaders import Scale, compare_loaders, machine_line

    tiny = Scale(pixels=32, batch_size=2, epoch_batches=16, repeats=1, part_seconds=0.5, budget=15)
    scale = tiny if emulated else Scale(batch_size=64, repeats=1)
    measured: dict[str, Any] = {}

    def once(name: str, measure: Any, *arguments: Any) -> Any:
        if name not in measured:
            measured[name] = measure(*arguments)
        return measured[name]

    with tempfile.TemporaryDirectory() as folder:
        write_demo_images(Path(folder))
        return [machine_line(), *compare_loaders(Path(folder), "resnet50", scale, once)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulated", action="store_true")
    parser.add_argument("--output", type=Path, default=ROOT / "studies/results/gpu-check.md")
    options, began = parser.parse_args(), time.perf_counter()
    sys.path.insert(0, str(ROOT))  # For when this is run as a file.
    try:
        for name in ("studies", "pytest", "pytest_timeout", "speedtune.api", "speedtune.cli"):
            import_module(name)
    except ModuleNotFoundError as error:
        install = f'{sys.executable} -m pip install -e ".[gpu-check]"'
        print(f"This Python has no {error.name}. Install what it lacks: {install}", file=sys.stderr)
        return 2
    if options.emulated:
        import_module("emulator")
    if not import_module("torch").accelerator.is_available():
        print("torch finds no GPU here. Without one, pass --emulated.", file=sys.stderr)
        return 2
    passed, summary = run_tests(options.emulated)
    lines = [
        *loaders_table(options.emulated),
        f"The gpu tests: {summary}. The whole check took {time.perf_counter() - began:.0f} s.",
    ]
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text("\n".join(lines) + "\n")
    print(*lines, f"Wrote {options.output}.", sep="\n")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
