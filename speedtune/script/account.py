"""What tuning has saved and cost in the whole job, for one loader."""

from dataclasses import dataclass

from speedtune.live.windows import Window


@dataclass
class Account:
    """All in seconds, but for the counts of batches."""

    batches: int = 0
    seconds: float = 0.0  # Of those batches and their steps.
    waited: float = 0.0  # With nothing to do, on the device either.
    host_waited: float = 0.0
    saved: float = 0.0  # Against the script's own settings. What trials lost is taken off.
    paused: float = 0.0  # For checks, for meetings of ranks, and for trials outside the loop.
    lost_in_windows: float = 0.0  # By trials in the loop, against the best settings so far.

    def add(self, window: Window, own_pace: float | None) -> None:
        """`own_pace` is None if the script's own settings loaded all of it, or are unknown."""
        self.batches += window.given
        self.seconds += window.seconds
        self.waited += window.waited
        self.host_waited += window.waited + window.given * window.queued
        if own_pace is not None:
            self.saved += window.given * own_pace - window.seconds

    @property
    def net(self) -> float:
        """What the job has gained, or lost if it is negative."""
        return self.saved - self.paused

    @property
    def lost(self) -> float:
        return self.paused + self.lost_in_windows
