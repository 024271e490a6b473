"""Runs the real search on simulated machines, with all five settings open.

    python -m studies.search.simulated [MACHINES] [--first-seed SEED]

Each machine is made from one seed. The search was developed on seeds 0 to 299, so start at another
to judge it on machines that it has not seen. A run resumes from studies/results/simulated.jsonl.
"""

import argparse
import statistics

from simulated_search import REAL, judge
from simulator import epoch_rate

from speedtune.settings import Settings
from studies.tools.stopwatch import Record


def against_real_runs() -> None:
    real = Record("picks")
    errors = {}
    for name, world in REAL.items():
        for pick, rate in real.under(f"{name}/grid").items():
            workers, prefetch = map(int, pick.split(","))
            settings = Settings(workers, prefetch, batch_size=32)
            errors[f"{name} at {pick}"] = abs(epoch_rate(world, settings) / rate - 1)
    if not errors:
        return print("Run studies.search.picks first to check the simulation against real epochs.")
    worst, typical = max(errors, key=errors.get), statistics.median(errors.values())
    print(f"Against {len(errors)} real epochs, the simulation is off by {typical:.0%} (median),")
    far = sum(error > 0.2 for error in errors.values())
    print(f"by over 20% on {far}, and by {errors[worst]:.0%} on {worst}.")


def main(machines: int, first_seed: int) -> None:
    record = Record("simulated")
    seeds = range(first_seed, first_seed + machines)
    rows = [record.once(str(seed), judge, seed) for seed in seeds]
    shares = sorted(row["share"] for row in rows)
    print(f"\nSeeds {seeds[0]} to {seeds[-1]}")
    print(f"Share of the best on {machines} machines: mean {statistics.mean(shares):.1%}")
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
    parser = argparse.ArgumentParser(description="Runs the real search on simulated machines.")
    parser.add_argument("machines", type=int, nargs="?", default=300)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    main(options.machines, options.first_seed)
