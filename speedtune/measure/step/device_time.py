"""Works out a step's time on the device from the host's clock and a single wait."""

from collections.abc import Sequence

import numpy as np

from speedtune.records.measurements import Seconds


def hidden_seconds(
    starts: Seconds | Sequence[float], returned: float, queued: float, host_seconds: float
) -> float:
    """How much longer a step takes than the `host_seconds` that the host spends in it.

    Steps began at `starts`. The last one `returned`, and the device ran `queued` seconds longer.
    From each start on, all the remaining steps were done by then, which caps their mean time. The
    tightest cap is the true time, since it dates from when the device last had nothing to do.
    """
    caps = (returned + queued - np.asarray(starts)) / np.arange(len(starts), 0, -1)
    return float(np.clip(caps.min() - host_seconds, 0.0, queued))
