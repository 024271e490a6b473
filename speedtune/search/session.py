"""One tuning run, from a checked request to its outcome."""

import os
import signal
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Protocol

from speedtune.errors import SpeedtuneError
from speedtune.loading.functions import is_function
from speedtune.loading.settings import Settings
from speedtune.machine.fingerprint import fingerprint
from speedtune.machine.limits import own_seat, read_limits
from speedtune.machine.nvml import IDLE_PERCENT, Card
from speedtune.measure.consumer import Consumer, device_uuid
from speedtune.measure.lockstep import Lockstep
from speedtune.measure.records import Bench, TrialFailed, Unmeasurable
from speedtune.measure.signals import Terminated, sigterm_unwinds
from speedtune.measure.state import Snapshot, process_state_kept
from speedtune.measure.team import Settled, Team, has_peers
from speedtune.notices import warning
from speedtune.search import ranks
from speedtune.search.cache import Cache, key
from speedtune.search.conclusion import Subject, conclude
from speedtune.search.function_subject import FunctionSubject
from speedtune.search.journal import Journal
from speedtune.search.request import Request
from speedtune.search.result import Outcome, Trial, read_back
from speedtune.search.space import Space
from speedtune.search.subject import LoaderSubject
from speedtune.search.trials import Trials, window_seconds


class Progress(Protocol):
    def doing(self, text: str) -> None: ...

    def finished(self, trial: Trial) -> None: ...


