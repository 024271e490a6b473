"""Progress on stderr: one live line on a terminal, and a plain line for each trial elsewhere."""

import sys
import time

from rich.console import Console
from rich.live import Live
from rich.text import Text

from speedtune.records.results import Trial


def console() -> Console:
    """Nothing printed here is markup: names and errors come from users."""
    return Console(stderr=True, markup=False, emoji=False, highlight=False, force_jupyter=False)


class Progress:
    """Redraws only between trials. A refresh thread would disturb both the timing and the forks."""

    def __init__(self, verbose: bool) -> None:
        self._verbose, self._live, self._last = verbose, None, ""
        self._began = self._shown = time.perf_counter()
        if verbose and (terminal := console()).is_terminal:
            self._live = Live(
                console=terminal,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )

    def __enter__(self) -> "Progress":
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._live:
            self._live.stop()

    def doing(self, text: str) -> None:
        now = time.perf_counter()
        if self._live:
            line = Text.assemble((f"speedtune {now - self._began:4.1f} s  ", "bold cyan"), text)
            self._live.update(line + Text(self._last, "dim"), refresh=True)
        elif self._verbose and text.startswith("scanning") and now - self._shown > 1:
            self._shown = now
            print(f"speedtune: {text}", file=sys.stderr, flush=True)

    def say(self, text: str) -> None:
        if self._live:
            self.doing(text)
        elif self._verbose:
            print(f"speedtune: {text}", file=sys.stderr, flush=True)

    def finished(self, trial: Trial) -> None:
        outcome = trial.failure or f"{trial.samples_per_second:,.0f} samples/s"
        line = f"trial {trial.number} ({trial.phase}): {trial.describe()}: {outcome}"
        self._last = f"\n{line}"
        if self._verbose and not self._live:
            print(f"speedtune: {line}", file=sys.stderr, flush=True)
