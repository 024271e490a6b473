from dataclasses import replace

import numpy as np
import pytest

from speedtune.records.measurements import Run
from speedtune.search.model.epoch_replay import Tail, samples_per_second
from speedtune.settings import Settings


def test_the_projection_by_hand():
    # 100 batches of 10. Four workers take 0.4 s each, after 1 s of start-up.
    settings = Settings(4, batch_size=10)
    four = Run(settings, 10, np.array([0.4]), np.array([0.01]), 0.0, np.array([0.4]), 1.0)
    none = Tail.pooled([])
    assert samples_per_second(four, none, 1000, 8) == pytest.approx(1000 / (1 + 25 * 0.4 + 0.04))
    assert samples_per_second(four, none, None, 8) == pytest.approx(100, rel=1e-3)
    slow_step = replace(four, consume_seconds=np.array([0.5]))
    assert samples_per_second(slow_step, none, 1000, 8) == pytest.approx(1000 / (1 + 0.4 + 50))

    tail = Tail(0.005, np.array([3.0]))
    deep = replace(four, settings=settings.but(prefetch_factor=32))
    rates = [samples_per_second(each, tail, 100_000, 8) for each in (four, deep)]
    assert rates[0] < 0.8 * rates[1] and rates[1] < 10 * 4 / (0.4 + 0.15) * 1.02
