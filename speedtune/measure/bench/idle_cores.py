"""What a run on crowded cores would have been on idle ones.

Beside other jobs, each further worker takes CPU time from them. That is no gain of the setting, and
waiting for a core is no waiting for storage.
"""

from dataclasses import replace

import numpy as np

from speedtune.records.measurements import Run, Seconds


def without_queueing(run: Run, queued: Seconds, cpu_seconds: Seconds, cpus: float) -> Run:
    """Each steady batch waited `queued` for a core, and took `cpu_seconds` to load."""
    # The workers' waits for each other are in `queued` too, and would stay.
    sharing = max(1.0, run.settings.num_workers / cpus)
    fetch = np.maximum(run.fetch_seconds - queued, sharing * cpu_seconds)
    fetch = np.clip(fetch, 1e-9, run.fetch_seconds)
    on_cpu = sharing * float(np.mean(cpu_seconds))
    starting = min(1.0, on_cpu / (float(np.mean(cpu_seconds + queued)) + 1e-9))
    return replace(
        run,
        fetch_seconds=fetch,
        first_fetch_seconds=run.first_fetch_seconds * fetch.mean() / run.fetch_seconds.mean(),
        overhead_seconds=run.overhead_seconds * starting,
        estimated=True,
    )
