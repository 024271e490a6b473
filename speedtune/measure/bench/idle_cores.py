"""What a run on crowded cores would have been on idle ones.

Beside other jobs, each further worker takes CPU time from them. That is no gain of the setting, and
waiting for a core is no waiting for storage.
"""

from dataclasses import replace

import numpy as np

from speedtune.measure.bench.merge_timings import SteadyBatches
from speedtune.records.measurements import Probe, Run, Seconds


def queued_seconds(run: Run, steady: SteadyBatches, probe: Probe) -> Seconds:
    """What each batch waited for a core. A worker also waits for threads that nothing counts, so
    where loading is CPU work, all is taken for that which the probe did not need too."""
    alone = float(probe.run.fetch_seconds.mean()) / max(1e-9, probe.load_cpu_seconds)
    if alone > 1.25 or not run.settings.num_workers:
        return steady.queued_seconds
    return np.asarray(
        np.maximum(steady.queued_seconds, run.fetch_seconds - alone * steady.cpu_seconds)
    )


def with_idle_caller(run: Run, worker_cpu: float, step: float, step_cpu: float) -> Run:
    """With the step as the probe timed it, and the CPU time of receiving. All are for one batch."""
    receiving = max(1e-6, run.cpu_seconds - worker_cpu - step_cpu)
    return replace(run, consume_seconds=np.minimum(run.consume_seconds, step + receiving))


def without_queueing(run: Run, queued: Seconds, cpu_seconds: Seconds, cpus: float) -> Run:
    """Each steady batch waited `queued` for a core, and took `cpu_seconds` to load."""
    # The workers' waits for each other are in `queued` too, and would stay.
    sharing = max(1.0, run.settings.num_workers / cpus)
    fetch = np.maximum(run.fetch_seconds - queued, sharing * cpu_seconds)
    fetch = np.clip(fetch, 1e-9, run.fetch_seconds)
    on_cpu = sharing * float(np.mean(cpu_seconds))
    starting = min(1.0, on_cpu / (float(np.mean(cpu_seconds + queued)) + 1e-9))
    if on_cpu < 1e-6:  # No tick of a coarse CPU clock fell in the run, so that share is unknown.
        starting = 1.0
    return replace(
        run,
        fetch_seconds=fetch,
        first_fetch_seconds=run.first_fetch_seconds * fetch.mean() / run.fetch_seconds.mean(),
        overhead_seconds=run.overhead_seconds * starting,
        estimated=True,
    )
