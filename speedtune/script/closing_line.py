"""The line that says, when a script ends, what became of one of its loaders."""

from speedtune.report.formatting import duration
from speedtune.script.announcer import arguments, extras
from speedtune.script.monitor import TOO_SHORT, LoaderMonitor
from speedtune.script.settled import Note, is_no_slower

_NOTICEABLE_SECONDS = 0.1


def _unused(monitor: LoaderMonitor) -> str:
    """For a pick that no batch was loaded with."""
    text = f"unchanged in this run, as no epoch could use its pick ({arguments(monitor.pick)})"
    if monitor.options.config:
        return text
    if monitor.log.is_cached and monitor.log.earlier.pick:
        return f"{text}; the next run has that from its first batch"
    return f"{text}; to have that from the first batch, use --save and then --config"


def settled_note(monitor: LoaderMonitor) -> Note | None:
    """For a loader that the next run need only time."""
    account, earlier = monitor.account, monitor.log.earlier
    if monitor.has_differed or monitor.settings != monitor.own or not account.batches:
        return None
    is_best = earlier.kept and not earlier.cut_short
    waited = account.host_waited
    usual = waited / account.batches if is_best else 0.0
    spare = waited if monitor.status == TOO_SHORT else 0.0
    if not is_no_slower(account.batches, waited - spare, account.seconds, usual):
        return None
    reason = "an earlier run kept these settings, and it is no slower now"
    line = f"{monitor.log.name}: {arguments(monitor.own)}; unchanged, as {reason}"
    return Note(usual, line, spare)


def _account(monitor: LoaderMonitor) -> list[str]:
    """The saving is an estimate, since the script's own settings ran for only a part of the job."""
    account, parts = monitor.account, []
    lost = f"{account.lost:.1f} s lost to checks and trials"
    if monitor.has_differed and monitor.own_seen:
        outcome = "saved" if account.net > 0 else "cost"
        parts.append(f"tuning {outcome} about {abs(account.net):.1f} s in all, with {lost}")
    elif account.lost >= _NOTICEABLE_SECONDS:
        parts.append(lost)
    if monitor.seen and (parts or monitor.has_differed):
        waiting = 1 - monitor.seen.step.value / monitor.pace_of(monitor.seen)
        parts.append(f"{max(0.0, waiting):.0%} of the time is still waiting")
    return parts


def describe(monitor: LoaderMonitor) -> str:
    pick, status, own_seen, seen = monitor.pick, monitor.status, monitor.own_seen, monitor.seen
    if pick == monitor.own:
        outcome = "back to its own settings" if monitor.has_differed else "unchanged"
        parts = [arguments(pick), f"{outcome}, as {status}"]
    elif not monitor.has_differed:
        parts = [arguments(monitor.own), _unused(monitor)]
    else:
        parts = [arguments(pick), status, *extras(pick)]
        if own_seen and seen and seen.settings == pick:
            # If the job has since become cheaper by itself, that is none of tuning's doing.
            old = min(monitor.pace_of(own_seen), monitor.own_pace_beside(seen))
            new = monitor.pace_of(seen)
            parts.append(f"a batch took {duration(old)} before and {duration(new)} after")
    return f"{monitor.log.name}: {'; '.join(parts + _account(monitor))}"
