"""A session's outcome as users get it: printed, saved, or shown in a notebook."""

import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import cattrs
import optuna

from speedtune.common.ranks import own_rank
from speedtune.config import Config
from speedtune.engine.as_warnings import script_is_seeded
from speedtune.errors import SpeedtuneWarning
from speedtune.notices import DISABLED, DRAWS_DIFFER, ORDER_DIFFERS
from speedtune.records.results import Outcome
from speedtune.report import page, saved_run
from speedtune.report.saved_run import SavedRun
from speedtune.report.summary import paste_line, print_summary


@dataclass(frozen=True, kw_only=True)
class Result(Outcome):
    """Rates are projected over a whole epoch, and None where nothing could be measured.

    The two intervals are 90% intervals. When the baseline stays, `speedup` is 1.
    """

    config: Config
    study: optuna.Study | None = field(default=None, repr=False)
    _build: Callable[[], Any] = field(repr=False, compare=False)

    def loader(self) -> Any:
        """The tuned loader. A passed loader that needs no change is returned itself."""
        return self._build()

    def to_dict(self) -> dict[str, Any]:
        """Plain data under the same names, as `--json` prints it. The study is given by name."""
        return {
            **asdict(Outcome(**{each.name: getattr(self, each.name) for each in fields(Outcome)})),
            "config": {**self.config.values(), **self.config.to_dict()},
            "study": self.study and self.study.study_name,
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the config, and beside it the record for `speedtune report`. Only rank 0 does."""
        if not own_rank():
            self.config.save(path)
            saved_run.write(Path(path), record_of(self))

    def _repr_html_(self) -> str:
        return page.render(cattrs.structure(record_of(self), SavedRun), whole=False)


def record_of(result: Result) -> dict[str, Any]:
    """What `speedtune report` shows, as plain data."""
    return {**result.to_dict(), "paste": paste_line(result.config, result.notes)}


def announce(result: Result, verbose: bool, paste: str | None = None) -> None:
    if own_rank():
        return
    if verbose and DISABLED in result.notes:
        print(f"speedtune: {DISABLED}", file=sys.stderr)
    elif verbose:
        print_summary(result, paste or paste_line(result.config, result.notes))
    else:
        is_seeded = script_is_seeded()
        differences = [n for n in result.notes if is_seeded and n in (DRAWS_DIFFER, ORDER_DIFFERS)]
        for text in (*result.warnings, *differences):
            warnings.warn(text, SpeedtuneWarning, stacklevel=3)