class Session:
    """In a process group every rank runs one, and all of them end on the same outcome."""

    def __init__(self, request: Request, progress: Progress, began: float) -> None:
        self.request, self.progress, self.began = request, progress, began
        self.limits, self.machine = read_limits(), fingerprint()
        self._stack = ExitStack()
        self.subject: Subject = (
            FunctionSubject(request)
            if is_function(request.source)
            else LoaderSubject(request, self._stack)
        )
        self._workers_by_rank: list[int] | None = None

    @property
    def deadline(self) -> float:
        return self.began + self.request.budget - min(0.5, self.request.budget / 20)

    def run(self) -> Outcome:
        try:
            with sigterm_unwinds(), process_state_kept(self.request.device), self._stack:
                outcome = self._with_ranks() if has_peers() else self._tune(None)
        except Unmeasurable as reason:
            outcome = self._unmeasured(reason)
        except Terminated:
            signal.raise_signal(signal.SIGTERM)
            outcome = self._unmeasured(Unmeasurable("SIGTERM ended the tuning."))
        return replace(outcome, seconds=time.perf_counter() - self.began)

    def _outcome(self, settings: Settings, **fields: Any) -> Outcome:
        subject = self.subject
        config, build = subject.config(settings, self.machine), subject.builder(settings)
        return Outcome(config=config, _build=build, **{**fields, "dataset": subject.name})

    def _unmeasured(self, reason: Unmeasurable) -> Outcome:
        baseline, workers = self.request.baseline, self.subject.safe_workers(self.limits.cpus)
        settings = baseline.but(num_workers=0 if reason.workers_fail else workers)
        outcome = "your settings stay" if settings == baseline else "workers were reduced"
        warnings = [*self.subject.warnings, warning("not-measured", outcome=outcome, reason=reason)]
        return self._outcome(settings, baseline=baseline, warnings=list(dict.fromkeys(warnings)))

    def _with_ranks(self) -> Outcome:
        team = Team("tune", 2 * self.request.budget)
        own: Any = None
        try:
            self.limits = read_limits(seats=team.gather(own_seat()))
            self.began = time.perf_counter()  # Waiting for a late rank costs no budget.
            team.patience += 600  # All are here. One may be in a long first step.
            own = self._tune(team)
            offer = own.to_dict(), self._workers_by_rank
        except Settled:
            offer = None
        except (SpeedtuneError, Unmeasurable) as error:
            own = offer = error  # type: ignore[assignment]
        except BaseException:
            team.settle(Unmeasurable("the tuning was cut short."))
            raise
        rank, agreed = team.settle(offer)
        if isinstance(own, SpeedtuneError) or (rank == team.rank and isinstance(own, Exception)):
            raise own
        if isinstance(agreed, Unmeasurable):
            raise Unmeasurable(f"on rank {rank}, {agreed}")
        if isinstance(agreed, SpeedtuneError):
            raise type(agreed)(f"On rank {rank}: {agreed}")
        saved, counts = agreed
        winner, fields = read_back(saved)
        if winner == fields["baseline"]:
            winner = self._baseline  # Its worker count may be this rank's own.
        elif counts:
            winner = winner.but(num_workers=counts[team.rank])
        return self._outcome(winner, study=getattr(own, "study", None), **fields)

    def _tune(self, team: Team | None) -> Outcome:
        request, subject = self.request, self.subject
        snapshot = Snapshot(request.restore if callable(request.step) else [])
        card = self._stack.enter_context(Card.open(device_uuid(request.device)))
        consumer = (Lockstep if team else Consumer)(request.step, snapshot, request.device, card)
        try:
            bench, space = subject.prepare(
                consumer, self.limits, self.deadline, self.progress.doing
            )
        except TrialFailed:
            raise Unmeasurable(
                f"reading gave no answer within the budget of {request.budget:g} s. It hangs in a "
                "child process, as on a lock held at fork, or needs a larger budget."
            ) from None
        if (idle := card.idle_percent()) > IDLE_PERCENT:
            subject.warnings.append(warning("gpu-busy", percent=idle))
            bench.traits = replace(bench.traits, gpu_shared=True)
        self._baseline = space.baseline
        if team and isinstance(consumer, Lockstep):
            consumer.team = team
            node = f"{own_seat()[0]}/{os.environ.get('GROUP_RANK')}"
            member = ranks.Member(
                node, self.machine, self.limits, bench.traits, space, subject.warnings
            )
            members = team.gather(member, everywhere=False)
            if team.rank:
                ranks.follow(bench, consumer)
            bench, space = ranks.TeamBench(bench, consumer, members), ranks.shared_space(members)
            subject.warnings += [text for each in members[1:] for text in each.warnings]
        return self._study(bench, space, snapshot)

    def _study(self, bench: Bench, space: Space, snapshot: Snapshot) -> Outcome:
        request, subject, progress = self.request, self.subject, self.progress
        probe = None
        with suppress(TrialFailed):  # The study meets this failure again, and records it.
            seconds = window_seconds(request.budget) / 2
            probe = bench.probe(space.baseline.batching, seconds, self.deadline)
        space = subject.after_probe(space)

        members = bench.members if isinstance(bench, ranks.TeamBench) else []
        machines = [member.machine for member in members] or [self.machine]
        identity = subject.identity()
        kind = identity and [machines, request.device.type, identity]
        cache = Cache(key(kind, request, space, bench.limits)) if kind and request.cache else None
        if cache and probe and (saved := cache.read(probe, bench.limits)):
            with suppress(KeyError, TypeError):
                winner, fields = read_back(saved)
                self._workers_by_rank = fields.pop("workers_by_rank")
                return self._outcome(winner, **{**fields, "cached": True})

        journal = Journal(space, request.storage, about={"machine": self.machine}, kind=kind)
        trials = Trials(
            bench, space, journal, request.budget, self.deadline, progress.doing, progress.finished
        )
        winner, fields, self._workers_by_rank = conclude(request, subject, trials, self.began)
        fields["warnings"] += [warning("unlisted-state", kind=kind) for kind in snapshot.unlisted]
        outcome = self._outcome(winner, **fields)
        if probe and any(t.phase == "confirm" and not t.failure for t in outcome.trials):
            journal.close(winner)
            if cache and not trials.unsettled:
                met = [need for need in trials.needs(winner) if need.met(bench.limits)]
                saved = {**outcome.to_dict(), "workers_by_rank": self._workers_by_rank}
                cache.write(probe, met, saved)
        return outcome
