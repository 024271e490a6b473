import collections
import math

import pytest

from speedtune.loading.images import machine_code, random_stages, spot_checks


@pytest.fixture
def kernel_calls(monkeypatch):
    """Counts them. No spot check runs, as it would hand over the library's own result."""
    calls = collections.Counter()
    for name, kernel in vars(machine_code.kernels).copy().items():

        def counted(*arguments, name=name, kernel=kernel):
            calls[name] += 1
            return kernel(*arguments)

        monkeypatch.setattr(machine_code.kernels, name, counted)
    monkeypatch.setattr(spot_checks.SpotCheck, "is_due", lambda check: False)
    monkeypatch.setattr(random_stages, "_PROVING_USES", -math.inf)
    return calls


@pytest.fixture(autouse=True)
def fresh_checks(monkeypatch):
    for check in spot_checks.CHECKS.values():
        monkeypatch.setattr(check, "uses", 0)
        monkeypatch.setattr(check, "has_failed", False)
    monkeypatch.setattr(random_stages, "_checks", {})
