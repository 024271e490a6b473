"""The live search on simulated jobs of 2,000 steps, against the best fixed settings for each.

    python -m studies.run.live_jobs [JOBS] [--first-seed SEED]

Each job is made from one seed. Its steps are noisy, and two in three change their storage or their
step in mid-run. The search was developed on seeds 0 to 299, so start at another to judge it. A run
resumes from studies/results/live_jobs.jsonl.
"""

import argparse
import statistics

from simulated_jobs import Run, best_fixed, random_job

from studies.tools.stopwatch import Record


def judge(seed: int) -> dict:
    job = random_job(seed)
    return {"live": Run(job).now, "best": best_fixed(job).now, "own": Run(job, job.own).now}


def main(jobs: int, first_seed: int) -> None:
    record = Record("live_jobs")
    rows = [record.once(str(seed), judge, seed) for seed in range(first_seed, first_seed + jobs)]
    for name, label in (("best", "the best fixed settings"), ("own", "the script's own")):
        losses = [row["live"] / row[name] - 1 for row in rows]
        print(
            f"Time against {label}: {statistics.fmean(losses):+.1%} on average, "
            f"{statistics.median(losses):+.1%} at the median, {max(losses):+.1%} at worst; "
            f"over +10% in {sum(loss > 0.1 for loss in losses)} of {jobs} jobs"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("jobs", nargs="?", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=2000)
    main(**vars(parser.parse_args()))
