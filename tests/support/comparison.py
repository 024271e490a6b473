"""Runs a generated program plain and tuned, and judges the difference."""

import contextlib
import functools
import importlib
import io
import random
import re
import sys
import tempfile
import warnings
from dataclasses import asdict, replace
from unittest import mock

import own_session
import programs
from helpers import NoNeighbours
from program_faults import WORKER_FAULTS
from programs import CLEAN, DRAWING, PERMUTATIONS, STREAMS
from scripted_search import OnePick, Restless, searching_with
from simulator import SimulatedBench, World

import speedtune
from speedtune.machine.environment import Environment
from speedtune.machine.limits import Limits
from speedtune.notices import DRAWS_DIFFER, ORDER_DIFFERS
from speedtune.script import pause
from speedtune.script.hooks import Hooks
from speedtune.tuning import session
from speedtune.tuning.request import parse

SAMPLE_SECONDS = 0.002
ENTRIES = ("run", "auto", "config", "accelerate")
HUNG_SECONDS = 120  # A program takes a few, and then there are the deadlines for a worker.
# The one warning that a clean program may get, after a fault has struck its worker.
_LOST_WORKER = re.compile(r"\b(lost|died|dies|killed|ended|exited|stopped|hangs?|hung|no batch)\b")


class Simulated(SimulatedBench):
    """It also takes loaders whose batch sampler sets the batch size."""

    def probe(self, batching, *times):
        probe = super().probe(batching.but(batch_size=programs.BATCH), *times)
        return replace(probe, run=replace(probe.run, settings=batching))

    def run(self, settings, *times):
        run = super().run(settings.but(batch_size=programs.BATCH), *times)
        return replace(run, settings=settings)


class Tuner:
    """Tunes, and is the clock of `speedtune run`. That ticks at each reading, so that any program
    seems worth tuning. Mostly it then stops. If it speeds up, the pick seems to have failed.

    A loader that is tuned live gets one pick, or with `switches` one setting after another.
    """

    def __init__(self, seed, real_trials, switches=False):
        self._switches = switches
        self._rng = random.Random(seed)
        self._real = real_trials
        self._now = 0.0
        self._tick = 0.5
        self._later_tick = 5 if self._rng.random() < 0.1 else 0
        self._stock = pause.tune
        self._result = self._first_loader = None
        self.pick_fails = bool(self._later_tick) or real_trials  # Or may.
        self.workers = None

    def __call__(self):
        self._now += self._tick
        return self._now

    @contextlib.contextmanager
    def _tuning(self):
        """Gives the environment, and the budget."""
        wait = self._rng.choice([0.002, 0.003, 0.005])
        bench = Simulated(World(4, 2000, wait=wait, step=0.0005), 0, Limits(4, 2**33))

        class Workload(session.LoaderWorkload):
            def prepare(self, *given):
                real, space = super().prepare(*given)
                real.probe(space.baseline.batching, 0.01, 10)
                return bench, space.but(num_workers=tuple(n for n in space["num_workers"] if n < 9))

            def look_closer(self, history, winner, seconds):
                return super().look_closer(history, winner, 0)

        if self._real:
            yield Environment(), 5
        else:
            with mock.patch.object(session, "LoaderWorkload", Workload):
                yield Environment(bench.clock, lambda: bench.limits, neighbours=NoNeighbours), 10
        self._tick = self._later_tick

    def in_script(self, loader, batches, vote, options, device):
        with self._tuning() as (environment, budget):
            step = replace(vote.step, seconds=SAMPLE_SECONDS, cpu_seconds=0.0)
            vote = replace(vote, budget=budget, step=step)
            options = replace(options, environment=environment)
            tuned = self._stock(loader, batches, vote, options, device)
        self.workers = self.workers or tuned[0].config.num_workers
        return tuned

    def live_search(self, *, allow, **given):
        def allow_unhurried(proposal, seen):
            """A ticking clock would use up the checks' time."""
            tick, self._tick = self._tick, 0
            allowed = allow(proposal, seen)
            self._tick, self.workers = tick, self.workers or allowed.settings.num_workers
            return allowed

        if self._switches:
            return Restless(seed=self._rng.random(), allow=allow_unhurried, **given)
        best = given["own"].num_workers + self._rng.randint(2, 5)
        more = {"reuse_buffers": self._rng.random() < 0.5, "keep_workers": self._rng.random() < 0.5}
        return OnePick(best=best, more=more, always=True, allow=allow_unhurried, **given)

    def result(self, loader, step):
        """A program that makes its loader again tunes it only once."""
        if self._result is None:
            with self._tuning() as (environment, budget):
                arguments = {"step": step, "restore": [], "budget": budget, "cache": False}
                request = parse(loader, arguments, environment)
                self._result, _ = session.Session(request, False).run()
            for text in self._result.warnings:
                print(f"warning: {text}", file=sys.stderr)
        return self._result

    def auto(self, loader, step):
        is_first = self._result is None
        result = self.result(loader, step)
        print(*result.notes * is_first, sep="\n", file=sys.stderr)
        self._first_loader = loader if is_first else self._first_loader
        tuned = result.loader()
        return loader if tuned is self._first_loader else tuned  # Untouched, so as it is made.

    def config(self, loader, step):
        """As in a later run, which has not seen the tuning's notes."""
        with tempfile.TemporaryDirectory() as folder:
            self.result(loader, step).config.save(f"{folder}/tuned.yaml")
            return speedtune.load(f"{folder}/tuned.yaml").loader(loader)

    def accelerate(self, loader, step):
        return prepared(self.auto(loader, step))


