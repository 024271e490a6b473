"""The line that says, when a script ends, what became of one of its loaders."""

from speedtune.report.formatting import duration
from speedtune.script.announcer import arguments, extras
from speedtune.script.monitor import LoaderMonitor


def _unused(monitor: LoaderMonitor) -> str:
    """For a pick that no batch was loaded with."""
    text = f"unchanged in this run, as no epoch could use its pick ({arguments(monitor.settings)})"
    if monitor.log.is_cached and monitor.log.earlier.pick:
        return f"{text}; the next run has that from its first batch"
    return f"{text}; to have that from the first batch, use --save and then --config"


def describe(monitor: LoaderMonitor) -> str:
    settings, status, name = monitor.settings, monitor.status, monitor.log.name
    if settings == monitor.own:
        outcome = "back to its own settings" if monitor.has_differed else "unchanged"
        return f"{name}: {arguments(settings)}; {outcome}, as {status}"
    if monitor.latest != settings:
        return f"{name}: {arguments(monitor.latest)}; {_unused(monitor)}"
    notes, after = [status, *extras(settings)], monitor.after
    if monitor.untuned and after.batches:
        old, new = monitor.untuned.seconds, after.seconds / after.batches
        notes.append(f"a batch took {duration(old)} before and {duration(new)} after")
        if new > old and after.usual_seconds() < after.seconds / 2:
            notes[-1] += ", counting the script's long pauses between batches"
    return f"{name}: {arguments(settings)}; {'; '.join(notes)}"
