"""Decides when a running loader is tuned, and acts on the result."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from speedtune._compat import torchdata
from speedtune._compat.contracts import check_contracts
from speedtune._compat.dataloader import Loader, has_own_iterator
from speedtune.common.identity import hashed
from speedtune.distributed.messaging import has_peers
from speedtune.errors import Unmeasurable, last_line
from speedtune.loading.build import is_stream
from speedtune.notices import DIFFERENCES, warning
from speedtune.script import decision, first_pick, state_use, worker_safety
from speedtune.script.announcer import arguments, extras
from speedtune.script.decision import Tuned, Vote
from speedtune.script.memo import EarlierRun
from speedtune.script.monitor import LoaderMonitor
from speedtune.script.timings import Window
from speedtune.settings import IN_PICK

# Warnings that don't apply: the reviewer has dealt with checkpoints, and told of the other.
_HANDLED = ("checkpointed-data", "not-reproducible")


def _state_was_taken(monitor: LoaderMonitor, path: str) -> None:
    harm = "a checkpoint from this epoch repeats samples" if monitor.latest.num_workers else None
    reason = worker_safety.state_is_used(path, "the script has called it")
    if not monitor.log.earlier.obstacle:
        is_at_stake = harm or monitor.settings.num_workers
        monitor.keep(f"{reason}. Until then, {harm}" if harm else reason, warn=bool(is_at_stake))
        monitor.log.remember(EarlierRun(obstacle=reason))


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
            stock = [torchdata.stateful_class()] * torchdata.is_stateful(loader)
            if has_own_iterator(loader, *stock):
                return self._leave(f"{type(loader).__name__} loads in its own way", warn=False)
            self._log.save(None, f"It has not been tuned, as {monitor.status}.", is_final=False)
            if is_new:
                first_pick.start(loader, monitor, self._meeting)
            else:
                self._log.earlier = EarlierRun()
        except Unmeasurable as reason:
            self._leave(str(reason).rstrip("."), warn=True)
        except Exception as error:
            self._leave(f"checking it failed: {type(error).__name__}: {last_line(error)}", True)

    def carry_over(self, loader: Loader) -> None:
        try:
            first_pick.carry_over(loader, self.monitor)
        except Exception as error:
            reason = f"checking it failed: {type(error).__name__}: {last_line(error)}"
            self.monitor.keep(reason, warn=True, is_final=False)

    def _leave(self, reason: str, warn: bool) -> None:
        monitor = self.monitor
        monitor.keep(reason, warn or bool(self._options.choices), is_final=False)
        if monitor.seeds:
            monitor.seeds, text = False, warning("not-reproducible", cause=reason).text
            monitor.announcer.once(f"warning: {self._log.name}: {text}")

    def begin_epoch(self, loader: Loader) -> None:
        """Only now can a stream change its workers, and its length may be known by now."""
        monitor, self._epochs = self.monitor, self._epochs + 1
        monitor.check_module_state(loader)
        if not is_stream(loader):
            return
        if part := worker_safety.unfollowed_state(loader):
            with suppress(TypeError):  # It allows no weak reference.
                state_use.watch(part.thing, partial(_state_was_taken, monitor, part.path))
        if (self._epochs - 1).bit_count() == 1 and not monitor.decided and monitor.before.batches:
            batches = monitor.before.batches
            seen = monitor.before.window((batches + 1) // 2)
            self._review(loader, seen, batches // (self._epochs - 1), monitor.stream_writes, None)

    def review(self, loader: Loader, position: int, writes: str | None) -> None:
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
        self, loader: Loader, seen: Window, remaining: int, writes: str | None, hold: str | None
    ) -> None:
        """`hold` is a reason not to tune now, for which nothing is at fault."""
        monitor, earlier = self.monitor, self._log.earlier
        if earlier.cut_short and earlier.kept and not monitor.cut_short_at:
            earlier = EarlierRun()
        try:
            hidden = seen.step.queued_seconds * monitor.before.batches
            at_stake = max(0.0, monitor.before.waited_seconds - hidden)  # Later epochs are unknown.
            at_stake += seen.wait_seconds * remaining
            depth, most = monitor.first.queue_depth, self._options.budget
            budget = decision.budget_for(seen, depth, at_stake, earlier, most)
            may_tune = has_peers() or not isinstance(budget, str)
            obstacle = writes or earlier.obstacle
            obstacle = obstacle or (worker_safety.obstacle(loader) if may_tune else None)
            if obstacle and not isinstance(budget, str):
                monitor.warn(obstacle)
            obstacle = obstacle or hold
            wanted = 0.0 if isinstance(budget, str) else budget
            agreed = decision.agree(self._meeting, Vote(wanted, seen.step, bool(obstacle)))
            if agreed and agreed.budget:
                return self._tune(loader, seen, agreed)
            status = (
                budget if isinstance(budget, str) else obstacle or "another rank can't be tuned"
            )
            if agreed is None:
                status = "the other ranks did not read it at the same time"
                monitor.next_review *= 4  # Each such try costs the whole patience.
            # Ranks stop watching together.
            monitor.decided = status == decision.KEPT_EARLIER and not (
                has_peers() or earlier.cut_short
            )
            if monitor.first is monitor.own:
                is_kept = status == decision.KEPT_EARLIER
                monitor.status, text = status, f"It keeps its settings, as {status}."
                self._log.save(None, text, is_kept, earlier.record if is_kept else None)
        except Exception as error:
            monitor.keep(f"tuning failed: {type(error).__name__}: {last_line(error)}", True, False)

    def _tune(self, loader: Loader, seen: Window, vote: Vote) -> None:
        monitor, say = self.monitor, self.monitor.announcer.say
        doing = "measuring" if self._options.watch else "tuning"
        doing = "checking the earlier result for" if self._log.earlier.budget else doing
        say(f"{doing} the loader made at {self._log.place}, for at most {vote.budget:g} s")
        if monitor.first is monitor.own:
            monitor.status = "its tuning was interrupted"
        with monitor.handles.hidden():
            place = monitor.device.place
            tuned = decision.tune(loader, monitor.cut_short_at, vote, self._options, place)
        for each in tuned.conclusion.warnings:
            if each.code not in _HANDLED:
                say(f"warning: {each.text}", always=True)
        if tuned.outcome.samples_per_second is not None:
            self._take(loader, seen, vote, tuned)
        elif monitor.first is monitor.own:
            monitor.keep("it could not be measured", is_final=False)
        else:
            monitor.decided = True

    def _take(self, loader: Loader, seen: Window, vote: Vote, tuned: Tuned) -> None:
        monitor, result, own = self.monitor, tuned.outcome, self.monitor.own
        source = "from the cache" if result.cached else f"tuned in {result.seconds:.1f} s"
        picked = own.but(**{name: getattr(result.config, name) for name in IN_PICK})
        kept, status = picked == own, source
        if kept:
            could_vary = len({trial.num_workers for trial in result.trials}) > 1
            is_limited = not could_vary and tuned.conclusion.warnings
            status = (
                "no other number of workers could be tried" if is_limited else "nothing beat them"
            )
            status += f" ({source})"
        # One file and one cache serve all nodes, so they hold what the slowest one needs.
        most = max(tuned.conclusion.workers_by_rank or [picked.num_workers])
        pick = None if kept else decision.as_pick(picked.but(num_workers=most))
        self._log.save(pick, f"{status[0].upper()}{status[1:]}.", True, tuned.record)
        monitor.decided = not (kept and monitor.cut_short_at)  # That may have been a long peek.
        if self._options.watch:
            return self._diagnose(seen, tuned, arguments(picked))
        self._remember(seen, vote, tuned, pick)
        # Each batch compares by `is`.
        known = (each for each in (own, monitor.first) if each == picked)
        monitor.apply(loader, next(known, picked), status)
        monitor.untuned = seen if monitor.first is own else None
        for note in (each for each in result.notes if each in DIFFERENCES):
            monitor.note(note)
        parts = [arguments(picked), f"unchanged, as {status}" if kept else status, *extras(picked)]
        if not kept and (is_stream(loader) or decision.runs_its_own_workers(loader)):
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
            facts: dict[str, Any] = {
                "sample_seconds": tuned.sample_seconds,
                "needs": conclusion.needs,
            }
            facts["own_batches"] = self.monitor.own_epoch and self.monitor.own_epoch[1]
            run = EarlierRun(not pick, budget, wait, bool(self.monitor.cut_short_at), pick)
            run = replace(run, record=tuned.record, **facts)
        self._log.remember(run)

    def _diagnose(self, seen: Window, tuned: Tuned, settings: str) -> None:
        from speedtune.report.formatting import diagnosis_lines, headline

        monitor, result = self.monitor, tuned.outcome
        waiting = f"{seen.wait_seconds / seen.seconds:.0%} of the time is waiting for it"
        monitor.decided, monitor.status = True, f"it was only watched; {waiting}"
        best = "its own" if result.speedup == 1 else settings
        lines = [("Best settings", best), *headline(result), *diagnosis_lines(result)]
        body = "".join(f"\n  {label}: {text}" for label, text in lines)
        monitor.announcer.say(f"{self._log.name}: {waiting}. Nothing is changed.{body}")
