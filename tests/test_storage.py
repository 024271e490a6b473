"""Studies from several machines in one storage."""

import json
import threading
import urllib.request
from wsgiref.simple_server import make_server

import optuna
import optuna_dashboard
import pytest
from hazards import Healthy
from helpers import tune
from optuna.storages.journal import JournalFileBackend, JournalStorage


@pytest.mark.parametrize("kind", ["journal", "database"])
def test_studies_sit_side_by_side_and_like_machines_start_from_the_last(
    tmp_path, monkeypatch, kind
):
    place = str(tmp_path / "shared.log") if kind == "journal" else f"sqlite:///{tmp_path}/shared.db"

    def tune_on(host, **arguments):
        monkeypatch.setattr("platform.node", lambda: host)
        return tune(Healthy(), 16, storage=place, cache=False, budget=6, **arguments)

    tune_on("node1", num_workers=2, prefetch_factor=16)  # No model would start from this.
    second = tune_on("node2")
    assert (second.trials[1].num_workers, second.trials[1].prefetch_factor) == (2, 16)
    monkeypatch.setattr("speedtune.tuning.session.fingerprint", lambda: {"cpus": 96})
    assert tune_on("large", num_workers=[0, 2]).trials[1].prefetch_factor == 2

    storage = JournalStorage(JournalFileBackend(place)) if kind == "journal" else place
    app = optuna_dashboard.wsgi(optuna.storages.get_storage(storage))
    with make_server("127.0.0.1", 0, app) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def get(path):
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return json.load(direct.open(f"http://127.0.0.1:{server.server_port}/api/{path}"))

        studies = get("studies")["study_summaries"]
        assert [each["study_name"].split("-")[1] for each in studies] == ["node1", "node2", "large"]
        assert len(get(f"studies/{studies[1]['study_id']}")["trials"]) == len(second.trials)
        server.shutdown()
