"""What every benchmark shares: a whole-epoch timer and a record that lets a run resume."""

import json
import time
from collections.abc import Callable, Iterable
from typing import Any

from studies import RESULTS


def epoch_rate(loader: Iterable[Any], step: Callable[[Any], None] | None = None) -> float:
    """Samples per second over one epoch, worker start-up and shutdown included."""
    samples, start = 0, time.perf_counter()
    for batch in loader:
        if step:
            step(batch)
        samples += len(batch[1])
    return samples / (time.perf_counter() - start)


class Record:
    """Measurements by name, one JSON line each. A name that is on file is not measured again."""

    def __init__(self, name: str) -> None:
        self.path = RESULTS / f"{name}.jsonl"
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        self.values: dict[str, Any] = dict(json.loads(line) for line in lines)

    def once(self, key: str, measure: Callable[..., Any], *args: Any) -> Any:
        if key not in self.values:
            line = json.dumps([key, measure(*args)])
            self.values[key] = json.loads(line, parse_float=lambda x: float(f"{float(x):.5g}"))[1]
            self.path.parent.mkdir(exist_ok=True)
            with self.path.open("a") as file:
                print(json.dumps([key, self.values[key]]), file=file)
            print(key, str(self.values[key])[:150], flush=True)
        return self.values[key]

    def under(self, prefix: str) -> dict[str, Any]:
        """The measurements whose names start with `prefix/`, by the rest of their names."""
        start = f"{prefix}/"
        return {k.removeprefix(start): v for k, v in self.values.items() if k.startswith(start)}
