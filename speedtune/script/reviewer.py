"""Decides when a running loader is tuned, and acts on the result."""

import gc
import logging
import os
from contextlib import suppress

from speedtune._compat.contracts import check_contracts
from speedtune._compat.dataloader import Loader, has_own_iterator
from speedtune.common.identity import hashed
from speedtune.common.ranks import has_peers
from speedtune.engine import reasons
from speedtune.engine.epochs.start import is_run_by_torchdata
from speedtune.engine.events import Reason
from speedtune.engine.obstacles import why_no_other_workers
from speedtune.errors import Unmeasurable, last_line
from speedtune.loading.build import is_stream
from speedtune.notices import DIFFERENCES, warning
from speedtune.script import decision, first_pick
from speedtune.script.announcer import arguments, extras
from speedtune.script.decision import Tuned, Vote
from speedtune.script.memo import EarlierRun
from speedtune.script.monitor import LoaderMonitor, Phase
from speedtune.script.timings import Window
from speedtune.settings import IN_PICK

logger = logging.getLogger(__name__)


def failure_of(doing: str, error: Exception) -> str:
    logger.debug("%s failed", doing, exc_info=error)
    return f"{doing} failed: {type(error).__name__}: {last_line(error)}"


class Reviewer:
    def __init__(self, monitor: LoaderMonitor, ordinal: int) -> None:
        """`ordinal` tells it from the other loaders of its line, on every rank."""
        self.monitor, self._options, self._log = monitor, monitor.options, monitor.log
        self._meeting = hashed([os.path.basename(monitor.log.place), ordinal])
        self._epochs = 0

    def start(self, loader: Loader, is_new: bool) -> None:
        """Before its first batch, unless it was taken for settled until now."""
        monitor = self.monitor
        try:
            check_contracts()
            if has_own_iterator(loader):
                return self._leave(reasons.own_iterator(type(loader).__name__).text, warn=False)
            self._log.save(None, f"It has not been tuned, as {monitor.status}.", is_final=False)
            if is_new:
                first_pick.start(loader, monitor, self._meeting)
            else:
                self._log.earlier = EarlierRun()
        except Unmeasurable as reason:
            self._leave(str(reason).rstrip("."), warn=True)
        except Exception as error:
            self._leave(failure_of("checking it", error), warn=True)
        if monitor.phase is Phase.CHECKING:
            monitor.enter(Phase.WATCHING)

    def carry_over(self, loader: Loader) -> None:
        try:
            first_pick.carry_over(loader, self.monitor)
        except Exception as error:
            reason = failure_of("checking it", error)
            self.monitor.revert_to_baseline(reason, warn=True, scope="this run")

    def _leave(self, reason: str, *, warn: bool) -> None:
        """For a loader that the engine can't run at all."""
        monitor = self.monitor
        ignores_flags = bool(self._options.choices)
        monitor.revert_to_baseline(reason, warn=warn or ignores_flags, scope="this run")
        if monitor.engine.reproducible:
            monitor.engine.reproducible = False
            text = warning("not-reproducible", cause=reason).text
            monitor.announcer.once(f"warning: {self._log.name}: {text}")

    def begin_epoch(self, loader: Loader) -> None:
        """Only now can a stream change its workers, and its length may be known by now."""
        monitor, finished = self.monitor, self._epochs
        self._epochs += 1
        batches = monitor.before.batches
        is_due = finished.bit_count() == 1  # After 1, 2, 4, ... epochs.
        if is_stream(loader) and is_due and batches and not monitor.is_decided:
            seen = monitor.before.window((batches + 1) // 2)
            self._review(loader, seen, batches // finished, monitor.stream_writes, None)

    def review(self, loader: Loader, position: int, writes: Reason | None) -> None:
        """`writes` says what changes during this epoch that rules workers out, if anything does."""
        monitor, options, remaining = self.monitor, self._options, 0
        seen = monitor.before.window(monitor.next_review // 2)
        monitor.next_review *= 2
        monitor.before.forget_device()
        if monitor.cut_short_at and position > monitor.cut_short_at:  # That was only a peek.
            monitor.cut_short_at = None
        with suppress(Exception):
            remaining = max(0, (monitor.cut_short_at or len(loader)) - position)
        hold = "its epochs are too short for workers" if position < 2 else None
        if is_stream(loader) and not (options.cache or options.save or options.watch):
            hold = hold or "a stream can change its workers only when it starts again"
        self._review(loader, seen, remaining, writes, hold)

    def _review(
        self, loader: Loader, seen: Window, remaining: int, writes: Reason | None, hold: str | None
    ) -> None:
        """`hold` is a reason not to tune now, for which nothing is at fault."""
        try:
            self._tune_if_worthwhile(loader, seen, remaining, writes, hold)
        except Exception as error:
            self.monitor.revert_to_baseline(
                failure_of("tuning", error), warn=True, scope="this run"
            )

    def _tune_if_worthwhile(
        self, loader: Loader, seen: Window, remaining: int, writes: Reason | None, hold: str | None
    ) -> None:
        monitor, earlier = self.monitor, self._log.earlier
        if earlier.cut_short and earlier.kept and not monitor.cut_short_at:
            earlier = EarlierRun()
        hidden_by_device = seen.step.queued_seconds * monitor.before.batches
        waited = max(0.0, monitor.before.waited_seconds - hidden_by_device)
        at_stake = waited + seen.wait_seconds * remaining  # Later epochs are unknown.
        depth = monitor.first.queue_depth
        verdict = decision.budget_for(seen, depth, at_stake, earlier, self._options)
        why_not = verdict if isinstance(verdict, str) else None
        budget = 0.0 if isinstance(verdict, str) else verdict

        obstacle = writes.text if writes else earlier.obstacle
        if not obstacle and (budget or has_peers()):  # Another rank may want to tune.
            found = why_no_other_workers(loader)
            obstacle = found.text if found else None
        if obstacle and budget:
            monitor.warn(obstacle)
        veto = obstacle or hold
        agreed = decision.agree(self._meeting, Vote(budget, seen.step, bool(veto)))
        if agreed and agreed.budget:
            return self._tune(loader, seen, agreed)

        status = why_not or veto or "another rank can't be tuned"
        if agreed is None:
            status = "the other ranks did not read it at the same time"
            monitor.next_review *= 4  # Each such try costs the whole patience.
        logger.debug("%s is not tuned now, as %s", self._log.name, status)
        is_kept = status == decision.KEPT_EARLIER
        if is_kept and not has_peers() and not earlier.cut_short:  # Ranks stop watching together.
            monitor.enter(Phase.STEADY)
        if monitor.first is monitor.own:
            monitor.status = status
            record = earlier.record if is_kept else None
            self._log.save(None, f"It keeps its settings, as {status}.", is_kept, record)

    def _tune(self, loader: Loader, seen: Window, vote: Vote) -> None:
        monitor, say = self.monitor, self.monitor.announcer.say
        doing = "measuring" if self._options.watch else "tuning"
        doing = "checking the earlier result for" if self._log.earlier.budget else doing
        say(f"{doing} the loader made at {self._log.place}, for at most {vote.budget:g} s")
        is_untuned = monitor.first is monitor.own
        monitor.enter(Phase.SEARCHING, "its tuning was interrupted" if is_untuned else None)
        with monitor.engine.handles.hidden():
            device = monitor.device.place
            tuned = decision.tune(loader, monitor.cut_short_at, vote, self._options, device)
        gc.collect()  # A dead traceback may hold this epoch, and so its workers.
        for each in tuned.conclusion.warnings:
            if each.code != "not-reproducible":  # That was said before the first batch.
                say(f"warning: {each.text}", always=True)
        if tuned.outcome.samples_per_second is not None:
            self._take(loader, seen, vote, tuned)
        elif is_untuned:
            monitor.revert_to_baseline("it could not be measured", warn=False, scope="this run")
        else:
            monitor.enter(Phase.STEADY)

    def _take(self, loader: Loader, seen: Window, vote: Vote, tuned: Tuned) -> None:
        monitor, result, own = self.monitor, tuned.outcome, self.monitor.own
        status = "from the cache" if result.cached else f"tuned in {result.seconds:.1f} s"
        picked = own.but(**{name: getattr(result.config, name) for name in IN_PICK})
        kept = picked == own
        if kept:
            could_vary = len({trial.num_workers for trial in result.trials}) > 1
            is_limited = not could_vary and tuned.conclusion.warnings
            why = "no other number of workers could be tried" if is_limited else "nothing beat them"
            status = f"{why} ({status})"
        # One file and one cache serve all nodes, so they hold what the slowest one needs.
        most = max(tuned.conclusion.workers_by_rank or [picked.num_workers])
        pick = None if kept else decision.as_pick(picked.but(num_workers=most))
        self._log.save(pick, f"{status[0].upper()}{status[1:]}.", True, tuned.record)
        if self._options.watch:
            return self._diagnose(seen, tuned, arguments(picked))
        may_have_been_a_peek = kept and monitor.cut_short_at
        monitor.enter(Phase.WATCHING if may_have_been_a_peek else Phase.STEADY)
        self._remember(seen, vote, tuned, pick)
        monitor.apply(loader, picked, status)
        monitor.untuned = seen if monitor.first is own else None
        for note in result.notes:
            if note in DIFFERENCES:
                monitor.engine.note(note)
        parts = [arguments(picked), f"unchanged, as {status}" if kept else status, *extras(picked)]
        keeps_count = own.num_workers and picked.num_workers == own.num_workers
        if not kept and (keeps_count or is_stream(loader) or is_run_by_torchdata(loader)):
            parts.append("it applies from the next epoch, if there is one")
        monitor.announcer.say(f"{self._log.name}: {'; '.join(parts)}")

    def _remember(
        self, seen: Window, vote: Vote, tuned: Tuned, pick: dict[str, object] | None
    ) -> None:
        result, conclusion, budget = tuned.outcome, tuned.conclusion, vote.budget
        if not pick and any(each.code == "short-budget" for each in conclusion.warnings):
            return self._log.remember(EarlierRun(budget=min(2 * budget, self._options.budget)))
        run, wait = EarlierRun(budget=budget), seen.wait_seconds
        if pick and self.monitor.first is self.monitor.own:
            wait = max(0.0, seen.seconds / (result.speedup or 1) - seen.step.seconds)
        if conclusion.lasting:
            run = EarlierRun(
                kept=not pick,
                budget=budget,
                wait_seconds=wait,
                cut_short=bool(self.monitor.cut_short_at),
                pick=pick,
                sample_seconds=tuned.sample_seconds,
                needs=conclusion.needs,
                record=tuned.record,
                own_batches=self.monitor.engine.stream_batches,
            )
        self._log.remember(run)

    def _diagnose(self, seen: Window, tuned: Tuned, settings: str) -> None:
        from speedtune.report.formatting import diagnosis_lines, headline

        monitor, result = self.monitor, tuned.outcome
        waiting = f"{seen.wait_seconds / seen.seconds:.0%} of the time is waiting for it"
        monitor.enter(Phase.STEADY, f"it was only watched; {waiting}")
        best = "its own" if result.speedup == 1 else settings
        lines = [("Best settings", best), *headline(result), *diagnosis_lines(result)]
        body = "".join(f"\n  {label}: {text}" for label, text in lines)
        monitor.announcer.say(f"{self._log.name}: {waiting}. Nothing is changed.{body}")
