"""Runs generated training programs plain and tuned, and checks that the training is the same.

    python -m studies.run.differential [PROGRAMS]

Each program goes through `run`, `auto`, a saved config and a rebuild by accelerate.
Tuning is real, down to its checks and its probe, but most programs' trials are timed on a simulated
machine. That takes a fraction of a second, and gives a wide range of picks. Every 25th program has
real trials. A run resumes from studies/results/differential.jsonl.
"""

import collections
import itertools
import sys
import warnings

import programs
from comparison import ENTRIES, compare

from studies.tools.stopwatch import Record


def main(count):
    record = Record("differential")
    speedups = collections.defaultdict(list)
    for seed, entry in itertools.product(range(count), ENTRIES):
        program, has_real_trials = programs.generate(seed), seed % 25 == 0
        row = record.once(f"{seed}/{entry}", compare, program, entry, seed, has_real_trials)
        speedups[entry, row["outcome"]].append(row["speedup"])
        if row["outcome"].startswith("violation"):
            print(seed, entry, row, flush=True)
    for (entry, outcome), each in sorted(speedups.items()):
        faster = sum(speedup > 1.1 for speedup in each)
        slower = sum(speedup < 1 / 1.1 for speedup in each)
        print(f"{entry}, {outcome}: {len(each)} programs, {faster} faster and {slower} slower")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")
    main(int(sys.argv[1]) if sys.argv[1:] else 500)
