"""`speedtune run` on other projects' training scripts: the wall time, and whether losses match.

    pip install -e . accelerate datasets diffusers "jsonargparse[signatures]" lightning monai \
        peft scikit-image scikit-learn tensorboard timm transformers
    python -m studies.run.public_programs [NAME ...]

Each script is fetched from GitHub at a pinned commit, and runs unmodified on the CPU, with its own
default number of workers. Losses are compared to the last digit that the script logs. A run resumes
from studies/results/public_programs.jsonl.
"""

import csv
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from speedtune.notices import DRAWS_DIFFER
from studies import RESULTS
from studies.run.public_data import CACHE, fetched, parquet_photos, photos, small_unet, small_vit
from studies.tools.stopwatch import Record

LOCAL = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HOME": str(CACHE / "huggingface"),
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "WANDB_MODE": "disabled",
}
# A sitecustomize.py, so that the script is still the one that Python and speedtune are given.
SEEDER = "import wrapt\nwrapt.register_post_import_hook(lambda {0}: {1}, {0!r})\n"


def printed(pattern: str, output: str, folder: Path) -> list[str]:
    return re.findall(pattern, output)


def in_progress_bar(output: str, folder: Path) -> list[str]:
    """One loss for each step, however often the bar was drawn."""
    found = re.findall(r"loss=([^,]+), lr=[^,]+, step=(\d+)", output)
    return list({step: loss for loss, step in found}.values())


def in_metrics_file(output: str, folder: Path) -> list[str]:
    files = folder.rglob("metrics.csv")
    rows = [row for file in files for row in csv.DictReader(file.read_text().splitlines())]
    return [row[key] for row in rows for key in ("train_loss", "val_loss") if row.get(key)]


@dataclass(frozen=True)
class Program:
    repository: str
    commit: str
    path: str
    arguments: Callable[[], list[object]]
    # From the output and the working folder. They stay text, since Record rounds numbers.
    losses: Callable[[str, Path], list[str]]
    # For a script that doesn't seed all that it draws: a call to make as its library is imported.
    seeding: str | None = None


PROGRAMS = {
    "timm": Program(
        "huggingface/pytorch-image-models",
        "8ef73809f622e0031bd7f4940265734aef8b9978",  # v1.0.28
        "train.py",
        lambda: [
            *("--data-dir", photos(2400), "--num-classes=6", "--model=test_resnet"),
            *("--img-size=64", "--aa=rand-m9-mstd0.5", "--batch-size=32", "--epochs=3"),
            *("--warmup-epochs=0", "--device=cpu", "--seed=0", "--log-interval=1"),
        ],
        partial(printed, r"Loss: +(\S+)"),
    ),
    "examples": Program(
        "pytorch/examples",
        "77f55b912142e11fcfdf5b530231fb9c52f181e8",
        "imagenet/main.py",
        lambda: [
            *(photos(900), "--arch=shufflenet_v2_x0_5", "--batch-size=16", "--epochs=2"),
            *("--lr=0.01", "--no-accel", "--seed=0", "--print-freq=1"),
        ],
        partial(printed, r"Loss (\S+) \("),
    ),
    "lightning": Program(
        "Lightning-AI/pytorch-lightning",
        "be98784a1a03581b7051a355ae1084fd352d7cea",  # 2.6.5
        "examples/pytorch/domain_templates/imagenet.py",
        lambda: [
            *("fit", "--model.data_path", photos(900), "--model.arch=shufflenet_v2_x0_5"),
            *("--model.batch_size=16", "--model.lr=0.01", "--trainer.max_epochs=2"),
            *("--trainer.logger=CSVLogger", "--trainer.logger.save_dir=logs"),
            *("--trainer.log_every_n_steps=1", "--seed_everything=0"),
        ],
        in_metrics_file,
    ),
    "monai": Program(  # It has no flags, and makes its own data.
        "Project-MONAI/tutorials",
        "b3c6c998c931d78b61c4d32b37f962a987400f8a",
        "2d_segmentation/torch/unet_training_dict.py",
        list,
        partial(printed, r"train_loss: (\S+)"),
        "monai.utils.set_determinism(0)",
    ),
    "peft": Program(  # It uses transformers' Trainer, whose seed comes after the model is made.
        "huggingface/peft",
        "a5526d27a9d47d1e8264d5e1b1f96c0fdc79464e",  # v0.20.0
        "examples/frod_finetuning/frod_image_classification.py",
        lambda: [
            *("--data_dir", parquet_photos(2400), "--model_name_or_path", small_vit()),
            *("--per_device_train_batch_size=32", "--num_train_epochs=3", "--use_cpu"),
            *("--seed=0", "--logging_steps=1"),
        ],
        partial(printed, r"'(?:eval_)?loss': '?([^',]+)"),
        "torch.manual_seed(0)",
    ),
    "diffusers": Program(
        "huggingface/diffusers",
        "d035dcd7cc7c88e0a154609b62887d50bba9fdc2",  # v0.40.0
        "examples/unconditional_image_generation/train_unconditional.py",
        lambda: [
            *("--train_data_dir", photos(900) / "train", "--resolution=32", "--random_flip"),
            *("--model_config_name_or_path", small_unet(), "--num_epochs=3"),
            *("--eval_batch_size=1", "--ddpm_num_inference_steps=2"),
        ],
        in_progress_bar,
        "torch.manual_seed(0)",
    ),
}


