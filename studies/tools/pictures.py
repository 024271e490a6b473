"""Takes the README's pictures of the summary and of the report. It needs Chromium on PATH.

python -m studies.tools.pictures
"""

import io
import os
import re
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

from studies import DOCS

COLUMNS = 112
WIDTHS = {"terminal": 1096, "report": 960}


def speedtune(folder: Path, *arguments: str) -> str:
    """What the command leaves on a terminal."""
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm-256color", "COLUMNS": str(COLUMNS)}
    output = subprocess.check_output(
        [sys.executable, "-m", "speedtune", *arguments],
        cwd=folder,
        env={**os.environ, **terminal, "SPEEDTUNE_CACHE_DIR": str(folder / "cache")},
        stderr=subprocess.STDOUT,
    ).decode()
    # Progress is drawn from when the cursor is hidden until the last line is erased.
    output = re.sub(r"\x1b\[\?25l.*\x1b\[2K", "", output, flags=re.DOTALL)
    return f"$ speedtune {' '.join(arguments)}\n{output.rstrip()}"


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
            page = browser.new_page(offline=True, viewport={"width": WIDTHS[name], "height": 100})
            page.set_content(html)
            trials = page.get_by_role("heading", name="Trials").all()  # The picture ends there.
            height = trials[0].bounding_box()["y"] if trials else 10_000
            clip = {"x": 0, "y": 0, "width": WIDTHS[name], "height": height}
            page.screenshot(path=DOCS / f"{name}.png", full_page=True, clip=clip)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
