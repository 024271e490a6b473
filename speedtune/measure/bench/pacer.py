"""Decides how many samples each batching's trials read, and whether a whole batch is affordable."""

import time
from dataclasses import replace
from typing import Any

from speedtune.common.ranks import has_peers
from speedtune.loading.build import is_stream
from speedtune.measure.bench.slow_batches import SampleStride, WholeBatch, read_whole, stride_for
from speedtune.measure.survey.survey import Survey
from speedtune.records.budget import Share
from speedtune.records.measurements import TrialFailed
from speedtune.settings import Settings

_OVERRUN = 1.3  # How much longer than it was allowed a whole batch may turn out to take.


class Pacer:
    """`has_step` is whether there is a step to call, which needs real batches."""

    def __init__(self, survey: Survey, has_step: bool) -> None:
        self._survey = survey
        self._has_step = has_step
        self._wholes: dict[Settings, WholeBatch] = {}
        # Ranks deadlock unless all of them step, so none may decide to leave the step out.
        self._must_step = has_step and has_peers()

    def pace(self, settings: Settings) -> SampleStride:
        survey = self._survey
        size = settings.batch_size or 1
        each = survey.sample_seconds
        slow = Share.SLOW_BATCH * survey.budget.seconds
        stride = stride_for(survey.loader, each, size, slow) if settings.fetch_threads == 1 else 1
        if stride == 1:
            return SampleStride(each)
        whole = self._wholes.get(settings.batching)
        if not whole and self._wholes:  # Filler must not look faster for its lack of collating.
            whole = replace(next(iter(self._wholes.values())), packed=b"")
        return SampleStride(each, stride, whole)

    def prepare(self, batching: Settings, deadline: float, needed: bool) -> None:
        """Reads the whole batch that strided trials deliver. Fails if it is `needed` in vain."""
        if not self.pace(batching).gives_filler:
            return
        picker = self._survey.picker
        size = batching.batch_size or 1
        plan = None if is_stream(self._survey.loader) else picker.plan(batching, 50 * size, size)
        keys = plan.batches[0] if plan else list(range(size))
        if whole := self.whole(keys, deadline, needed or self._must_step):
            self._wholes[batching] = whole
            picker.mark_read(plan.slots[:1] if plan else [])

    def whole(self, keys: list[Any], deadline: float, needed: bool) -> WholeBatch | None:
        """The batch of `keys`, if there is time for it."""
        survey = self._survey
        whole = None
        allowed = Share.WHOLE_BATCH_OF_REST * (deadline - time.perf_counter())
        if not self._has_step:
            allowed = min(allowed, Share.WHOLE_BATCH * survey.budget.seconds)
        if survey.sample_seconds * len(keys) <= allowed:
            whole = survey.reader.call(read_whole, keys, _OVERRUN * allowed)
        if needed and not whole:
            raise TrialFailed("time", "there was no time to read a whole batch for the step")
        return whole
