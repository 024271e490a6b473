"""Times one setting that has workers."""

from dataclasses import replace

import numpy as np

from speedtune._compat import torchdata
from speedtune.engine.workers.worker import WorkerSetup
from speedtune.errors import WorkloadError, last_line
from speedtune.isolation.processes import ChildProcesses
from speedtune.isolation.read_samples import raise_if_batch_fails
from speedtune.machine.neighbours import Neighbours
from speedtune.machine.nvml import Reading
from speedtune.measure.bench import no_workers
from speedtune.measure.bench.batch_timer import BatchLog, BatchTimer
from speedtune.measure.bench.idle_cores import with_idle_caller
from speedtune.measure.bench.merge_timings import summarise
from speedtune.measure.bench.pacer import Pacer
from speedtune.measure.bench.step_bench import StepBench
from speedtune.measure.bench.timed_steps import Stepped
from speedtune.measure.bench.trial_cache import TrialCache
from speedtune.measure.bench.trial_plan import for_an_epoch, plan_trial
from speedtune.measure.bench.watchdog import WatchedWorkers
from speedtune.measure.bench.with_workers import LoaderRaised, run_with_workers
from speedtune.measure.step.runner import StepRunner
from speedtune.measure.survey.survey import Survey
from speedtune.records.measurements import Probe, Run, Traits, TrialFailed
from speedtune.settings import Settings


def raised_in_parallel(error: Exception) -> TrialFailed:
    return TrialFailed("error", f"it raised where one reader does not ({last_line(error)})")


class WorkerBench:
    def __init__(
        self,
        survey: Survey,
        runner: StepRunner,
        steps: StepBench,
        pacer: Pacer,
        neighbours: Neighbours,
        cpus: float,
    ) -> None:
        self._survey, self._runner, self._steps, self._pacer = survey, runner, steps, pacer
        self._neighbours, self._cpus, self._stream_has_raised = neighbours, cpus, False

    def _setup(self, settings: Settings) -> WorkerSetup:
        """As the engine will have it. Its checks cost time only beside the baseline's workers."""
        survey = self._survey
        has_other_count = settings.num_workers != survey.own.num_workers
        is_on_engine = survey.use.is_corrected and has_other_count and settings.in_order
        return WorkerSetup(
            reuse_buffers=settings.reuse_buffers,
            native_threads=settings.native_threads,
            fuse_transforms=settings.fuse_transforms,
            reseeds_transforms=not survey.use.had_workers,
            reports=is_on_engine,
            watches_writes=is_on_engine and not survey.own.num_workers,
        )

    def run(
        self,
        probe: Probe,
        traits: Traits,
        settings: Settings,
        step_too_slow: bool,
        seconds: float,
        rate: float,
        cache: TrialCache | None,
        deadline: float,
    ) -> Run:
        survey, runner, pace = self._survey, self._runner, self._pacer.pace(settings)
        seconds, size = self._steps.window(seconds), probe.run.samples_per_batch
        step = float(probe.ceiling_seconds(settings).mean())
        sped_up = max(pace.stride, step / max(probe.trial_step_seconds, 1e-3))
        plan = plan_trial(survey, settings, min(rate * sped_up, size / 2e-5) * seconds, cache)
        log = BatchLog(settings.num_workers)
        start = traits.worker_start_seconds + traits.first_read_seconds
        batch = float(probe.run.fetch_seconds.mean()) / pace.stride
        batch *= max((each.fetch_factor for each in probe.run.stretches), default=1.0)
        sharing = max(1.0, settings.num_workers / self._cpus)
        patience = max(survey.budget.seconds / 8, 2.0, 3 * sharing * (start + batch))
        patience += 3 * max([*survey.seen.seconds, *probe.run.slow_seconds])
        if settings.num_workers <= survey.own.num_workers:  # These have worked for the user.
            patience = max(patience, survey.budget.seconds / 2)
        real = runner.step is not None and not step_too_slow
        batches = plan.batches if plan else None
        tried = settings.but(pin_memory=settings.pin_memory and runner.device.pins)
        base = cache.loader if cache else survey.loader
        setup = self._setup(settings)
        # Where the engine hands out the tasks, torchdata's iterator never sees the workers.
        is_plain = pace.gives_filler or (setup.reports and torchdata.is_stateful(base))
        loader = no_workers.trial_loader(base, tried, batches, is_plain)
        prepare = BatchTimer(log, pace).install_in_worker
        try:
            with (
                self._neighbours.watch(deadline=deadline) as crowding,
                ChildProcesses(
                    survey.method,
                    survey.inherited,
                    prepare,
                    deadline,
                    runs_script=survey.runs_script,
                    guard=survey.guard,
                ) as processes,
                runner.trial(),
            ):
                running = WatchedWorkers(loader, setup, processes, log, deadline, patience)
                take = runner.take if real else runner.stand_in
                trace = run_with_workers(running, runner, take, seconds, step if real else 0.0)
        except LoaderRaised as error:
            survey.guard.raise_if_stopped(str(error))
            if plan is None and "in DataLoader worker process" in str(error):
                if not self._stream_has_raised:
                    self._stream_has_raised = True
                    raise TrialFailed("error", f"the stream raised {last_line(error)}") from None
                raise WorkloadError(f"The stream raised an error:\n{error}") from None
            reach = 0 if settings.in_order else settings.num_workers
            near = slice(max(0, error.batch - reach), error.batch + reach + 1)
            survey.reader.call(raise_if_batch_fails, plan.batches[near] if plan else [])
            raise raised_in_parallel(error) from None

        run, steady = summarise(settings, trace, log, not survey.picker.uneven_costs(settings))
        if crowding.taken:
            in_step = (step, probe.step_cpu_seconds) if real else (runner.sleep_seconds, 0.0)
            run = with_idle_caller(run, float(steady.cpu_seconds.mean()), *in_step)
        run = for_an_epoch(survey, run, steady, plan, crowding.taken, probe, self._cpus)
        added = np.array([survey.order.seconds_per_sample * size])
        if step_too_slow:
            added = np.array([step])
        elif not real:
            added += runner.given_seconds - runner.sleep_seconds
        workers = settings.num_workers
        slots = plan.slots if plan else []
        done = [at for at in range(len(slots)) if at // workers < trace.counts[at % workers]]
        read = [slots[at] for at in done]
        if cache and plan:
            cache.note_read(plan, done)
        cpu = probe.step_cpu_seconds if step_too_slow else runner.given_cpu_seconds
        run = Stepped(added, cpu, Reading() if step_too_slow else run.gpu).added_to(run)
        estimated = (
            crowding.taken > 0 or pace.stride > 1 or step_too_slow or runner.given_seconds > 0
        )
        return replace(run, cold=survey.picker.mark_read(read), estimated=estimated)
