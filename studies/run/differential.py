"""Runs generated training programs plain and tuned, and checks that the training is the same.

    python -m studies.run.differential [PROGRAMS]

Tuning is real, down to its checks and its probe, but most programs' trials are timed on a simulated
machine. That takes a fraction of a second, and gives a wide range of picks. Every 25th program has
real trials. A run resumes from studies/results/differential.jsonl.
"""

import collections
import sys
import warnings

import programs
from comparison import compare

from studies.tools.stopwatch import Record


def main(count):
    record, rows = Record("differential"), []
    for seed in range(count):
        rows.append(record.once(str(seed), compare, programs.generate(seed), seed, seed % 25 == 0))
        if rows[-1]["outcome"].startswith("violation"):
            print(seed, rows[-1], flush=True)
    by_outcome = collections.defaultdict(list)
    for row in rows:
        by_outcome[row["outcome"]].append(row["speedup"])
    for outcome, speedups in [*sorted(by_outcome.items()), ("all", [r["speedup"] for r in rows])]:
        faster, slower = sum(s > 1.1 for s in speedups), sum(s < 1 / 1.1 for s in speedups)
        print(f"{outcome}: {len(speedups)} programs, {faster} faster and {slower} slower by 1.1x")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")
    main(int(sys.argv[1]) if sys.argv[1:] else 500)
