"""Times settings on this machine."""

import math
import pickle
import time
from dataclasses import replace

import numpy as np
from torch.utils.data import default_collate

from speedtune.errors import WorkloadError, last_line
from speedtune.loading.build import is_stream
from speedtune.loading.fetching import fetches_singly
from speedtune.machine.limits import Limits
from speedtune.machine.nvml import AVERAGING_SECONDS, Reading
from speedtune.measure.bench import no_workers
from speedtune.measure.bench.batch_timer import BatchLog, BatchTimer
from speedtune.measure.bench.held_samples import protect_held_samples
from speedtune.measure.bench.merge_timings import summarise
from speedtune.measure.bench.no_workers import Stepped
from speedtune.measure.bench.pacer import Pacer
from speedtune.measure.bench.watchdog import WatchedWorkers
from speedtune.measure.bench.with_workers import LoaderRaised, run_with_workers
from speedtune.measure.isolation.processes import ChildProcesses
from speedtune.measure.isolation.read_samples import raise_if_batch_fails
from speedtune.measure.step.runner import StepRunner
from speedtune.measure.survey.sample_picker import Plan, draw
from speedtune.measure.survey.survey import Survey
from speedtune.records.budget import Share
from speedtune.records.measurements import Probe, Run, Traits, TrialFailed
from speedtune.settings import Settings


