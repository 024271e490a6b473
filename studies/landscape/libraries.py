"""Loader libraries at their defaults and tuned, on the same JPEGs.

    pip install -r studies/requirements-libraries.txt
    python -m studies.landscape.libraries [IMAGE_FOLDER]

A folder of your own is first resized to 250x250. Each measurement runs in a process of its own,
without a network where `unshare` allows. A run resumes from studies/results/libraries*.jsonl.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from statistics import harmonic_mean
from typing import Any

import torch
from workloads import device_step

import speedtune
from studies.landscape.library_loaders import BATCH, LIBRARIES, Library, PyTorch
from studies.landscape.noise_images import SIDE, noise_folder
from studies.landscape.plots import paired_bars
from studies.tools.stopwatch import Record, epoch_rate

STEP_SECONDS = 0.001  # For each sample.
CASES = {"no step": {}, "step of 1,000/s": {}, "two classes": {"classes": (0, 1)}}


def check(library: Library, loader: Any) -> None:
    """Raises unless an epoch gives each kept file once, with its label."""
    seen = [
        pair
        for _, labels, at in loader
        for pair in zip(at.ravel().tolist(), labels.ravel().tolist(), strict=True)
    ]
    assert sorted(seen) == [(at, library.files[at][1]) for at in library.kept()], "other samples"


def check_pixels(library: Library) -> float:
    """The largest mean difference from PIL's decoding, in standard deviations of the pixels."""
    library.augment, library.classes = False, (0, 1)
    truth = PyTorch(library.files, library.folder, augment=False)
    pairs = (
        (image, truth[int(at)][0])
        for batch in library.loader()
        for image, at in zip(batch[0], batch[2], strict=True)
    )
    worst = max(
        float((image - right).abs().mean() / (right.std() + 1e-3)) for image, right in pairs
    )
    assert worst < 0.1, "other pixels"
    return worst


def race(library: Library, case: str) -> dict[str, Any]:
    library.classes, stepping = CASES[case].get("classes"), "step of" in case
    result = speedtune.tune(
        library.loader,
        num_workers=library.searched,
        step=STEP_SECONDS * BATCH if stepping else None,
        budget=library.budget,
        verbose=False,
    )
    loaders, rates = (
        {"default": library.loader(), "tuned": result.loader()},
        {"default": [], "tuned": []},
    )
    for loader in loaders.values():
        check(library, loader)  # This also warms the page cache, and compiles.
    for name in ("default", "tuned", "tuned", "default"):
        rates[name].append(
            epoch_rate(loaders[name], partial(device_step, STEP_SECONDS) if stepping else None)
        )
    found = {name: harmonic_mean(values) for name, values in rates.items()}
    return {**found, "workers": result.config.num_workers, "seconds": result.seconds}


def child(name: str, task: str, images: str, folder: str, answer: str) -> None:
    classes = sorted(Path(images).iterdir())
    files = [(path, label) for label, each in enumerate(classes) for path in sorted(each.iterdir())]
    library = LIBRARIES[name](files, Path(folder))
    if task == "write":
        found = library.write()
    else:
        found = check_pixels(library) if task == "pixels" else race(library, task)
    Path(answer).write_text(json.dumps(found))


def in_new_process(*arguments: Any) -> Any:
    """The task's answer, or the reason why it has none."""
    offline = ["unshare", "-rn"]
    if not shutil.which("unshare") or subprocess.run([*offline, "true"]).returncode:
        offline = []
    with tempfile.NamedTemporaryFile("r") as answer:
        command = [
            *offline,
            sys.executable,
            "-m",
            __spec__.name,
            "--child",
            *map(str, arguments),
            answer.name,
        ]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=400)
        except subprocess.TimeoutExpired:
            return {"failed": "no answer in 400 s"}
        if text := answer.read():
            return json.loads(text)
    print(done.stderr[-1500:], file=sys.stderr)
    return {
        "failed": (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1][:150]
    }


def resized(source: str, target: Path) -> Path:
    images = speedtune.ImageFolder(source, lambda image: image.resize((SIDE, SIDE)))
    for index in range(len(images)):
        image, label = images[index]
        (target / f"{label:05}").mkdir(parents=True, exist_ok=True)
        image.save(target / f"{label:05}" / f"{index}.jpg")
    return target


def main(scratch: Path, own: str | None = None) -> None:
    images = resized(own, scratch / "images") if own else noise_folder(3000)
    label = f"libraries-{Path(own).resolve().name}" if own else "libraries"
    record, panels, lines = Record(label), {case: {} for case in CASES}, []
    for name in LIBRARIES:
        (folder := scratch / name).mkdir()
        cells = []
        if not (len(record.under(name)) > len(CASES)) and (
            failure := in_new_process(name, "write", images, folder)
        ):
            lines.append(f"| {name} | can't run: {failure['failed']} |")
            continue
        pixels = record.once(f"{name}/pixels", in_new_process, name, "pixels", images, folder)
        for case in CASES:
            found = record.once(f"{name}/{case}", in_new_process, name, case, images, folder)
            found = pixels if isinstance(pixels, dict) else found
            panels[case][name] = found.get("default", 0), found.get("tuned", 0)
            cells.append(
                found.get("failed")
                or "{default:,.0f} to {tuned:,.0f} ({workers}, {seconds:.0f} s)".format(**found)
            )
        lines.append(f"| {name} | {' | '.join(cells)} |")
    print(*lines, sep="\n")
    paired_bars(label, panels)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1", AWS_EC2_METADATA_DISABLED="true")
    if sys.argv[1:2] == ["--child"]:
        torch.manual_seed(0)
        child(*sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch), *sys.argv[1:])
