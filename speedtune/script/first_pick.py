"""The settings that a loader starts with, from a file, the cache or the flags.

No tuning in this run has looked at them, and the script or its data may have changed since they
were picked. So the checks that come before trials run again.
"""

from speedtune._compat.dataloader import Loader
from speedtune.measure.step.runner import ObservedStep
from speedtune.notices import DIFFERENCES, warning
from speedtune.script import decision, worker_safety
from speedtune.script.announcer import arguments
from speedtune.script.memo import EarlierRun
from speedtune.script.monitor import LoaderMonitor
from speedtune.script.options import usable, within
from speedtune.settings import Settings

_MOST_DRIFT, _NOISE_SECONDS = 2.0, 3e-4  # Of a sample's time, which is from a few reads.


def _checked(loader: Loader, monitor: LoaderMonitor, wanted: Settings) -> Settings | None:
    """The nearest settings that are safe. None if a cached pick is out of date."""
    from speedtune.tuning.notes import on_differences
    from speedtune.tuning.precheck import precheck
    from speedtune.tuning.result_cache import fit

    options, earlier = monitor.options, monitor.log.earlier
    if wanted.num_workers == monitor.own.num_workers and not earlier.pick:
        return wanted
    given = {"step": ObservedStep(0.0, 0.0), "device": monitor.device.place}
    request = decision.request_for(
        loader, None, options, given | {"budget": max(options.budget, 30)}
    )
    checked = precheck(request)
    low, high = sorted((checked.sample_seconds, earlier.sample_seconds))
    has_drifted = high > _MOST_DRIFT * low + _NOISE_SECONDS
    if earlier.pick and (has_drifted or not fit(earlier.needs, options.environment.limits())):
        return None
    found = checked.findings
    safe = wanted.but(
        num_workers=int(max(found.least_workers, min(wanted.num_workers, found.most_workers)))
    )
    if found.keeps_depth:
        safe = safe.but(prefetch_factor=monitor.own.prefetch_factor)
    if safe != wanted:
        monitor.decided = True
        causes = " ".join(each.text for each in found.warnings)
        monitor.announcer.once(
            f"warning: the loader made at {monitor.log.place} gets {safe.num_workers} workers and "
            f"not {wanted.num_workers}, to keep its training the same. {causes}".strip()
        )
    for note in on_differences(request, safe, checked.draws, found):
        if note in DIFFERENCES:
            monitor.note(note)
    return safe


def start(loader: Loader, monitor: LoaderMonitor) -> None:
    options, log, own = monitor.options, monitor.log, monitor.own
    pick, source = log.earlier.pick, "from the cache" if log.earlier.pick else "from the flags"
    if options.config:
        saved = log.from_config()
        pick, source = saved.pick if saved else None, f"from {options.config}"
        monitor.decided = True
        monitor.status = "its saved pick is its own settings" if saved else "it has no saved pick"
    choices = {} if options.watch else usable(options.choices, loader)
    wanted = within(own.but(**usable(pick or {}, loader)), choices)
    if options.reproducible and (cause := worker_safety.why_not_reproducible(loader, wanted)):
        monitor.announcer.once(
            f"warning: {log.name}: {warning('not-reproducible', cause=cause).text}"
        )
    if choices == {"num_workers": 0} and not own.num_workers:
        monitor.decided, monitor.status = True, "the flags leave nothing to tune"
    if wanted == own:
        return
    if obstacle := log.earlier.obstacle or worker_safety.obstacle(loader):
        return monitor.keep(obstacle, warn=True)
    if (safe := _checked(loader, monitor, wanted)) is None:
        log.earlier = EarlierRun()
        return start(loader, monitor)
    if safe == own:
        return monitor.keep("other settings would change its training")
    monitor.first = monitor.settings = safe
    monitor.status, log.is_cached = source, bool(log.earlier.pick)
    monitor.announcer.say(f"{log.name}: {arguments(safe)}; {source}")
    log.save(decision.as_pick(safe), f"Its pick came {source}.", True, log.earlier.record)
