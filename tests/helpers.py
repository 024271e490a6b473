import json
import os
import re
from pathlib import Path

import torch
from hazards import value_of

import speedtune


def tune(dataset, *batch_size, budget=5, **arguments):
    return speedtune.tune(dataset, *batch_size, budget=budget, **{"verbose": False, **arguments})


def codes(result):
    return {re.search(r"\[([\w-]+)\]$", text)[1] for text in result.warnings} - {"short-budget"}


def assert_whole_epoch(loader, size):
    """Every sample comes once, and intact."""
    batches = [(batch[0].clone(), batch[1].clone()) for batch in loader]
    indices, values = (torch.cat([batch[column] for batch in batches]) for column in (0, 1))
    assert sorted(indices.tolist()) == list(range(size))
    assert torch.equal(values, value_of(indices))


def note(**facts):
    """What a rank hands back to `run_ranks`."""
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK", 0)
    Path(f"rank{rank}.json").write_text(json.dumps(facts))
