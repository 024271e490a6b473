"""The settings that a loader starts with, from a file, the cache or the flags.

No tuning in this run has looked at them, and the script or its data may have changed since they
were picked. So the checks that come before trials run again.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from speedtune._compat import torchdata
from speedtune._compat.dataloader import Loader
from speedtune.common.ranks import has_peers
from speedtune.engine.obstacles import why_no_other_workers
from speedtune.isolation.unforked.user_modules import user_files
from speedtune.loading.build import is_stream, usable, why_not_reproducible
from speedtune.machine.graph_capture import file_that_captures
from speedtune.measure.step.runner import ObservedStep
from speedtune.notices import DIFFERENCES, warning
from speedtune.script import decision
from speedtune.script.announcer import arguments
from speedtune.script.memo import EarlierRun
from speedtune.script.monitor import LoaderMonitor, Phase
from speedtune.script.options import within
from speedtune.settings import Settings

if TYPE_CHECKING:
    from speedtune.tuning.precheck import Checked

_MOST_DRIFT, _NOISE_SECONDS = 2.0, 3e-4  # Of a sample's time, which is from a few reads.


def _check(loader: Loader, monitor: LoaderMonitor, wanted: Settings) -> "Checked":
    from speedtune.tuning.precheck import precheck

    # A stream repeats its draws for as long as its pick stays.
    options = replace(monitor.options, reproducible=monitor.engine.reproducible)
    given = {"step": ObservedStep(0.0, 0.0), "budget": max(options.budget, 30)}
    request = decision.request_for(loader, None, options, given | {"device": monitor.device.place})
    with monitor.engine.handles.hidden():
        return precheck(request, wanted)


def _is_current(checked: "Checked", monitor: LoaderMonitor) -> bool:
    """Whether the costs and limits are those that a cached pick was made for."""
    from speedtune.tuning.result_cache import fit

    earlier = monitor.log.earlier
    low, high = sorted((checked.sample_seconds, earlier.sample_seconds))
    is_alike = high <= _MOST_DRIFT * low + _NOISE_SECONDS
    return is_alike and fit(earlier.needs, monitor.options.environment.limits())


def _causes(checked: "Checked") -> str:
    causes = " ".join(each.text for each in checked.findings.warnings)
    shards = checked.findings.shards
    return causes or (f"It has {shards} shards." if shards else "It needs at least one.")


def _safe(
    loader: Loader, monitor: LoaderMonitor, wanted: Settings, meeting: str
) -> Settings | None:
    """The nearest settings that are safe. None if a cached pick can't be used."""
    is_cached, own = bool(monitor.log.earlier.pick), monitor.own
    if wanted.num_workers == own.num_workers and not is_cached:
        return wanted
    checked = _check(loader, monitor, wanted)
    safe = checked.safe if not is_cached or _is_current(checked, monitor) else None
    if is_stream(loader) and has_peers():  # Ranks split a stream by their number of workers.
        counts = decision.from_each_rank(f"{meeting}/first", safe and safe.num_workers)
        if is_cached and len(set(counts or ())) != 1:
            return None
        if safe and counts and None not in counts:
            safe = safe.but(num_workers=min(counts))
    if safe and safe != wanted:
        monitor.enter(Phase.STEADY)
        monitor.announcer.once(
            f"warning: the loader made at {monitor.log.place} gets num_workers={safe.num_workers} "
            f"and not {wanted.num_workers}, to keep its training the same. {_causes(checked)}"
        )
    for note in checked.notes if safe else ():
        if note in DIFFERENCES:
            monitor.engine.note(note)
    return safe


def start(loader: Loader, monitor: LoaderMonitor, meeting: str) -> None:
    """`meeting` is the loader's name among the ranks."""
    options, log, own = monitor.options, monitor.log, monitor.own
    pick, source = log.earlier.pick, "from the cache" if log.earlier.pick else "from the flags"
    if options.config:
        saved = log.from_config()
        pick, source = saved.pick if saved else None, f"from {options.config}"
        status = "its saved pick is its own settings" if saved else "it has no saved pick"
        monitor.enter(Phase.STEADY, status)
    choices = {} if options.watch else usable(options.choices, loader)
    picked = own.but(**usable(pick or {}, loader))
    if picked.pin_memory and not own.pin_memory and file_that_captures(user_files()):
        picked = picked.but(pin_memory=False)
    wanted = within(picked, choices)
    # Batches come in order, unless they come from torchdata's own workers.
    as_loaded = wanted if torchdata.is_stateful(loader) else wanted.but(in_order=True)
    if options.reproducible and (cause := why_not_reproducible(loader, as_loaded)):
        text = warning("not-reproducible", cause=cause).text
        monitor.announcer.once(f"warning: {log.name}: {text}")
    if choices == {"num_workers": 0} and not own.num_workers:
        monitor.enter(Phase.STEADY, "the flags leave nothing to tune")
    if wanted == own:
        return
    if log.earlier.obstacle:
        return monitor.revert_to_baseline(log.earlier.obstacle, warn=True)
    if obstacle := why_no_other_workers(loader):
        return monitor.engine.revert_to_baseline(obstacle)
    if (safe := _safe(loader, monitor, wanted, meeting)) is None:
        log.earlier = EarlierRun()
        monitor.engine.stream_batches = None
        return start(loader, monitor, meeting)
    if safe == own:
        return monitor.revert_to_baseline("other settings would change its training", warn=False)
    monitor.apply(loader, safe, source)
    monitor.first, log.is_cached = safe, bool(log.earlier.pick)
    monitor.announcer.say(f"{log.name}: {arguments(safe)}; {source}")
    log.save(decision.as_pick(safe), f"Its pick came {source}.", True, log.earlier.record)


def carry_over(loader: Loader, monitor: LoaderMonitor) -> None:
    """For a loader that takes the place of a tuned one, with another dataset of its kind."""
    wanted = monitor.settings
    if wanted.num_workers == monitor.own.num_workers:
        return
    if obstacle := why_no_other_workers(loader):
        return monitor.engine.revert_to_baseline(obstacle)
    checked = _check(loader, monitor, wanted)
    if checked.safe != wanted and not (checked.findings.shards and not checked.findings.warnings):
        reason = f"its pick does not suit this epoch's dataset. {_causes(checked)}"
        monitor.revert_to_baseline(reason, warn=True)
