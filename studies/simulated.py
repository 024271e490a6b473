"""Runs the real search on simulated machines, with all five settings open.

python studies/simulated.py [MACHINES]
"""

import statistics
import sys

from simulated_search import REAL, judge
from simulator import epoch_rate
from stopwatch import Record

from speedtune.settings import Settings


def against_real_runs() -> None:
    real = Record("picks")
    errors = {}
    for name, world in REAL.items():
        for pick, rate in real.under(f"{name}/grid").items():
            workers, prefetch = map(int, pick.split(","))
            settings = Settings(workers, prefetch, batch_size=32)
            errors[f"{name} at {pick}"] = abs(epoch_rate(world, settings) / rate - 1)
    if not errors:
        return print("Run picks.py first to check the simulation against real epochs.")
    worst, typical = max(errors, key=errors.get), statistics.median(errors.values())
    print(f"Against {len(errors)} real epochs, the simulation is off by {typical:.0%} (median),")
    far = sum(error > 0.2 for error in errors.values())
    print(f"by over 20% on {far}, and by {errors[worst]:.0%} on {worst}.")


def main(machines: int = 300) -> None:
    record = Record("simulated")
    rows = [record.once(str(seed), judge, seed) for seed in range(machines)]
    shares = sorted(row["share"] for row in rows)
    print(f"\nShare of the best on {machines} machines: mean {statistics.mean(shares):.1%}")
    for label, at in (("worst", 0), ("5%", 0.05), ("10%", 0.1), ("25%", 0.25), ("median", 0.5)):
        print(f"  {label}: {shares[int(at * machines)]:.1%}")
    for bar in (0.97, 0.92):
        print(f"  at least {bar:.0%} on {sum(share >= bar for share in shares) / machines:.0%}")
    seconds, errors = [row["seconds"] for row in rows], [abs(row["error"]) for row in rows]
    print(f"Simulated time: median {statistics.median(seconds):.0f} s, most {max(seconds):.0f} s")
    print(f"Reported rate off by: median {statistics.median(errors):.1%}, most {max(errors):.0%}")
    print(f"The 90% interval covers on {statistics.mean(r['covered'] for r in rows):.0%}")
    against_real_runs()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
