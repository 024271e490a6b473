"""One tuning run, from a checked request to its outcome."""

import os
import signal
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Protocol

from speedtune._compat.contracts import check_contracts
from speedtune.distributed.bench import DistributedBench, Rank, follow, shared_space
from speedtune.distributed.messaging import RankChannel, TuningEnded, has_peers
from speedtune.distributed.synced_step import SyncedStep
from speedtune.errors import SpeedtuneError, Unmeasurable
from speedtune.loading.functions import is_function
from speedtune.machine.fingerprint import fingerprint
from speedtune.machine.limits import own_seat, read_limits
from speedtune.machine.nvml import IDLE_PERCENT
from speedtune.measure.isolation.signals import Terminated, sigterm_unwinds
from speedtune.measure.step.runner import StepRunner
from speedtune.measure.step.snapshot import Snapshot, process_state_kept
from speedtune.notices import warning
from speedtune.records.measurements import Bench, TrialFailed
from speedtune.records.results import Outcome, Trial, read_back
from speedtune.search.runner import Trials, window_seconds
from speedtune.search.space import Space
from speedtune.search.study import Journal
from speedtune.settings import Settings
from speedtune.tuning.function_workload import FunctionWorkload
from speedtune.tuning.loader_workload import LoaderWorkload
from speedtune.tuning.outcome import Workload, conclude
from speedtune.tuning.request import Request
from speedtune.tuning.result_cache import Cache, key


class Progress(Protocol):
    def doing(self, text: str) -> None: ...

    def finished(self, trial: Trial) -> None: ...


class Session:
    """In a process group every rank runs one, and all of them end on the same outcome."""

    def __init__(self, request: Request, progress: Progress, began: float) -> None:
        self.request, self.progress, self.began = request, progress, began
        self.limits, self.machine = read_limits(), fingerprint()
        self._stack = ExitStack()
        self.workload: Workload = (
            FunctionWorkload(request)
            if is_function(request.source)
            else LoaderWorkload(request, self._stack)
        )
        self._workers_by_rank: list[int] | None = None

    @property
    def deadline(self) -> float:
        return self.began + self.request.budget - min(0.5, self.request.budget / 20)

    def run(self) -> Outcome:
        try:
            check_contracts()
            with sigterm_unwinds(), process_state_kept(self.request.device), self._stack:
                outcome = self._with_ranks() if has_peers() else self._tune(None)
        except Unmeasurable as reason:
            outcome = self._unmeasured(reason)
        except Terminated:
            signal.raise_signal(signal.SIGTERM)
            outcome = self._unmeasured(Unmeasurable("SIGTERM ended the tuning."))
        return replace(outcome, seconds=time.perf_counter() - self.began)

    def _outcome(self, settings: Settings, **fields: Any) -> Outcome:
        workload = self.workload
        config, build = workload.config(settings, self.machine), workload.builder(settings)
        return Outcome(config=config, _build=build, **{**fields, "dataset": workload.name})

    def _unmeasured(self, reason: Unmeasurable) -> Outcome:
        baseline, workers = self.request.baseline, self.workload.safe_workers(self.limits.cpus)
        settings = baseline.but(num_workers=0 if reason.workers_fail else workers)
        outcome = "your settings stay" if settings == baseline else "workers were reduced"
        warnings = [
            *self.workload.warnings,
            warning("not-measured", outcome=outcome, reason=reason),
        ]
        return self._outcome(settings, baseline=baseline, warnings=list(dict.fromkeys(warnings)))

    def _with_ranks(self) -> Outcome:
        channel = RankChannel("tune", 2 * self.request.budget)
        own: Any = None
        try:
            self.limits = read_limits(seats=channel.gather(own_seat()))
            self.began = time.perf_counter()  # Waiting for a late rank costs no budget.
            channel.patience += 600  # All are here. One may be in a long first step.
            own = self._tune(channel)
            offer = own.to_dict(), self._workers_by_rank
        except TuningEnded:
            offer = None
        except (SpeedtuneError, Unmeasurable) as error:
            own = offer = error  # type: ignore[assignment]
        except BaseException:
            channel.settle(Unmeasurable("the tuning was cut short."))
            raise
        rank, agreed = channel.settle(offer)
        if isinstance(own, SpeedtuneError) or (rank == channel.rank and isinstance(own, Exception)):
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
            winner = winner.but(num_workers=counts[channel.rank])
        return self._outcome(winner, study=getattr(own, "study", None), **fields)

    def _tune(self, channel: RankChannel | None) -> Outcome:
        request, workload = self.request, self.workload
        snapshot = Snapshot(request.restore if callable(request.step) else [])
        card = self._stack.enter_context(request.device.open_card())
        runner = (SyncedStep if channel else StepRunner)(
            request.step, snapshot, request.device, card
        )
        try:
            bench, space = workload.prepare(runner, self.limits, self.deadline, self.progress.doing)
        except TrialFailed:
            raise Unmeasurable(
                f"reading gave no answer within the budget of {request.budget:g} s. It hangs in a "
                "child process, as on a lock held at fork, or needs a larger budget."
            ) from None
        if (idle := card.idle_percent()) > IDLE_PERCENT:
            workload.warnings.append(warning("gpu-busy", percent=idle))
            bench.traits = replace(bench.traits, gpu_shared=True)
        self._baseline = space.baseline
        if channel and isinstance(runner, SyncedStep):
            runner.channel = channel
            node = f"{own_seat()[0]}/{os.environ.get('GROUP_RANK')}"
            member = Rank(node, self.machine, self.limits, bench.traits, space, workload.warnings)
            members = channel.gather(member, everywhere=False)
            if channel.rank:
                follow(bench, runner)
            bench, space = (
                DistributedBench(bench, runner, members),
                shared_space(members),
            )
            workload.warnings += [text for each in members[1:] for text in each.warnings]
        return self._study(bench, space, snapshot)

    def _study(self, bench: Bench, space: Space, snapshot: Snapshot) -> Outcome:
        request, workload, progress = self.request, self.workload, self.progress
        probe = None
        with suppress(TrialFailed):  # The study meets this failure again, and records it.
            seconds = window_seconds(request.budget) / 2
            probe = bench.probe(space.baseline.batching, seconds, self.deadline)
        space = workload.after_probe(space)

        members = bench.members if isinstance(bench, DistributedBench) else []
        machines = [member.machine for member in members] or [self.machine]
        identity = workload.identity()
        kind = identity and [machines, request.device.place.type, identity]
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
        winner, fields, self._workers_by_rank = conclude(request, workload, trials, self.began)
        fields["warnings"] += [warning("unlisted-state", kind=kind) for kind in snapshot.unlisted]
        outcome = self._outcome(winner, **fields)
        if probe and any(t.phase == "confirm" and not t.failure for t in outcome.trials):
            journal.close(winner)
            if cache and not trials.unsettled:
                met = [need for need in trials.needs(winner) if need.met(bench.limits)]
                saved = {**outcome.to_dict(), "workers_by_rank": self._workers_by_rank}
                cache.write(probe, met, saved)
        return outcome
