"""The line that says, when a script ends, what became of one of its loaders."""

from speedtune.report.formatting import duration
from speedtune.script.announcer import arguments, extras
from speedtune.script.decision import TOO_SHORT
from speedtune.script.monitor import LoaderMonitor
from speedtune.script.settled import Note, is_no_slower


def _unused(monitor: LoaderMonitor) -> str:
    """For a pick that no batch was loaded with."""
    text = f"unchanged in this run, as no epoch could use its pick ({arguments(monitor.settings)})"
    if monitor.options.config:
        return text
    if monitor.log.is_cached and monitor.log.earlier.pick:
        return f"{text}; the next run has that from its first batch"
    return f"{text}; to have that from the first batch, use --save and then --config"


def settled_note(monitor: LoaderMonitor) -> Note | None:
    """For a loader that the next run need only time."""
    timings, earlier = monitor.before, monitor.log.earlier
    if monitor.has_differed or monitor.settings != monitor.own or not timings.batches:
        return None
    is_best = earlier.kept and not earlier.cut_short
    usual = timings.waited_seconds / timings.batches if is_best else 0.0
    spare = timings.waited_seconds if monitor.status == TOO_SHORT else 0.0
    if not is_no_slower(timings.batches, timings.waited_seconds - spare, timings.seconds, usual):
        return None
    reason = "an earlier run kept these settings, and it is no slower now"
    line = f"{monitor.log.name}: {arguments(monitor.own)}; unchanged, as {reason}"
    return Note(usual, line, spare)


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
