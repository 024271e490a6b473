"""Which samplings a search opens."""

from contextlib import ExitStack

import pytest
import torch
from helpers import LIMITS

from speedtune import PadCollate
from speedtune.checks.inspection import Use
from speedtune.machine.environment import ENVIRONMENT
from speedtune.measure.survey.survey import Survey
from speedtune.tuning.request import parse
from speedtune.tuning.space_builder import SpaceBuilder

TEXTS = [torch.ones(1 + index * 37 % 200) for index in range(400)]


@pytest.mark.parametrize(
    ("sampling", "by_length"),
    [("auto", {"bucket"}), ("tokens", {"tokens"}), (["bucket", "tokens"], {"bucket", "tokens"})],
)
def test_tokens_is_searched_only_when_it_is_named(sampling, by_length):
    arguments = {"batch_size": 16, "sampling": sampling, "collate_fn": PadCollate()}
    request = parse(TEXTS, arguments, ENVIRONMENT.get())
    with ExitStack() as stack:
        survey = Survey(stack, request.base, request.baseline, request.budget, Use())
        survey.run(LIMITS, False)
        batchings = SpaceBuilder(request, survey, 2, print)._batchings()
    assert {each.sampling for each in batchings} - {"random", "block"} == by_length