def launch(program: Program, cache: str, *flags: object) -> dict:
    """One run in an empty folder: under `speedtune run` if it is given flags, or else plain."""
    script = fetched(program.repository, program.commit, program.path)
    tuner = ["-m", "speedtune", "run", *flags] if flags else []
    command = list(map(str, [sys.executable, *tuner, script, *program.arguments()]))
    env = os.environ | {"SPEEDTUNE_CACHE_DIR": cache}
    with tempfile.TemporaryDirectory() as folder:
        if program.seeding:
            library = program.seeding.partition(".")[0]
            Path(folder, "sitecustomize.py").write_text(SEEDER.format(library, program.seeding))
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, env.get("PYTHONPATH")]))
        start = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=env)
        seconds = time.perf_counter() - start
        output = done.stdout + done.stderr
        losses = program.losses(output, Path(folder))
    if done.returncode:
        raise RuntimeError(f"{output[-4000:]}\n{' '.join(command)} exited with {done.returncode}.")
    if not losses or not all(0 <= float(loss) < float("inf") for loss in losses):
        raise RuntimeError(f"{output[-4000:]}\n{' '.join(command)} gave no losses, or diverged.")
    said = re.findall(r"speedtune: (.*)", done.stderr)  # A progress bar may come first on the line.
    return {"seconds": seconds, "said": said, "losses": losses}


def measure(record: Record, name: str) -> None:
    picks = RESULTS / f"public_programs-{name}.yaml"  # It lasts as long as the record.
    with tempfile.TemporaryDirectory() as cache:

        def run(label: str, *flags: object) -> None:
            record.once(f"{name}/{label}", launch, PROGRAMS[name], cache, *flags)

        run("warm-up")  # So that cold files don't count against the plain run.
        run("plain")
        if f"{name}/first" not in record.values:
            picks.unlink(missing_ok=True)
        run("first", "--save", picks)
        if picks.exists():
            run("saved", "--config", picks)
        for workers in (1, 3):
            run(f"reproducible-{workers}", "--reproducible", "--num-workers", workers)


def pick(said: list[str]) -> str:
    """The last word on each loader, without the script's name or the reasons."""
    found = (re.search(r":(\d+)\b.*?: (num_workers=[^;]*)(.*)", line) for line in said)
    latest = {}
    for place, settings, rest in (each.groups() for each in found if each):
        own = re.search("unchanged|back to its own settings", rest)
        extras = re.findall(r"(?:with|and) (\w+=\w+)", rest)
        latest[place] = own[0] if own else ", ".join([settings, *extras])
    return "; ".join(f"line {place}: {text}" for place, text in latest.items()) or "none"


def row(name: str, runs: dict[str, dict]) -> list[str]:
    def seconds(label: str) -> str:
        if label not in runs:
            return "nothing saved"
        return f"{runs[label]['seconds']:.1f} ({plain / runs[label]['seconds']:.2f}x)"

    def same(one: str, other: str) -> str:
        if one not in runs:
            return "nothing saved"
        if runs["warm-up"]["losses"] != runs["plain"]["losses"]:
            return "can't be compared: two plain runs differ"
        return "yes" if runs[one]["losses"] == runs[other]["losses"] else "no"

    def noted(label: str) -> str:
        return "yes" if any(DRAWS_DIFFER in line for line in runs[label]["said"]) else "no"

    plain = runs["plain"]["seconds"]
    return [
        name + " (seeded from outside)" * bool(PROGRAMS[name].seeding),
        f"{plain:.1f}",
        seconds("first"),
        seconds("saved"),
        pick(runs["first"]["said"]),
        same("first", "plain"),
        same("saved", "plain"),
        ", ".join(noted(label) for label in ("first", "saved") if label in runs),
        same("reproducible-1", "reproducible-3"),
    ]


def main(names: list[str]) -> None:
    if unknown := [name for name in names if name not in PROGRAMS]:
        sys.exit(f"There is no program {unknown[0]}. Choose from {', '.join(PROGRAMS)}.")
    os.environ.update(LOCAL)
    record = Record("public_programs")
    for name in names:
        measure(record, name)
    headings = [
        *("program", "plain, s", "first tuned run, s", "with saved picks, s", "pick"),
        *("same losses, first run", "same losses, saved picks"),
        *("noted that draws differ (first, saved)", "`--reproducible`: same at 1 and 3 workers"),
    ]
    rows = [row(name, record.under(name)) for name in names]
    for cells in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main(sys.argv[1:] or list(PROGRAMS))
