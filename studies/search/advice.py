"""Checks the verdict on each workload, and follows each kind of advice once.

    python -m studies.search.advice

Each case runs in its own process. A run resumes from studies/results/advice.jsonl.
"""

import json
import os
import re
import subprocess
import sys
import time
import warnings
from functools import partial
from statistics import harmonic_mean
from typing import Any

import torch
import workloads
from torch.utils.data import Subset
from torchvision import transforms
from workloads import WORKLOADS, Waits, Workload, device_step

import speedtune
from studies.tools.stopwatch import Record, epoch_rate

EXPECTED = {
    "photos": "cpu",
    "remote": "storage",
    "step_bound": "step",
    "stragglers": "stragglers",
    "tensors": "transfer",
    "text": "step",
}


def tune(work: Workload, **arguments: Any) -> speedtune.Result:
    arguments |= {"step": work.step, "restore": work.restore, "cache": False, "verbose": False}
    return speedtune.tune(work.loader(), **arguments)


def verdict(name: str) -> dict[str, Any]:
    result = tune(WORKLOADS[name]())
    found = result.diagnosis
    return {"verdict": found.verdict, "added": found.seconds / (result.seconds - found.seconds)}


def compare(kind: str, result: Any, before: Any, after: Any) -> dict[str, Any]:
    """`before` and `after` each time one epoch."""
    rates = {before: [], after: []}
    for repeat in range(3):
        for epoch in (before, after)[:: (-1) ** repeat]:
            rates[epoch].append(epoch())
    tip = next((tip for tip in result.diagnosis.advice if tip.kind == kind), None)
    real = harmonic_mean(rates[after]) / harmonic_mean(rates[before])
    return {"estimate": tip and 1 + tip.gain, "real": real, "text": tip and tip.text}


def queue_of(kind: str, result: Any) -> dict[str, int]:
    """The workers and the prefetch factor that a piece of advice names."""
    text = next((tip.text for tip in result.diagnosis.advice if tip.kind == kind), "")
    return {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", text)}


def opened(kind: str, work: Workload, **change: Any) -> dict[str, Any]:
    result = tune(work)
    followed = tune(work, **change, **queue_of(kind, result)).loader()
    epoch_rate(followed, work.step)  # Persistent workers pay from the second epoch on.
    return compare(
        kind,
        result,
        *(partial(epoch_rate, each, work.step) for each in (result.loader(), followed)),
    )


def cores() -> dict[str, Any]:
    work = workloads.photos()
    work.dataset, allowed = Subset(work.dataset, range(2000)), sorted(os.sched_getaffinity(0))

    def on(count: int, function: Any) -> Any:
        os.sched_setaffinity(0, allowed[:count])
        torch.set_num_threads(count)
        return function()

    # A step that two cores can feed, however fast this CPU is.
    work.step = partial(device_step, 0.75 / on(1, partial(epoch_rate, work.loader())))
    result = on(1, partial(tune, work))
    tip = next(tip for tip in result.diagnosis.advice if tip.kind == "cores")
    count = int(tip.text.split()[0])
    assert count <= len(allowed), f"Following the advice takes {count} cores."
    followed = on(count, partial(tune, work))
    epochs = [partial(epoch_rate, each.loader(), work.step) for each in (result, followed)]
    return compare("cores", result, partial(on, 1, epochs[0]), partial(on, count, epochs[1]))


def uint8() -> dict[str, Any]:
    floats, integers = workloads.photos(), workloads.photos()
    integers.dataset.transform.transforms[2:] = [transforms.PILToTensor()]
    stock = partial(tune, reuse_buffers=False)
    result = stock(floats)
    return compare(
        "uint8", result, *(partial(epoch_rate, r.loader()) for r in (result, stock(integers)))
    )


def sample_cache() -> dict[str, Any]:
    """Over 20 epochs, of which the first fills the cache."""
    work = workloads.photos()
    result, followed = tune(work, epochs=20), tune(work, epochs=20, sample_cache=True)

    def whole_run(tuned: speedtune.Result) -> float:
        loader = tuned.loader()
        return harmonic_mean([epoch_rate(loader) for _ in range(20)])

    return compare("sample_cache", result, partial(whole_run, result), partial(whole_run, followed))


def shared_memory() -> dict[str, Any]:
    """Runs in a mount namespace of its own, and changes the size of /dev/shm there."""
    work = Workload(Waits([0.02] * 1200, (3, 224, 224)), 8, partial(device_step, 0.002))

    def sized(size: str, function: Any) -> Any:
        subprocess.run(["mount", "-o", f"remount,size={size}", "/dev/shm"], check=True)
        return function()

    result = sized("40m", partial(tune, work))
    tip = next(tip for tip in result.diagnosis.advice if tip.kind == "shared_memory")
    advised = f"{int(float(tip.text.split()[-2])) + 2}m"
    followed = sized(advised, partial(tune, work))
    epochs = [partial(epoch_rate, each.loader(), work.step) for each in (result, followed)]
    return compare("shared_memory", result, *epochs)


def stragglers_in_any_order() -> dict[str, Any]:
    work = workloads.stragglers()
    work.dataset.waits[:] = [
        2.0 if wait > 0.1 and n % 4 == 0 else 0.001 for n, wait in enumerate(work.dataset.waits)
    ]
    result = tune(work)
    queue = queue_of("in_order", result)
    loaders = result.loader(), result.config.loader(work.dataset, in_order=False, **queue)
    return compare("in_order", result, *(partial(epoch_rate, each, work.step) for each in loaders))


CASES = {
    "cores": cores,
    "persistent_workers": lambda: opened(
        "persistent_workers", workloads.slow_open(), persistent_workers=True
    ),
    "fetch_threads": lambda: opened("fetch_threads", workloads.remote(), fetch_threads="auto"),
    "buckets": lambda: opened("buckets", workloads.text(), sampling="bucket"),
    "uint8": uint8,
    "sample_cache": sample_cache,
    "shared_memory": shared_memory,
    "in_order": stragglers_in_any_order,
}
OWN_SHM = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && "$@"', "-"]


def in_new_process(name: str) -> dict[str, Any]:
    time.sleep(1)
    prefix = OWN_SHM if name == "shared_memory" else []
    return json.loads(subprocess.check_output([*prefix, sys.executable, "-m", __spec__.name, name]))


def main() -> None:
    record, lines = Record("advice"), []
    for name, expected in EXPECTED.items():
        runs = [record.once(f"verdict/{name}/{seed}", in_new_process, name) for seed in range(3)]
        right = sum(run["verdict"] == expected for run in runs)
        lines.append(
            f"| {name} | `{expected}` | {right} of 3 | {max(r['added'] for r in runs):.1%} |"
        )
    for kind in CASES:
        found = record.once(f"advice/{kind}", in_new_process, kind)
        estimate, real = found["estimate"], found["real"]
        cells = (
            f"{estimate:.2f}x | {real:.2f}x | {real / estimate - 1:+.0%}"
            if estimate
            else f"not advised | {real:.2f}x |"
        )
        lines.append(f"| `{kind}` | {cells} |")
    print(*lines, sep="\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:]:
        print(json.dumps(CASES.get(sys.argv[1], partial(verdict, sys.argv[1]))()))
    else:
        main()
