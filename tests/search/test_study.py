"""The Optuna study: who chooses its trials, how the winner shows, and shared storage."""

import json
import shutil
import threading
import urllib.request
from contextlib import contextmanager
from wsgiref.simple_server import make_server

import optuna
import optuna_dashboard
import pytest
from helpers import FIXTURES, codes
from optuna.storages.journal import JournalFileBackend, JournalStorage
from simulation import ROWS, WORLD, simulate
from simulator import SimulatedBench, World

import speedtune
from speedtune.search.sampler import PipelineSampler


@contextmanager
def dashboard(place):
    storage = place if "://" in place else JournalStorage(JournalFileBackend(place))
    app = optuna_dashboard.wsgi(optuna.storages.get_storage(storage))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with make_server("127.0.0.1", 0, app) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield lambda path: json.load(
                direct.open(f"http://127.0.0.1:{server.server_port}/api/{path}")
            )
        finally:
            server.shutdown()


@pytest.fixture(params=["journal", "database"])
def place(request, tmp_path):
    is_journal = request.param == "journal"
    return str(tmp_path / "shared.log") if is_journal else f"sqlite:///{tmp_path}/shared.db"


def test_the_sampler_chooses_the_search_trials_and_the_rest_are_enqueued():
    result = simulate(batch_size=[16, 64])
    assert isinstance(result.study.sampler, PipelineSampler)
    phases = set()
    for stored, trial in zip(result.study.trials, result.trials, strict=True):
        assert ("fixed_params" in stored.system_attrs) == (trial.phase != "search")
        assert stored.params.items() <= trial.values().items()
        assert ("prefetch_factor" in stored.params) == (trial.num_workers > 0)
        phases.add(stored.user_attrs["phase"])
    assert phases == {"probe", "search", "confirm"}


def test_the_best_trial_is_the_winner_though_another_run_was_faster(place):
    in_memory = SimulatedBench(World(2, 400_000, cpu=4e-6), 0)  # The probe beats any workers.
    result = simulate(bench=in_memory, num_workers=[1, 2], prefetch_factor=2, storage=place)
    fastest = max(result.study.trials, key=lambda trial: trial.value)
    assert (fastest.params["num_workers"], fastest.state.name) == (0, "PRUNED")
    assert result.study.best_params["num_workers"] == result.config.num_workers == 1
    with dashboard(place) as get:
        (study,) = get("studies")["study_summaries"]
        (best,) = get(f"studies/{study['study_id']}")["best_trials"]
    shown = {each["key"]: each["value"] for each in best["user_attrs"]}
    assert (shown["num_workers"], shown["winner"]) == ("1", "True") and shown["phase"] != "probe"


def test_a_storage_that_fails_at_the_end_does_not_cost_the_result(monkeypatch):
    add_trial = optuna.Study.add_trial

    def full_at_the_end(study, trial):
        if not study.study_name.endswith("-unfinished"):
            raise OSError("No space left on device")
        add_trial(study, trial)

    monkeypatch.setattr(optuna.Study, "add_trial", full_at_the_end)
    result = simulate()
    assert result.speedup > 1 and len(result.study.trials) == len(result.trials)


def test_an_interrupted_study_is_kept_as_unfinished(place):
    class Interrupted(SimulatedBench):
        def run(self, settings, *arguments):
            if settings.num_workers:
                raise KeyboardInterrupt
            return super().run(settings, *arguments)

    with pytest.raises(KeyboardInterrupt):
        simulate(bench=Interrupted(WORLD, 0), storage=place)
    with dashboard(place) as get:
        (study,) = get("studies")["study_summaries"]
        trials = get(f"studies/{study['study_id']}")["trials"]
    assert study["study_name"].endswith("-unfinished")
    assert [trial["state"] for trial in trials] == ["Complete", "Fail"]


def test_studies_sit_side_by_side_and_like_machines_start_from_the_last(place, monkeypatch):
    def tune_on(host, **arguments):
        monkeypatch.setattr("platform.node", lambda: host)
        return simulate(storage=place, cache=False, **arguments)

    tune_on("node1", num_workers=2, prefetch_factor=16)  # No model would start from this.
    second = tune_on("node2")
    assert (second.trials[1].num_workers, second.trials[1].prefetch_factor) == (2, 16)
    large = tune_on("large", num_workers=[0, 2], machine={"cpus": 96})
    assert large.trials[1].prefetch_factor == 2

    with dashboard(place) as get:
        studies = get("studies")["study_summaries"]
        assert [each["study_name"].split("-")[1] for each in studies] == ["node1", "node2", "large"]
        assert len(get(f"studies/{studies[1]['study_id']}")["trials"]) == len(second.trials)


def test_the_winner_in_a_journal_of_format_version_1_is_tried_first(tmp_path):
    journal = shutil.copy(FIXTURES / "journal-v1.log", tmp_path)
    result = simulate(ROWS, collate_fn=speedtune.PadCollate(), step=0.01, storage=journal)
    assert (result.trials[1].num_workers, result.trials[1].prefetch_factor) == (2, 16)


def test_a_storage_that_fails_in_mid_study_costs_only_its_copy(tmp_path):
    journal = tmp_path / "study.log"

    class Breaks(SimulatedBench):
        def run(self, settings, *arguments):
            if settings.num_workers and journal.is_file():
                journal.unlink()
                journal.mkdir()
            return super().run(settings, *arguments)

    result = simulate(bench=Breaks(WORLD, 0), storage=str(journal))
    assert result.speedup > 2 and codes(result) == {"study-not-stored"}
    assert len(result.study.trials) == len(result.trials)
