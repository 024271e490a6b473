"""What a reader of the result should know about the winner and its figures."""

import torch

from speedtune.checks.findings import Findings
from speedtune.loading.build import is_stream
from speedtune.measure.step.runner import StepRunner
from speedtune.measure.survey.survey import Survey
from speedtune.notices import DRAWS_DIFFER, ORDER_DIFFERS, OWN_FILES, RESEEDED, Notice, warning
from speedtune.records.measurements import CacheUse
from speedtune.report.formatting import duration
from speedtune.search.history import History
from speedtune.settings import Settings
from speedtune.tuning.request import Request

_EFFECTS = {
    "sequential": "samples are no longer shuffled",
    "random": "samples are now shuffled",
    "bucket": "each batch holds samples of similar length",
    "tokens": "batches hold samples of similar length, and vary in size",
    "block": "the shuffle is weaker, since neighbours stay close",
}
KEPT_WORKERS = (
    "Workers are kept between epochs, so the rate counts their start once. They start again "
    "whenever new ones could load anything else, as when forked ones miss a change to the data."
)


def changes(request: Request, winner: Settings) -> list[Notice]:
    """A warning for each change to the training that the search, not the user, chose."""
    own, found = request.own, []
    was_given = request.choices["batch_size"] == (winner.batch_size,)
    if winner.batch_size != own.batch_size and not was_given:
        new = f"about {winner.batch_size}" if winner.token_budget else winner.batch_size
        found.append(warning("batch-size-changed", old=own.batch_size, new=new))
    if winner.sampling and winner.sampling != own.sampling and not request.is_fixed("sampling"):
        old, effect = own.sampling or "your sampler's", _EFFECTS[winner.sampling]
        found.append(warning("sampling-changed", old=old, new=winner.sampling, effect=effect))
    return found


def on_differences(request: Request, winner: Settings, draws: bool, found: Findings) -> list[str]:
    """How a seeded run with `winner` differs from one with the user's own settings."""
    old, new = request.baseline, winner
    splits_anew = is_stream(request.base) and max(1, old.num_workers) != max(1, new.num_workers)
    is_seeded = request.reproducible and not (is_stream(request.base) or found.unseeded)
    redraws = draws and old.num_workers != new.num_workers and not is_seeded
    ends = "Each worker of a stream ends on its own short batch, so an epoch may have more batches."
    are_ends_joined = request.is_corrected and old.num_workers <= 1
    has_more_workers = new.num_workers > max(1, old.num_workers)
    more_ends = splits_anew and has_more_workers and new.batch_size != 1 and not are_ends_joined
    aids = [RESEEDED] * found.reseeded + [OWN_FILES] * found.own_files
    helped = aids if new.num_workers else []
    return [DRAWS_DIFFER] * redraws + [ORDER_DIFFERS] * splits_anew + [ends] * more_ends + helped


def name_of_step(request: Request) -> str:
    if isinstance(request.step, float):
        return f"a step of {duration(request.step)}"
    if not callable(request.step):
        return ""
    step = getattr(request.step, "func", request.step)
    name = getattr(step, "__name__", type(step).__name__)
    models = (type(each).__name__ for each in request.restore if isinstance(each, torch.nn.Module))
    return f"{name} ({model})" if (model := next(models, None)) else name


def on_the_step(runner: StepRunner) -> list[Notice]:
    found = [warning("unlisted-state", kind=kind) for kind in runner.snapshot.unlisted]
    return found + [warning("unsettled-step")] * runner.compiling.unsettled


def on_compiling(runner: StepRunner) -> list[str]:
    seconds = runner.compiling.seconds
    text = f"Warming up and compiling took {seconds:.1f} s, which the budget did not count."
    return [text] * (seconds >= 1)


def on_pinning(history: History, winner: Settings) -> list[str]:
    probe = history.probes.get(winner.batching)
    if not probe or probe.pinned_step_seconds is None:
        return []
    paged, pinned = float(probe.step_seconds.mean()), float(probe.pinned_step_seconds.mean())
    return [
        f"Pinning: the step and its copy to the device take {duration(pinned)} on pinned batches "
        f"and {duration(paged)} on others ({paged / pinned:.2f}x)."
    ]


def _on_the_cache(use: CacheUse) -> str:
    if not use.kept_share:
        return (
            "The sample cache keeps nothing, as it found no fixed part in the samples. It needs "
            "the random steps to be in a `transform` whose result the dataset only passes on."
        )
    share = (use.memory_bytes + use.disk_bytes) / use.wanted_bytes
    part = f", which holds {share:.0%} of the samples. There is no room for more" * (share < 1)
    return f"The sample cache will take about {use.space}{part}."


def on_the_rates(request: Request, history: History, winner: Settings) -> list[str]:
    found, probe = [], history.probes.get(winner.batching)
    if request.step is None:
        found.append("No step was given, so the rates are those of the loader alone.")
    elif isinstance(request.step, float) and "batch_size" in history.space.searched():
        found.append(f"The step was taken to last {request.step:g} s at every batch size.")
    elif probe and probe.step_left_out:
        found.append("The step was not timed, so the rates are those of the loader alone.")
    elif callable(request.step) and probe and not probe.trial_step_seconds:
        found.append("The step did not run in every trial; its measured time was added.")
    if probe and probe.stride > 1:
        found.append(f"Batches are slow, so trials read 1 sample in {probe.stride} and scaled up.")
    if probe and not probe.whole_batch and winner.fetch_threads == 1:
        found.append("There was no time to read a whole batch, so none of this size was collated.")
    if not (samples := history.traits.epoch_samples):
        found.append("The epoch's length is unknown, so the rates leave start-up out.")
    elif probe and (batches := samples / probe.run.samples_per_batch) < 10:
        found.append(f"An epoch is only {batches:.1f} batches, so the rates are rough.")
    if history.traits.warms_up and not all(run.cold for run in history.runs_of(winner)[-1:]):
        found.append(
            "Samples load faster once they have been read. The winner's rate is for such samples, "
            "so a first epoch is slower, as are the early trials."
        )
    if probe and probe.cache:
        found.append(_on_the_cache(probe.cache))
    if winner.persistent_workers:
        found.append("With persistent workers, the rate is that of the second epoch on.")
    return found


def on_the_data(request: Request, survey: Survey, winner: Settings) -> list[str]:
    found = []
    if winner.sampling == "block" and request.is_fixed("sampling"):
        found.append(f"With block sampling, {_EFFECTS['block']}.")
    if (share := survey.picker.padding_share(winner)) is not None:
        before = survey.picker.padding_share(request.own)
        changed = before and winner.sampling != request.own.sampling
        was = f" ({before:.0%} before)" if changed else ""
        found.append(f"Padding is {share:.0%} of each batch{was}.")
    if (padded := survey.padding_in_samples()) > 0.2:
        found.append(
            f"Samples come padded to one length, and {padded:.0%} of that is padding. Unpadded, "
            "with PadCollate and sampling='auto', a step would do up to "
            f"{1 / (1 - padded):.1f}x less work."
        )
    return found
