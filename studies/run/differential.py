"""Runs generated training programs plain and tuned, and checks that the training is the same.

    python -m studies.run.differential [PROGRAMS]

There are 1,000 by default. Every 10th goes through `run`, `auto`, a saved config and a rebuild by
accelerate. Of the others, those with odd seeds go through `run` and the rest through `auto`.

Tuning is real, down to its checks and its probe, but trials are timed on a simulated machine. That
takes a fraction of a second, gives a wide range of picks, and lets four programs for each core run
side by side. Afterwards every 101st program runs again, alone and with real trials.

Under `run`, a loader with indices has no such trials. A scripted search switches its settings at
random batches instead, as far as the real checks allow.

A run resumes from studies/results/differential.jsonl, and exits with 1 if it has a violation.
"""

import collections
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed

import programs
from comparison import ENTRIES, compare

from studies.tools.stopwatch import Record

_FOR_EACH_CORE = 4  # A program mostly waits.


def entries_of(seed):
    return ENTRIES if seed % 10 == 0 else ["run" if seed % 2 else "auto"]


def compare_all(record, seeds, real_trials):
    """Gives the row of each seed and entry."""
    prefix = "real" if real_trials else "simulated"
    keys = {f"{prefix}/{seed}/{each}": (seed, each) for seed in seeds for each in entries_of(seed)}
    processes = 1 if real_trials else _FOR_EACH_CORE * os.cpu_count()
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"))
    try:
        running = {
            pool.submit(compare, programs.generate(seed), entry, seed, real_trials): key
            for key, (seed, entry) in keys.items()
            if key not in record.values
        }
        for done in as_completed(running):
            record.once(running[done], done.result)
    finally:
        pool.shutdown(cancel_futures=True)
    return {key: record.values[key] for key in keys}


def main(count):
    record = Record("differential")
    rows = compare_all(record, range(count), False)
    rows |= compare_all(record, range(0, count, 101), True)
    violations = {key: row for key, row in rows.items() if row["outcome"].startswith("violation")}
    for key, row in violations.items():
        print(key, row)
    outcomes = ((key.rpartition("/")[2], row["outcome"]) for key, row in rows.items())
    for (entry, outcome), number in sorted(collections.Counter(outcomes).items()):
        print(f"{entry}, {outcome}: {number}")
    print(f"{count} programs, {len(rows)} runs, {len(violations)} violations")
    return bool(violations)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 1000))