def prepared(loader, step=None):
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(loader, num_processes=1, process_index=0)


@contextlib.contextmanager
def under_run(tuner):
    hooks = Hooks(cache=False, environment=Environment(tuner))
    with mock.patch.object(pause, "tune", tuner.in_script), searching_with(tuner.live_search):
        hooks.install()
        try:
            yield
        finally:
            hooks.uninstall()


def _tuned(program, entry, tuner, seconds):
    if entry != "run":
        return programs.train(program, seconds, getattr(tuner, entry))
    with under_run(tuner):
        return programs.train(program, seconds)


def _column(trace, column):
    return [[sample[column] for batch in epoch for sample in batch] for epoch in trace.epochs]


def _scales(trace):
    return [[{scale for _, scale, _ in batch} for batch in epoch] for epoch in trace.epochs]


def _repeats(trace):
    draws = [draw for epoch in _column(trace, 2) for draw in epoch if draw]
    return len(draws) - len(set(draws))


def judge(program, plain, tuned, said, pick_fails=False):
    """One of the three promised outcomes (same, told or kept), or else what went wrong.

    A pick that seems to fail is given up without a warning.
    """
    notes = [said.count(note) for note in (DRAWS_DIFFER, ORDER_DIFFERS)]
    lines = [line for line in said.splitlines() if "warning:" in line]
    warned = [line for line in lines if "[short-budget]" not in line]
    if program.dataset == "damaged" or program.fault == "error":  # It is true, and excuses nothing.
        warned = [line for line in warned if "[bad-sample]" not in line]
    is_stream = program.dataset in STREAMS
    is_clean = program.dataset in CLEAN and program.sampler in (*PERMUTATIONS, "weighted", "eager")
    is_clean &= not (program.writes and program.when != "between epochs")
    is_clean &= not (is_stream and program.workers > 1)  # Others would end on other short batches.
    lost_worker = program.fault in WORKER_FAULTS and tuned.was_struck
    needless = [line for line in warned if not (lost_worker and _LOST_WORKER.search(line))]
    if "tuning failed" in said:
        return "violation: tuning failed"
    if max(notes) > 1:
        return "violation: told twice"
    if tuned.saves != plain.saves:
        return "violation: the signal handler did not run exactly once"
    if tuned.remains != plain.remains:
        return "violation: its files or records differ"
    if needless and is_clean:
        return f"violation: a clean program got {needless[0]}"
    if max(tuned.workers) <= program.workers and not warned:
        return "violation: it got no more workers, and nothing was said"
    if is_clean and tuned.workers[-1] <= program.workers and not (warned or pick_fails):
        return "violation: it lost its workers, and nothing was said"
    if plain == tuned:
        return "kept" if warned else "same"
    if not (program.dataset in DRAWING or is_stream):
        return "violation: the training differs"
    if not any(notes):
        return "violation: the training differs, and nothing was said"
    if list(map(len, plain.epochs)) != list(map(len, tuned.epochs)):
        return "violation: another number of batches"
    if _scales(plain) != _scales(tuned):
        return "violation: stale batches"
    if _repeats(tuned) > _repeats(plain) and not program.workers:
        return "violation: draws repeat"
    is_whole = program.loop not in ("break", "cycle") and not program.drop_last
    same_samples = list(map(sorted, _column(plain, 0))) == list(map(sorted, _column(tuned, 0)))
    if is_whole and program.sampler in PERMUTATIONS and not same_samples:
        return "violation: other samples"
    return "told"


def _compare(program, entry, seed, real_trials, seconds, switches):
    plain = programs.train(program, seconds, *[prepared] * (entry == "accelerate"))
    tuner, said = Tuner(seed, real_trials, switches), io.StringIO()
    with contextlib.redirect_stderr(said), warnings.catch_warnings(record=True) as later:
        warnings.simplefilter("always", speedtune.SpeedtuneWarning)
        tuned = _tuned(program, entry, tuner, seconds)
    ours = [str(w.message) for w in later if w.category is speedtune.SpeedtuneWarning]
    if program.loop == "rebuilt":  # Each new loader speaks for itself, and Python shows it once.
        ours = list(dict.fromkeys(ours))
    kinds = ("warning" if text.endswith("]") else "note" for text in ours)
    text = said.getvalue() + "".join(map("{}: {}\n".format, kinds, ours))
    pick_fails = tuner.pick_fails and (entry != "run" or program.dataset in STREAMS)
    outcome = judge(program, plain, tuned, text, pick_fails)
    return {"outcome": outcome, "workers": max(tuned.workers), "said": text}


def compare(program, entry, seed, real_trials=False, seconds=SAMPLE_SECONDS, switches=True):
    """`entry` is one of ENTRIES, and `seconds` is what a sample takes. It runs in a child.

    `switches` is for `run`. See `Tuner`.
    """
    if entry == "accelerate":
        importlib.import_module("accelerate.data_loader")  # Once, instead of in each child.
    work = functools.partial(_compare, program, entry, seed, real_trials, seconds, switches)
    try:
        found = own_session.call(work, HUNG_SECONDS)
    except own_session.Failed as failure:
        found = {"outcome": f"violation: {failure.args[0]}", "workers": 0, "said": failure.args[1]}
    return {"program": asdict(program), **found}
