"""What a tuning run found."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from speedtune.loading.config import Config
from speedtune.settings import Settings

if TYPE_CHECKING:
    import optuna


@dataclass(frozen=True)
class Trial(Settings):
    """One timed run and its settings. A figure that was not measured is None."""

    number: int = 0
    phase: str = "search"  # Or "probe" or "confirm".
    samples_per_second: float | None = None
    samples_per_second_interval: tuple[float, float] | None = None
    seconds: float = 0.0
    failure: str | None = None
    cold: bool | None = None
    estimated: bool = False
    memory_bytes: int | None = None  # What the workers and a full queue add, over an epoch.
    gpu_utilization_percent: float | None = None
    gpu_memory_bytes: int | None = None


@dataclass(frozen=True)
class Advice:
    """Something to try. `gain` is the estimated rise of the rate: 0.5 is 50% faster."""

    kind: str
    gain: float
    text: str


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """Why the winner is no faster. What needs a step is None without one."""

    verdict: str
    ceiling_samples_per_second: float | None = None
    share_of_ceiling: float | None = None
    waiting_share: float | None = None
    baseline_waiting_share: float | None = None
    sample_seconds: dict[str, float] = field(default_factory=dict)
    hot_functions: dict[str, float] = field(default_factory=dict)
    advice: list[Advice] = field(default_factory=list)
    payback_epochs: float | None = None
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The fields of a `Result`."""

    config: Config
    baseline: Settings
    samples_per_second: float | None = None
    samples_per_second_interval: tuple[float, float] | None = None
    baseline_samples_per_second: float | None = None
    speedup: float | None = 1.0
    speedup_interval: tuple[float, float] | None = (1.0, 1.0)
    epoch_samples: int | None = None
    estimated: bool = False
    diagnosis: Diagnosis | None = None
    dataset: str = ""
    trials: list[Trial] = field(default_factory=list, repr=False)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list, repr=False)
    seconds: float = 0.0
    cached: bool = False
    study: "optuna.Study | None" = field(default=None, repr=False)
    _build: Callable[[], Any] = field(repr=False, compare=False)

    def loader(self) -> Any:
        """The tuned loader. A passed loader that needs no change is returned itself."""
        return self._build()

    def to_dict(self) -> dict[str, Any]:
        """Plain data under the same names, as `--json` prints it. The study is given by name."""
        return {
            **{name: value for name, value in vars(self).items() if not name.startswith("_")},
            "config": {**self.config.values(), **self.config.to_dict()},
            "baseline": self.baseline.values(),
            "diagnosis": self.diagnosis and asdict(self.diagnosis),
            "trials": [vars(trial).copy() for trial in self.trials],
            "study": self.study and self.study.study_name,
        }


def _with_tuples(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {k: tuple(v) if k.endswith("_interval") and v else v for k, v in saved.items()}


def read_back(saved: Mapping[str, Any]) -> tuple[Settings, dict[str, Any]]:
    """The winner in what `to_dict` gave, and the fields but for the config and the study."""
    winner = Settings(**{name: saved["config"][name] for name in Settings().values()})
    fields = _with_tuples({k: v for k, v in saved.items() if k not in ("config", "study")})
    fields["baseline"] = Settings(**saved["baseline"])
    fields["trials"] = [Trial(**_with_tuples(trial)) for trial in saved["trials"]]
    if found := saved["diagnosis"]:
        advice = [Advice(**each) for each in found["advice"]]
        fields["diagnosis"] = Diagnosis(**{**found, "advice": advice})
    return winner, fields