class LoaderBench:
    """The real `Bench`. A batching is probed before any other run of it."""

    def __init__(self, survey: Survey, traits: Traits, runner: StepRunner, limits: Limits) -> None:
        self.survey, self.traits, self.runner, self.limits = survey, traits, runner, limits
        self.unpinned: str | None = None
        self._probes: dict[Settings, Probe] = {}
        self._slow_seconds = Share.SLOW_BATCH * survey.budget.seconds
        self._pacer = Pacer(survey, runner.step is not None)
        self._has_stepped = False  # From then on, a batching only compares if it is stepped on too.
        self._edits_dataset: bool | None = None  # Whether the collate function does.

    def _plan(self, settings: Settings, expected: float) -> Plan | None:
        if is_stream(self.survey.loader):
            return None
        size = settings.batch_size or self.survey.picker.typical_item_size
        expected += 2 * max(1, settings.num_workers) * size
        samples = 3 * expected + (settings.queue_depth + 8) * size
        return self.survey.picker.plan(settings, int(samples), int(expected))

    def _protect_samples(self, batching: Settings) -> bool:
        """Slow batches need none of this, since hardly any of them is collated."""
        survey, loader = self.survey, self.survey.loader
        is_custom = loader.batch_sampler is not None and loader.collate_fn is not default_collate
        if not is_custom or not fetches_singly(loader.dataset):
            return False
        plan = survey.picker.plan(batching, 1, 1)
        if survey.seen.typical_seconds * len(plan.batches[0]) > self._slow_seconds:
            return False
        edits = survey.reader.call(protect_held_samples, plan.batches[0])
        survey.picker.mark_read(plan.slots[:1])
        survey.picker.may_repeat = not edits
        return edits

    def _window(self, seconds: float) -> float:
        monitor = self.runner.step and self.runner.card.read().utilization_percent is not None
        return max(seconds, min(1.2 * AVERAGING_SECONDS, 3 * seconds)) if monitor else seconds

    def _load(
        self, settings: Settings, seconds: float, rate: float, keep: bool
    ) -> tuple[no_workers.Loaded, Run]:
        """Loads in the child. The run that this returns has no step in it yet."""
        survey, pace = self.survey, self._pacer.pace(settings)
        plan = self._plan(settings, rate * pace.stride * seconds)
        loaded = survey.reader.call(
            no_workers.load, settings, plan.batches if plan else None, pace, seconds, keep
        )
        self.unpinned = self.unpinned or loaded.unpinned
        if loaded.stream_samples and not self.traits.epoch_samples:
            self.traits = replace(self.traits, epoch_samples=loaded.stream_samples)
        sampler_seconds = survey.order.seconds_per_sample * loaded.samples_per_batch
        return loaded, Run(
            settings,
            loaded.samples_per_batch,
            loaded.fetch_seconds,
            np.array([sampler_seconds]),
            loaded.cpu_seconds + sampler_seconds,
            samples_read=loaded.samples_read,
            slow_seconds=loaded.slow_seconds,
            load_cpu_seconds=loaded.cpu_seconds,
            cold=survey.picker.mark_read(plan.slots[: loaded.batches_read] if plan else []),
            estimated=pace.stride > 1,
        )

    def _step(
        self, run: Run, kept: list[bytes], seconds: float, deadline: float, waits: bool
    ) -> Stepped:
        runner, samples = self.runner, self.traits.epoch_samples
        if not kept:
            return Stepped(np.array([runner.given_seconds]), runner.given_cpu_seconds)
        most = math.ceil(samples / run.samples_per_batch) if samples else math.inf
        wait = min(float(run.fetch_seconds.mean()), self._slow_seconds) if waits else 0.0
        pin = waits and run.settings.pin_memory
        with runner.trial():
            stepped = no_workers.step_on(runner, kept, seconds, deadline, most, wait, pin)
        cpu = stepped.cpu_seconds + runner.given_cpu_seconds
        return Stepped(stepped.seconds + runner.given_seconds, cpu, stepped.gpu)

    def _warm_up(self, batching: Settings, first: bytes, deadline: float) -> Stepped:
        """Runs the longest batch where it is known, so that a size that can't fit fails here."""
        batches = [first]
        if longest := self.survey.picker.longest_batch(batching):
            pace = self._pacer.pace(batching)
            if pace.stride > 1:  # It still goes through the loader, which may be a subclass.
                whole = self._pacer.whole(longest, deadline, self._has_stepped)
                pace = replace(pace, whole=whole)
            if not pace.gives_filler:
                batches += self.survey.reader.call(
                    no_workers.load, batching, [longest], pace, 0, True
                ).kept
        self._has_stepped = self.runner.step is not None
        with self.runner.trial():
            for batch in map(pickle.loads, reversed(batches)):
                start, cpu = time.perf_counter(), time.process_time()
                start += self.runner.take(batch)
                self.runner.device.synchronize()
                took, cpu = time.perf_counter() - start, time.process_time() - cpu
                if time.perf_counter() + 2 * took > deadline:
                    break
        return Stepped(np.array([took + self.runner.given_seconds]), cpu)

    def probe(self, batching: Settings, seconds: float, limit: float) -> Probe:
        if batching in self._probes:
            return self._probes[batching]
        runner, began = self.runner, time.perf_counter()
        deadline = began + limit
        if self.survey.picker.needs_longer_order(batching):
            self.survey.picker.follow(self.survey.reader.call(draw, 2 * (batching.batch_size or 1)))
        if self._edits_dataset is None:
            self._edits_dataset = self._protect_samples(batching)
        self._pacer.prepare(batching, deadline, self._has_stepped)
        pace = self._pacer.pace(batching)
        left_out = pace.gives_filler and runner.step is not None
        rate = (20 if batching.batch_indexing else 1) / (self.survey.seen.typical_seconds + 1e-6)
        loaded, run = self._load(batching, seconds, rate, runner.needs_batches and not left_out)
        in_loop = ceiling = self._step(run, [], 0, 0, False)
        warmed = True
        if loaded.kept:
            in_loop = ceiling = self._warm_up(batching, loaded.kept[0], deadline)
            step_seconds = ceiling.seconds[0] - runner.given_seconds
            if warmed := bool(time.perf_counter() + step_seconds < deadline):
                in_loop = ceiling = self._step(run, loaded.kept, seconds, deadline, False)
            if runner.device.accelerated and time.perf_counter() + 2 * step_seconds < deadline:
                in_loop = self._step(run, loaded.kept, self._window(seconds), deadline, True)
        step = float(ceiling.seconds.mean())
        if not runner.step:
            step = step - runner.given_seconds + runner.sleep_seconds
        self._probes[batching] = Probe(
            in_loop.added_to(run),
            loaded.cpu_seconds,
            ceiling.seconds + run.consume_seconds,
            ceiling.cpu_seconds,
            loaded.batch_bytes,
            loaded.shared_bytes,
            loaded.tensors,
            time.perf_counter() - began,
            pace.stride,
            0.0 if left_out or (runner.step and step > self._slow_seconds) else step,
            warmed,
            not pace.gives_filler,
            left_out,
            self.survey.picker.short_token_batch(batching) if self.survey.loader.drop_last else 0,
        )
        return self._probes[batching]

    def run(self, settings: Settings, seconds: float, rate: float, limit: float) -> Run:
        probe, runner = self._probes[settings.batching], self.runner
        deadline = time.perf_counter() + limit
        step_too_slow = runner.step is not None and not probe.trial_step_seconds
        if settings.num_workers:
            return self._with_workers(settings, step_too_slow, seconds, rate, deadline)
        if self._edits_dataset and self.survey.own.num_workers:
            reason = "collate_fn edits the dataset's own samples, so the next epoch would differ"
            raise TrialFailed("workers", reason)
        keep = runner.needs_batches and not step_too_slow
        share = float(probe.run.fetch_seconds.mean())
        share = max(0.3, share / (share + probe.trial_step_seconds)) if keep else 1.0
        alone = probe.run.samples_per_batch / probe.run.fetch_seconds.mean()
        loaded, run = self._load(settings, seconds * share, alone * settings.fetch_threads, keep)
        if step_too_slow:
            known = probe.run.consume_seconds - run.consume_seconds
            return Stepped(known, probe.step_cpu_seconds).added_to(run)
        accelerated = runner.device.accelerated
        seconds = self._window(seconds) if accelerated else seconds * max(0.3, 1 - share)
        return self._step(run, loaded.kept, seconds, deadline, accelerated).added_to(run)

    def _with_workers(
        self, settings: Settings, step_too_slow: bool, seconds: float, rate: float, deadline: float
    ) -> Run:
        probe = self._probes[settings.batching]
        survey, runner, pace = self.survey, self.runner, self._pacer.pace(settings)
        seconds, size = self._window(seconds), probe.run.samples_per_batch
        step = float(probe.step_seconds.mean())
        sped_up = max(pace.stride, step / max(probe.trial_step_seconds, 1e-3))
        plan = self._plan(settings, min(rate * sped_up, size / 2e-5) * seconds)
        log = BatchLog(settings.num_workers)
        start = self.traits.worker_start_seconds + self.traits.first_read_seconds
        batch = float(probe.run.fetch_seconds.mean()) / pace.stride
        crowding = max(1.0, settings.num_workers / self.limits.cpus)
        patience = max(survey.budget.seconds / 8, 2.0, 3 * crowding * (start + batch))
        patience += 3 * max([*survey.seen.seconds, *probe.run.slow_seconds])
        if settings.num_workers <= survey.own.num_workers:  # These have worked for the user.
            patience = max(patience, survey.budget.seconds / 2)
        real = runner.step is not None and not step_too_slow
        batches = plan.batches if plan else None
        loader = no_workers.trial_loader(survey.loader, settings, batches, pace.gives_filler)
        prepare = BatchTimer(log, pace).install
        try:
            with (
                ChildProcesses(survey.method, survey.inherited, prepare, deadline) as processes,
                runner.trial(),
            ):
                running = WatchedWorkers(loader, processes, log, deadline, patience)
                take = runner.take if real else runner.stand_in
                trace = run_with_workers(running, runner, take, seconds)
        except LoaderRaised as error:
            if plan is None and "in DataLoader worker process" in str(error):
                raise WorkloadError(f"The stream raised an error:\n{error}") from None
            reach = 0 if settings.in_order else settings.num_workers
            near = slice(max(0, error.batch - reach), error.batch + reach + 1)
            survey.reader.call(raise_if_batch_fails, plan.batches[near] if plan else [])
            reason = f"it raised where one reader does not ({last_line(error)})"
            raise TrialFailed("workers", reason) from None

        run = summarise(settings, trace, log)
        added = np.array([survey.order.seconds_per_sample * size])
        if step_too_slow:
            added = probe.step_seconds.mean(keepdims=True)
        elif not real:
            added += runner.given_seconds - runner.sleep_seconds
        workers = settings.num_workers
        slots = plan.slots if plan else []
        read = [s for at, s in enumerate(slots) if at // workers < trace.counts[at % workers]]
        cpu = probe.step_cpu_seconds if step_too_slow else runner.given_cpu_seconds
        run = Stepped(added, cpu, Reading() if step_too_slow else run.gpu).added_to(run)
        estimated = pace.stride > 1 or step_too_slow or runner.given_seconds > 0
        return replace(run, cold=survey.picker.mark_read(read), estimated=estimated)
