"""Takes the README's pictures of the summary and of the report. It needs Chromium on PATH.

python studies/pictures.py
"""

import io
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright
from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text
from workloads import photo_folder

DOCS = Path(__file__).parents[1] / "docs"
COLUMNS = 112


def speedtune(folder: Path, *arguments: str) -> str:
    """What the command leaves on a terminal."""
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm-256color", "COLUMNS": str(COLUMNS)}
    output = subprocess.check_output(
        [sys.executable, "-m", "speedtune", *arguments],
        cwd=folder,
        env={**os.environ, **terminal, "SPEEDTUNE_CACHE_DIR": str(folder / "cache")},
        stderr=subprocess.STDOUT,
    ).decode()
    lines = (line.rpartition("\x1b[2K")[2] for line in output.split("\n"))  # Erased progress.
    return "\n".join([f"$ speedtune {' '.join(arguments)}", *lines]).rstrip()


def as_page(output: str) -> str:
    console = Console(record=True, width=COLUMNS, file=io.StringIO())
    console.print(Text.from_ansi(output))
    return console.export_html(theme=MONOKAI, inline_styles=True)


def main(folder: Path) -> None:
    (folder / "photos").symlink_to(photo_folder())
    summary = speedtune(folder, "auto", "photos")
    speedtune(folder, "report", "speedtune.yaml", "-o", "report.html")
    pages = {"terminal": as_page(summary), "report": (folder / "report.html").read_text()}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for name, html in pages.items():
            page = browser.new_page(offline=True, viewport={"width": 960, "height": 100})
            page.set_content(html)
            page.screenshot(path=DOCS / f"{name}.png", full_page=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
