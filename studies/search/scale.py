"""Tuning time and the tuner's own memory as the dataset grows, each size in a fresh process.

python -m studies.search.scale
"""

import json
import subprocess
import sys
import time

from studies.tools.stopwatch import Record


class Virtual:
    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> int:
        time.sleep(0.002)
        return index


def measure(count: int) -> dict[str, float]:
    import resource

    from speedtune import tune

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    result = tune(Virtual(count), 32, shuffle=True, step=0.016, cache=False, verbose=False)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"seconds": result.seconds, "added_mib": (peak - before) / 1024}


def in_new_process(count: int) -> dict[str, float]:
    return json.loads(subprocess.check_output([sys.executable, "-m", __spec__.name, str(count)]))


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(int(sys.argv[1]))))
    else:
        record = Record("scale")
        for count in (10**5, 10**6, 10**7):
            print(f"{count:,}:", record.once(str(count), in_new_process, count))
