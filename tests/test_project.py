"""The examples, the docs and the built package."""

import re
import subprocess
import sys
from pathlib import Path

import launcher
import pytest

from speedtune.notices import WARNINGS

ROOT = Path(__file__).parents[1]
WORKERS_WIN = r"Winner:.*num_workers=[1-9]"
# For each example, what it prints at its end, and what speedtune says of its tuning.
EXAMPLES = {
    "train.py": (r"loss: 0\.\d+ at first, 0\.[0-2]\d", WORKERS_WIN),
    "save_and_load.py": ("2000 samples in", r"(?s)trial.*bucket.*Winner:"),
    "with_lightning.py": ("63 steps", WORKERS_WIN),
    "with_transformers.py": ("63 steps", WORKERS_WIN),
    "with_accelerate.py": ("63 steps", WORKERS_WIN),
    "ddp.py": ("32 steps", WORKERS_WIN),
}


def assert_tunes_and_trains(name, script, folder):
    environments = launcher.ranks([2]) if name == "ddp.py" else [{}]
    out, err = launcher.run(script, folder, environments)
    trained, tuned = EXAMPLES[name]
    assert re.search(trained, out) and re.search(tuned, err), out + err


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_with_simulated_times(script, tmp_path, name):
    _, path = script(f"""
        import runpy, sys, simulation
        sys.path.insert(0, {str(ROOT / "examples")!r})
        with simulation.simulated_times():
            runpy.run_path({str(ROOT / "examples" / name)!r}, run_name="__main__")
    """)
    assert_tunes_and_trains(name, Path(path), tmp_path)


@pytest.mark.timed
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "train.py" else pytest.mark.matrix)
        for name in EXAMPLES
    ],
)
def test_an_example_as_a_user_runs_it(tmp_path, start_method, name):
    start_method(None)
    assert_tunes_and_trains(name, ROOT / "examples" / name, tmp_path)


def test_the_docs_list_every_warning():
    page = (ROOT / "docs/warnings.md").read_text()
    assert set(re.findall(r"^\| `([\w-]+)`", page, re.M)) == set(WARNINGS)


def anchors(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]


def test_links_in_the_docs_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {link}"
            assert not anchor or anchors(target).count(anchor) == 1, f"{page.name}: {link}"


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
