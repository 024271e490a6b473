"""Runs a generated program plain and tuned, and judges the difference."""

import contextlib
import gc
import io
import random
import sys
import time
import warnings
from dataclasses import asdict, replace
from unittest import mock

import programs
from programs import DRAWING, PERMUTATIONS, STREAMS
from simulator import SimulatedBench, World

import speedtune
from speedtune.machine.environment import Environment
from speedtune.machine.limits import Limits
from speedtune.notices import DRAWS_DIFFER, ORDER_DIFFERS
from speedtune.script import decision
from speedtune.script.hooks import Hooks
from speedtune.tuning import session
from speedtune.tuning.request import parse

SAMPLE_SECONDS = 0.002


class Simulated(SimulatedBench):
    """It also takes loaders whose batch sampler sets the batch size."""

    def probe(self, batching, *times):
        probe = super().probe(batching.but(batch_size=programs.BATCH), *times)
        return replace(probe, run=replace(probe.run, settings=batching))

    def run(self, settings, *times):
        run = super().run(settings.but(batch_size=programs.BATCH), *times)
        return replace(run, settings=settings)


class Tuner:
    """Tunes, and is the clock of `speedtune run`. That runs fast at first, so that a program of a
    second seems worth tuning. If it stays fast, starting workers seems to cost too much."""

    def __init__(self, seed, real_trials):
        self._rng, self._real = random.Random(seed), real_trials
        self._now, self._read_at, self._rate = 0.0, time.perf_counter(), 50
        self._later_rate = 50 if self._rng.random() < 0.1 else 1
        self._stock, self._result = decision.tune, None
        self.seconds, self.workers = 0.0, None

    def __call__(self):
        now = time.perf_counter()
        self._now, self._read_at = self._now + self._rate * (now - self._read_at), now
        return self._now

    @contextlib.contextmanager
    def _tuning(self):
        """Gives the environment, and the budget."""
        wait = self._rng.choice([0.0015, 0.0025, 0.0035, 0.005])
        bench = Simulated(World(4, 2000, wait=wait, step=0.001), 0, Limits(4, 2**33))

        class Workload(session.LoaderWorkload):
            def prepare(self, *given):
                real, space = super().prepare(*given)
                real.probe(space.baseline.batching, 0.01, 10)
                return bench, space.but(num_workers=tuple(n for n in space["num_workers"] if n < 9))

            def look_closer(self, history, winner, seconds):
                return super().look_closer(history, winner, 0)

        start = time.perf_counter()
        if self._real:
            yield Environment(), 5
        else:
            with mock.patch.object(session, "LoaderWorkload", Workload):
                yield Environment(bench.clock, lambda: bench.limits), 4
        self.seconds += time.perf_counter() - start
        self()
        self._rate = self._later_rate

    def in_script(self, loader, batches, vote, options, device):
        with self._tuning() as (environment, budget):
            step = replace(vote.step, seconds=SAMPLE_SECONDS, cpu_seconds=0.0)
            vote = replace(vote, budget=budget, step=step)
            options = replace(options, environment=environment)
            tuned = self._stock(loader, batches, vote, options, device)
        self.workers = self.workers or tuned[0].config.num_workers
        return tuned

    def auto(self, loader, step):
        if self._result is None:
            with self._tuning() as (environment, budget):
                arguments = {"step": step, "restore": [], "budget": budget, "cache": False}
                self._result = session.Session(parse(loader, arguments, environment), False).run()[
                    0
                ]
            self.workers = self._result.config.num_workers
            for kind, texts in (("warning", self._result.warnings), ("note", self._result.notes)):
                print(*(f"{kind}: {text}" for text in texts), sep="\n", file=sys.stderr)
        return self._result.loader()


def _timed(*arguments):
    start = time.perf_counter()
    trace = programs.train(*arguments)
    return trace, time.perf_counter() - start


def _tuned(program, tuner, seconds):
    if program.entry == "auto":
        return _timed(program, seconds, tuner.auto)
    hooks = Hooks(cache=False, environment=Environment(tuner))
    with mock.patch.object(decision, "tune", tuner.in_script):
        hooks.install()
        try:
            return _timed(program, seconds)
        finally:
            hooks.uninstall()


def _column(trace, column):
    return [[sample[column] for batch in epoch for sample in batch] for epoch in trace.epochs]


def _scales(trace):
    return [[{scale for _, scale, _ in batch} for batch in epoch] for epoch in trace.epochs]


def _repeats(trace):
    draws = [draw for epoch in _column(trace, 2) for draw in epoch if draw]
    return len(draws) - len(set(draws))


def judge(program, plain, tuned, said):
    """One of the three promised outcomes (same, told or kept), or else what went wrong."""
    notes = [said.count(note) for note in (DRAWS_DIFFER, ORDER_DIFFERS)]
    lines = [line for line in said.splitlines() if "warning:" in line]
    warned = [line for line in lines if "[short-budget]" not in line]
    is_stream = program.dataset in STREAMS
    reads_ahead = program.entry == "auto" and program.sampler not in PERMUTATIONS
    is_clean = program.dataset == "rows" and program.sampler in (*PERMUTATIONS, "weighted", "eager")
    if "tuning failed" in said:
        return "violation: tuning failed"
    if max(notes) > 1:
        return "violation: told twice"
    if warned and is_clean and not (program.writes and program.when != "between epochs"):
        return f"violation: a clean program got {warned[0]}"
    if plain == tuned:
        return "kept" if warned else "same"
    if not (program.dataset in DRAWING or is_stream or reads_ahead):
        return "violation: the training differs"
    if not any(notes):
        return "violation: the training differs, and nothing was said"
    # More workers may split a stream into more batches, if nothing depends on their number.
    depends = program.dataset == "sized stream" or program.drop_last
    may_split = is_stream and not depends and (program.entry == "auto" or program.workers > 1)
    if not may_split and list(map(len, plain.epochs)) != list(map(len, tuned.epochs)):
        return "violation: another number of batches"
    if not may_split and _scales(plain) != _scales(tuned):
        return "violation: stale batches"
    if _repeats(tuned) > _repeats(plain) and not program.workers:
        return "violation: draws repeat"
    is_whole = program.loop not in ("break", "cycle") and not program.drop_last
    same_samples = list(map(sorted, _column(plain, 0))) == list(map(sorted, _column(tuned, 0)))
    if is_whole and program.sampler in PERMUTATIONS and not same_samples:
        return "violation: other samples"
    return "told"


def compare(program, seed, real_trials=False, plain_seconds=SAMPLE_SECONDS):
    plain, before = _timed(program, plain_seconds)
    tuner, said = Tuner(seed, real_trials), io.StringIO()
    with contextlib.redirect_stderr(said), warnings.catch_warnings(record=True) as later:
        warnings.simplefilter("always", speedtune.SpeedtuneWarning)
        tuned, after = _tuned(program, tuner, SAMPLE_SECONDS)
    gc.collect()  # An endless loader's workers end only with it.
    ours = (w.message for w in later if w.category is speedtune.SpeedtuneWarning)
    text = said.getvalue() + "".join(f"warning: {message}\n" for message in ours)
    return {
        "program": asdict(program),
        "outcome": judge(program, plain, tuned, text),
        "workers": tuner.workers,
        "speedup": before / (after - tuner.seconds),
        "said": text,
    }
