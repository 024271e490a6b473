"""Times settings on this machine."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from torch.utils.data import default_collate

from speedtune.errors import WorkloadError
from speedtune.loading.fetching import fetches_singly
from speedtune.machine.limits import Limits
from speedtune.machine.neighbours import Neighbours
from speedtune.machine.nvml import Reading
from speedtune.measure.bench import no_workers
from speedtune.measure.bench.held_samples import protect_held_samples
from speedtune.measure.bench.merge_timings import SteadyBatches
from speedtune.measure.bench.pacer import Pacer
from speedtune.measure.bench.step_bench import NO_STEP, StepBench
from speedtune.measure.bench.timed_steps import Stepped
from speedtune.measure.bench.trial_cache import TrialCache, load_in_child
from speedtune.measure.bench.trial_plan import for_an_epoch, plan_trial
from speedtune.measure.bench.worker_bench import WorkerBench, raised_in_parallel
from speedtune.measure.step.compiling import TimeLimit
from speedtune.measure.step.runner import StepRunner
from speedtune.measure.survey.sample_picker import spread
from speedtune.measure.survey.survey import Survey
from speedtune.records.budget import Share
from speedtune.records.measurements import Probe, Run, ThreadCosts, Traits, TrialFailed
from speedtune.settings import Settings

_ENDING_SECONDS = 0.012  # Of CPU time, for a worker to exit.


class LoaderBench:
    """The real `Bench`. A batching is probed before any other run of it."""

    def __init__(
        self,
        survey: Survey,
        traits: Traits,
        runner: StepRunner,
        limits: Limits,
        neighbours: Neighbours,
        may_pin: bool,
    ) -> None:
        self._neighbours = neighbours
        self.survey = survey
        self.traits = traits
        self.runner = runner
        self.limits = limits
        self.unpinned: str | None = None  # A class in the batches that pinning skips.
        self.pinning_shows: str | None = None  # How it could change the training.
        self.threads: ThreadCosts | None = None  # From the first probe.
        self.steps = StepBench(runner, survey, traits.epoch_samples, neighbours)
        self._may_pin = may_pin
        self._probes: dict[Settings, Probe] = {}
        self._slow_seconds = Share.SLOW_BATCH * survey.budget.seconds
        self._pacer = Pacer(survey, runner.step is not None)
        self._workers = WorkerBench(
            survey, runner, self.steps, self._pacer, neighbours, limits.cpus
        )
        self._edits_dataset: bool | None = None  # Whether the collate function does.

    def _protect_samples(self, batching: Settings) -> bool:
        """Slow batches need none of this, since hardly any of them is collated."""
        survey = self.survey
        loader = self.survey.loader
        is_custom = loader.batch_sampler is not None and loader.collate_fn is not default_collate
        if not is_custom or not fetches_singly(loader.dataset):
            return False
        plan = survey.picker.plan(batching, 1, 1)
        if survey.sample_seconds * len(plan.batches[0]) > self._slow_seconds:
            return False
        edits = survey.reader.call(protect_held_samples, plan.batches[0])
        survey.picker.mark_read(plan.slots[:1])
        survey.picker.may_repeat = not edits
        return edits

    def _guessed_rate(self, batching: Settings) -> float:
        return (20 if batching.batch_indexing else 1) / (self.survey.seen.typical_seconds + 1e-6)

    def load_alone(self, batching: Settings, seconds: float, cache: TrialCache) -> Run:
        return self._load(batching, seconds, self._guessed_rate(batching), False, cache)[1]

    def _load(
        self,
        settings: Settings,
        seconds: float,
        rate: float,
        keep: bool,
        cache: TrialCache | None = None,
        load: Callable[..., no_workers.Loaded] = no_workers.load,
    ) -> tuple[no_workers.Loaded, Run]:
        """Loads in the child. The run that this returns has no step in it yet."""
        survey = self.survey
        pace = self._pacer.pace(settings)
        plan = plan_trial(survey, settings, rate * pace.stride * seconds, cache)
        errors = len(survey.passed_errors)
        with self._neighbours.watch(survey.reader.pid) as crowding:
            arguments = settings, plan.batches if plan else None, pace, seconds, keep
            if cache and plan:
                loaded = survey.reader.call(load_in_child, bool(cache.filled), *arguments)
                cache.note_read(plan, [*range(loaded.batches_read)])
            else:
                loaded = survey.reader.call(load, *arguments)
        if plan and self.traits.warms_up and len(survey.passed_errors) > errors:
            survey.picker.mark_read(plan.slots[: loaded.batches_read])  # By the first try.
        if loaded.on_device:
            raise survey.on_device("a batch")
        self.unpinned = self.unpinned or loaded.unpinned
        self.pinning_shows = self.pinning_shows or loaded.pinning_shows
        if loaded.stream_samples and not self.traits.epoch_samples:
            self.traits = replace(self.traits, epoch_samples=loaded.stream_samples)
            self.steps.epoch_samples = loaded.stream_samples
        sampler_seconds = survey.order.seconds_per_sample * loaded.samples_per_batch
        cpu = float(loaded.cpu_seconds.mean())
        run = Run(
            settings=settings,
            samples_per_batch=loaded.samples_per_batch,
            fetch_seconds=loaded.fetch_seconds,
            consume_seconds=np.array([sampler_seconds]),
            cpu_seconds=cpu + sampler_seconds,
            samples_read=loaded.samples_read,
            slow_seconds=loaded.slow_seconds,
            load_cpu_seconds=cpu,
            cold=survey.picker.mark_read(plan.slots[: loaded.batches_read] if plan else []),
            estimated=pace.stride > 1,
        )
        numbers = np.arange(loaded.batches_read)[-len(loaded.fetch_seconds) :]
        steady = SteadyBatches(numbers, loaded.cpu_seconds, loaded.queued_seconds)
        probe = self._probes.get(settings.batching)
        cpus = self.limits.cpus
        return loaded, for_an_epoch(survey, run, steady, plan, crowding.taken, probe, cpus)

    def _load_in_threads(
        self, settings: Settings, seconds: float, rate: float, keep: bool
    ) -> tuple[no_workers.Loaded, Run]:
        """The threads may be what raises an error, so it counts against them."""
        reader = self.survey.reader
        retries = self.survey.reader.retries
        try:
            reader.retries = False
            return self._load(settings, seconds, rate, keep)
        except WorkloadError as error:
            if re.search("raised an error at index|^Collating", str(error)):  # Read alone, too.
                raise
            raise raised_in_parallel(error) from None
        finally:
            reader.retries = retries

    def _thread_costs(self, batching: Settings, seconds: float, rate: float) -> ThreadCosts | None:
        """None if the busy threads are torch's, of which a worker has one, or beyond any limit."""

        def look(limit: int | None) -> no_workers.Loaded:
            load = partial(no_workers.load_as_worker, limit=limit)
            return self._load(batching, seconds, rate, False, load=load)[0]

        many = look(None)
        if not many.other_threads:
            return None
        one = look(1)
        if one.other_threads > many.other_threads / 2:
            return None
        cpu = float(one.cpu_seconds.mean()) / one.samples_per_batch
        return ThreadCosts(many.other_threads, cpu)

    def _batches(self, batching: Settings, kept: list[bytes], rate: float) -> Iterator[bytes]:
        """For the warm-up. Each new shape may compile again, so it loads more where they vary."""
        yield from kept[:1]
        yield from kept[1:] if len(kept) < 3 else (kept[at] for at in spread([*map(len, kept)]))
        while self.runner.compiling.count and self._pacer.pace(batching).stride == 1:
            yield from self._load(batching, 0, rate, True)[0].kept
        yield from itertools.cycle(kept)

    def _longest(self, batching: Settings, deadline: float) -> list[bytes]:
        """The longest batch where it is known, so that a size that can't fit fails in its probe."""
        if not (longest := self.survey.picker.longest_batch(batching)):
            return []
        pace = self._pacer.pace(batching)
        if pace.stride > 1:  # It still goes through the loader, which may be a subclass.
            pace = replace(pace, whole=self._pacer.whole(longest, deadline, self.steps.has_stepped))
        if pace.gives_filler:
            return []
        return self.survey.reader.call(no_workers.load, batching, [longest], pace, 0, True).kept

    def probe(self, batching: Settings, seconds: float, limit: float) -> Probe:
        if batching in self._probes:
            return self._probes[batching]
        runner = self.runner
        left = TimeLimit(limit, self.runner.compiling)
        if self.survey.picker.needs_longer_order(batching):
            self.survey.draw_longer_order(2 * (batching.batch_size or 1))
        if self._edits_dataset is None:
            self._edits_dataset = self._protect_samples(batching)
        self._pacer.prepare(batching, left.deadline, self.steps.has_stepped)
        pace = self._pacer.pace(batching)
        left_out = pace.gives_filler and runner.step is not None
        rate = self._guessed_rate(batching)
        loaded, run = self._load(batching, seconds, rate, runner.needs_batches and not left_out)
        self.survey.refuse_if_device_started()
        if loaded.other_threads and not self._probes:
            self.threads = self._thread_costs(batching, seconds / 2, rate)
        steps = self.steps
        costs = NO_STEP
        if loaded.kept:
            longest = self._longest(batching, left.deadline)
            more = self._batches(batching, loaded.kept, rate)
            may_pin = self._may_pin and not self.unpinned
            costs = steps.probe(run, loaded.kept, longest, more, seconds, left, may_pin)
        in_loop = steps.with_given(costs.in_loop, float(run.fetch_seconds.mean()))
        ceiling = steps.with_given(costs.ceiling)
        step = float(costs.ceiling.seconds.mean()) + runner.sleep_seconds + 1e-9
        step_too_slow = runner.step is not None and step > self._slow_seconds
        pinned_step_seconds = None
        if costs.pinned:
            pinned_step_seconds = steps.with_given(costs.pinned).seconds + run.consume_seconds
        dropped_samples = 0
        if self.survey.loader.drop_last:
            dropped_samples = self.survey.picker.short_token_batch(batching)
        self._probes[batching] = Probe(
            run=in_loop.added_to(run),
            load_cpu_seconds=run.load_cpu_seconds,
            step_seconds=ceiling.seconds + run.consume_seconds,
            step_cpu_seconds=ceiling.cpu_seconds,
            batch_bytes=loaded.batch_bytes,
            shared_bytes=loaded.shared_bytes,
            tensors=loaded.tensors,
            seconds=limit - left.left,
            stride=pace.stride,
            trial_step_seconds=0.0 if left_out or step_too_slow else step,
            warmed=costs.warmed,
            whole_batch=not pace.gives_filler,
            step_left_out=left_out,
            dropped_samples=dropped_samples,
            pinned_step_seconds=pinned_step_seconds,
            pinned_bytes=loaded.pinned_bytes if runner.device.can_pin and not self.unpinned else 0,
            queued_seconds=ceiling.queued_seconds,
            threads=self.threads,
        )
        return self._probes[batching]

    def run(
        self,
        settings: Settings,
        seconds: float,
        rate: float,
        limit: float,
        cache: TrialCache | None = None,
    ) -> Run:
        probe = self._probes[settings.batching]
        runner = self.runner
        left = TimeLimit(limit, runner.compiling)
        step_too_slow = runner.step is not None and not probe.trial_step_seconds
        if settings.num_workers:
            arguments = probe, self.traits, settings, step_too_slow, seconds, rate, cache
            trial = partial(self._workers.run, *arguments)
            cpus = self.limits.cpus * max(0.2, 1 - probe.run.crowding)
            ending = _ENDING_SECONDS * settings.num_workers / cpus
            return runner.compiling.run_clear(lambda: trial(left.deadline - ending))
        if self._edits_dataset and self.survey.own.num_workers:
            reason = "collate_fn edits the dataset's own samples, so the next epoch would differ"
            raise TrialFailed("workers", reason)
        keep = runner.needs_batches and not step_too_slow
        share = float(probe.run.fetch_seconds.mean())
        share = max(0.3, share / (share + probe.trial_step_seconds)) if keep else 1.0
        alone = probe.run.samples_per_batch / probe.run.fetch_seconds.mean()
        rate = alone * settings.fetch_threads
        if settings.fetch_threads > 1:
            loaded, run = self._load_in_threads(settings, seconds * share, rate, keep)
        else:
            loaded, run = self._load(settings, seconds * share, rate, keep, cache)
        load = float(run.fetch_seconds.mean())
        if step_too_slow:
            known = probe.step_seconds - run.consume_seconds
            stepped = Stepped(known, probe.step_cpu_seconds, Reading(), probe.queued_seconds)
            return stepped.less_overlap(load).added_to(run)
        overlaps = runner.step and runner.device.active
        seconds = self.steps.window(seconds) if overlaps else seconds * max(0.3, 1 - share)
        stepped = (
            self.steps.in_loop(run, loaded.kept, seconds, left) if loaded.kept else NO_STEP.in_loop
        )
        return self.steps.with_given(stepped, load).added_to(run)
