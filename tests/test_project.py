"""The examples, the docs and the built package."""

import re
import subprocess
import sys
from pathlib import Path

import launcher
import pytest

from speedtune.notices import WARNINGS

ROOT = Path(__file__).parents[1]


@pytest.mark.timed
@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("train.py", r"loss: 0\.\d+ at first, 0\.[0-2]\d"),
        ("save_and_load.py", "2000 samples in"),
        *((f"with_{name}.py", "63 steps") for name in ("lightning", "transformers", "accelerate")),
        ("ddp.py", "32 steps"),
    ],
)
def test_examples(tmp_path, start_method, name, output):
    start_method(None)
    environments = launcher.ranks([2]) if name == "ddp.py" else [{}]
    assert re.search(output, launcher.run(ROOT / "examples" / name, tmp_path, environments)[0])


def test_the_docs_list_every_warning():
    page = (ROOT / "docs/warnings.md").read_text()
    assert set(re.findall(r"^\| `([\w-]+)`", page, re.M)) == set(WARNINGS)


def test_links_in_the_docs_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


@pytest.mark.timed
def test_the_wheel_runs_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT], check=True
    )
    (wheel,) = tmp_path.glob("speedtune_loader-*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", wheel], check=True)
    source = "import speedtune.cli as cli; print(cli.__file__); cli.main()"
    command = [sys.executable, "-c", source, "auto", "--budget", "10", "-o", "tuned.yaml"]
    assert str(tmp_path) in subprocess.check_output(command, cwd=tmp_path / "site", text=True)
    assert "num_workers" in (tmp_path / "site/tuned.yaml").read_text()


def test_only_the_device_interface_names_cuda():
    for path in set(ROOT.glob("speedtune/**/*.py")) - set(ROOT.glob("speedtune/machine/*.py")):
        code = path.read_text().replace("such as cuda:1", "")  # An example in the help.
        assert "cuda" not in code.lower(), path
