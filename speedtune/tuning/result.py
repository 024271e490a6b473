"""A session's outcome as users get it: printed, saved, or shown in a notebook."""

import os
import warnings
from pathlib import Path
from typing import Any

from speedtune.distributed.messaging import own_rank
from speedtune.errors import SpeedtuneWarning
from speedtune.records.results import Outcome
from speedtune.report import page, saved_run
from speedtune.report.progress import Progress
from speedtune.report.summary import paste_line, print_summary
from speedtune.tuning.request import Request
from speedtune.tuning.session import Session


class Result(Outcome):
    """Rates are projected over a whole epoch, and None where nothing could be measured.

    The two intervals are 90% intervals. When the baseline stays, `speedup` is 1.
    """

    def _record(self) -> dict[str, Any]:
        return {**self.to_dict(), "paste": paste_line(self.config)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the config, and beside it the record for `speedtune report`. Only rank 0 does."""
        if not own_rank():
            self.config.save(path)
            saved_run.write(Path(path), self._record())

    def _repr_html_(self) -> str:
        return page.render(self._record(), whole=False)


def run_session(request: Request, verbose: bool, began: float) -> Result:
    with Progress(verbose and not own_rank()) as progress:
        return Result(**vars(Session(request, progress, began).run()))


def announce(result: Result, verbose: bool, paste: str | None = None) -> None:
    if own_rank():
        return
    if verbose:
        print_summary(result, paste or paste_line(result.config))
    else:
        for text in result.warnings:
            warnings.warn(text, SpeedtuneWarning, stacklevel=3)
