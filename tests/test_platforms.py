"""Workers that are not forked, and systems that lack what Linux has."""

import json
import re
import subprocess
import threading

import optuna
import pytest
from optuna.storages.journal import JournalFileSymlinkLock

from speedtune.search.storage import Storage

GUARD = "if __name__ == '__main__':"
# From Python 3.14 the server imports the script by itself. This stands in for that in older ones.
PRELOAD = """
        import multiprocessing, sys
        if sys.version_info < (3, 14):
            multiprocessing.set_forkserver_preload(["torch", "hazards"])"""


@pytest.fixture
def python(script, tmp_path, start_method):
    """Runs a script in a new Python, in which `method` is the default."""

    def run(method, source, *words):
        start_method(method)
        executable, path = script(source)
        done = subprocess.run(
            [executable, *words, path], capture_output=True, text=True, cwd=tmp_path, timeout=280
        )
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
        return done.stdout, done.stderr

    return run


@pytest.mark.parametrize(
    "source",
    [
        "DataLoader(hazards.Healthy(32), 16, num_workers=1)",
        "lambda num_workers, batch_size: [1, 2], 16",
    ],
    ids=["data", "func"],
)
def test_a_missing_guard_is_named_under_forkserver(run_script, start_method, source):
    start_method("forkserver")
    out, err = run_script(f"""
        import hazards, speedtune
        from torch.utils.data import DataLoader
        try:
            result = speedtune.tune({source}, verbose=False)
        except BaseException:
            print("A child went on with the script.", flush=True)
            raise
        print(result.config.num_workers, len(list(result.loader())), *result.warnings)
    """)
    assert out.startswith("0 2 ") and f"from the top. Put it under `{GUARD}`" in out
    assert "Traceback" not in err


@pytest.mark.parametrize("method", [pytest.param("spawn", marks=pytest.mark.matrix), "forkserver"])
def test_the_guard_is_named_when_the_script_fails_on_its_second_run(
    run_script, start_method, method
):
    start_method(method)
    out, _ = run_script("""
        import os
        os.mkdir("results")
        import speedtune, torch
        loader = torch.utils.data.DataLoader(list(range(64)), 16, num_workers=1)
        print(*speedtune.tune(loader, verbose=False).warnings)
    """)
    assert "while it ran this script again" in out and GUARD in out


def test_a_fork_server_that_never_boots_is_ended_with_the_budget(
    run_script, start_method, tmp_path
):
    start_method("forkserver")
    (tmp_path / "hangs.py").write_text("import time; time.sleep(600)")
    out, _ = run_script("""
        import multiprocessing, os, psutil, speedtune, torch
        os.environ["PYTHONPATH"] += os.pathsep + os.getcwd()
        multiprocessing.set_forkserver_preload(["hangs"])
        loader = torch.utils.data.DataLoader(list(range(64)), 16, num_workers=1)
        print(*speedtune.tune(loader, budget=2, verbose=False).warnings)
        for child in psutil.Process().children():
            if "forkserver" in " ".join(child.cmdline() if child.status() != "zombie" else ()):
                child.wait(5)
    """)
    assert "fork server was still running" in out and GUARD in out


@pytest.mark.parametrize(
    ("method", "count", "most"), [("forkserver", 320, 240), ("spawn", 960, 896)]
)
def test_more_tensors_than_a_worker_can_be_handed_are_named_and_left_in_place(
    run_script, method, count, most
):
    out, _ = run_script(f"""
        import resource, speedtune, torch
        from speedtune.isolation.unforked import by_value
        if __name__ == "__main__":
            resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
            by_value._COPIED_BYTES = 40
            data = [torch.zeros(1) for _ in range({count})]
            result = speedtune.tune(data, 16, multiprocessing_context="{method}", verbose=False)
            assert len(list(result.loader())) == {count} // 16
            print(result.config.num_workers, any(t.is_shared() for t in data), *result.warnings)
    """)
    assert out.startswith("0 False ") and f"only about {most} tensors" in out


def test_a_guard_that_the_fork_server_itself_misses_is_named(run_script, tmp_path):
    """From Python 3.14 the server runs the script. The preloaded module does the same."""
    (tmp_path / "unguarded.py").write_text(
        "import multiprocessing\n"
        "from speedtune.isolation import bootstrap\n"
        "multiprocessing.current_process()._inheriting = True\n"
        "bootstrap.refuse_while_bootstrapping()\n"
    )
    out, err = run_script("""
        import multiprocessing, os, speedtune, torch
        os.environ["PYTHONPATH"] += os.pathsep + os.getcwd()
        multiprocessing.set_forkserver_preload(["unguarded"])
        given = dict(num_workers=1, multiprocessing_context="forkserver")
        loader = torch.utils.data.DataLoader(list(range(64)), 16, **given)
        print(*speedtune.tune(loader, verbose=False, budget=120).warnings)
    """)
    assert f"from the top. Put it under `{GUARD}`" in out and "Traceback" not in err


@pytest.mark.timed
def test_forkserver_gets_workers_although_its_boot_is_slow(run_script):
    """The boot takes longer than workers could save in an epoch."""
    run_script(f"""{PRELOAD}
        import hazards, helpers
        from torch.utils.data import DataLoader
        if __name__ == "__main__":
            data = hazards.Healthy(1200)
            given = dict(num_workers=[0, 3], multiprocessing_context="forkserver")
            result = helpers.tune(data, 16, budget=12, **given)
            assert result.config.num_workers == 3 and not result.warnings, result
            assert multiprocessing.get_start_method(True) is None
            assert result.loader().multiprocessing_context.get_start_method() == "forkserver"
            for own, tuned in zip(DataLoader(data, 16), result.loader(), strict=True):
                assert own[0].equal(tuned[0]) and own[1].equal(tuned[1])
    """)


def test_a_local_function_is_tuned_under_forkserver(run_script, start_method):
    start_method("forkserver")
    run_script(f"""{PRELOAD}
        import hazards, helpers, simulation
        from torch.utils.data import DataLoader
        if __name__ == "__main__":
            def make(num_workers):
                return DataLoader(hazards.Healthy(1200), 16, num_workers=num_workers)
            result = simulation.rehearse(make, num_workers=[0, 3], budget=120)
            assert result.config.num_workers == 3 and not result.warnings, result
            helpers.assert_whole_epoch(result.loader(), 1200)
    """)


def test_a_local_function_gets_no_workers_that_its_dataset_cannot_reach(run_script, start_method):
    start_method("forkserver")
    run_script(f"""{PRELOAD}
        import hazards, helpers, simulation
        from torch.utils.data import DataLoader
        if __name__ == "__main__":
            def make(num_workers):
                data = hazards.Healthy(1200)
                data.transform = lambda sample: sample
                return DataLoader(data, 16, num_workers=num_workers)
            result = simulation.rehearse(make, num_workers=[0, 3], budget=120)
            assert result.config.num_workers == 0 and "<lambda>" in str(result), result
    """)


TRAINING = """
        import itertools, json, time, torch
        class Slow:
            def __init__(self, seconds):
                self.seconds = seconds
            def __len__(self):
                return 3000
            def __getitem__(self, index):
                time.sleep(self.seconds)
                return index, torch.utils.data.get_worker_info() is not None
        def train(loader):
            torch.manual_seed(0)
            batches = itertools.islice(loader, 60)
            seen = [(a.tolist(), torch.rand(1).item(), bool(b[0])) for a, b in batches]
            return [row[:2] for row in seen], seen[-1][2]
        def compare(loader):
            plain = torch.utils.data.DataLoader(Slow(0), 4, shuffle=True)
            (own, _), (tuned, from_worker) = train(plain), train(loader)
            print(json.dumps({"same": own == tuned, "from_worker": from_worker}))"""
SAME_FROM_WORKERS = {"same": True, "from_worker": True}


@pytest.mark.timed
@pytest.mark.parametrize(
    ("method", "budget"),
    [pytest.param("spawn", "60", marks=pytest.mark.matrix), ("forkserver", "25")],
)
def test_run_gives_a_script_workers_that_are_not_forked(python, monkeypatch, method, budget):
    # Each spawned worker imports torch, so a small allocation keeps this test short.
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1600")
    source = f"""{PRELOAD}{TRAINING}
        if __name__ == "__main__":
            compare(torch.utils.data.DataLoader(Slow(0.04), 4, shuffle=True))
    """
    out, err = python(method, source, "-m", "speedtune", "run", "--budget", budget)
    assert json.loads(out) == SAME_FROM_WORKERS, err
    assert re.search(r"num_workers=[1-9].*tuned while it ran", err)


@pytest.mark.parametrize("kind", ["Slow", "Stream"])
def test_a_worker_that_is_still_starting_when_the_script_ends_goes_quietly(python, kind):
    source = f"""{PRELOAD}{TRAINING}
        import multiprocessing, multiprocessing.util, os
        def wait_for_the_end():
            while not os.path.exists("ending"):
                time.sleep(0.01)
        class Stream(torch.utils.data.IterableDataset):
            def __init__(self, seconds):
                pass
            def __iter__(self):
                info = torch.utils.data.get_worker_info()
                part = range(info.id, 64, info.num_workers) if info else range(64)
                return ((index, bool(info)) for index in part)
        class Late({kind}):
            copies = itertools.count()
            def __reduce__(self):
                is_late = os.path.exists("started") and next(self.copies)
                return (wait_for_the_end, ()) if is_late else ({kind}, (0,))
        def end_slowly():
            os.mkdir("ending")
            time.sleep(1)
        if __name__ == "__main__":
            multiprocessing.util.Finalize(None, end_slowly, exitpriority=0)
            batches = iter(torch.utils.data.DataLoader(Late(0), 4))
            os.mkdir("started")
            print(next(batches)[1].all().item())
    """
    out, _ = python("forkserver", source, "-m", "speedtune", "run", "--num-workers", "2")
    assert out == "True\n"


SCALED = """
        import argparse, itertools, json, torch
        SCALE, OPTIONS, TABLE = 1, argparse.Namespace(shift=0, name=None), None
        class Scaled:
            sign = 1
            def __len__(self):
                return 64
            def __getitem__(self, index):
                global TABLE
                TABLE = TABLE or list(range(64))
                value = self.sign * SCALE * TABLE[index] + OPTIONS.shift
                return value, torch.utils.data.get_worker_info() is not None
        def epoch(loader):
            values, from_workers = map(torch.cat, zip(*loader))
            assert values.tolist() == [Scaled()[index][0] for index in range(64)]
            return bool(from_workers.any())"""


def test_run_gives_added_workers_the_current_globals(python):
    source = f"""{PRELOAD}{SCALED}
        if __name__ == "__main__":
            OPTIONS.name = Scaled()[0]  # Loading doesn't read the one, and fills TABLE itself.
            first = torch.utils.data.DataLoader(Scaled(), 8)
            seen = [epoch(first)]
            SCALE = 3
            seen += [epoch(first), epoch(torch.utils.data.DataLoader(Scaled(), 4))]
            SCALE, TABLE = 1, [5] * 64
            print(json.dumps([*seen, epoch(torch.utils.data.DataLoader(Scaled(), 2))]))
    """
    out, err = python("forkserver", source, "-m", "speedtune", "run", "--num-workers", "2")
    assert json.loads(out) == [True] * 4 and "warning" not in err, err


def test_auto_gives_added_workers_the_current_globals(python):
    source = f"""{PRELOAD}{SCALED}
        if __name__ == "__main__":
            import simulation
            tuned = simulation.rehearse(Scaled(), 8, num_workers=[1, 2], budget=120).loader()
            seen = [epoch(tuned)]
            Scaled.sign = -1
            result = simulation.rehearse(Scaled(), 8, budget=120)
            print(json.dumps([*seen, epoch(tuned), epoch(result.loader())]), *result.warnings)
    """
    out, err = python("forkserver", source)
    assert out == "[true, true, true]\n" and "Warning" not in err, err


def test_workers_that_import_the_script_are_kept_if_a_global_differs_there(python):
    source = f"""{PRELOAD}{SCALED}
        if __name__ == "__main__":
            import simulation
            SCALE = 3
            loader = torch.utils.data.DataLoader(Scaled(), 8, num_workers=1)
            result = simulation.rehearse(loader, world=simulation.IN_MEMORY, budget=120)
            print(torch.cat([values for values, _ in result.loader()]).tolist() == [*range(64)])
    """
    assert python("forkserver", source)[0] == "True\n"


WINDOWS = """
        import not_linux
        not_linux.pose_as_windows()"""


def test_tuning_with_spawn_and_without_what_windows_lacks(run_script):
    out, _ = run_script(f"""{WINDOWS}{TRAINING}
        if __name__ == "__main__":
            import simulation
            from speedtune.machine.limits import read_limits
            given = dict(shuffle=True, num_workers=[0, 2], prefetch_factor=2, storage="study.log")
            result = simulation.rehearse(Slow(0), 4, budget=240, limits=read_limits, **given)
            assert not result.warnings and not result.config.reuse_buffers, result
            compare(result.loader())
    """)
    assert json.loads(out) == SAME_FROM_WORKERS


def test_a_function_is_timed_without_what_windows_lacks(run_script):
    run_script(f"""{WINDOWS}
        def make(num_workers):
            return [[1, 2]] * 1000
        if __name__ == "__main__":
            import simulation
            result = simulation.rehearse(make, num_workers=0, budget=120)
            assert result.samples_per_second and not result.warnings, result
    """)


def test_run_gives_a_stock_sampler_workers_where_it_cannot_fork(run_script):
    out, err = run_script(f"""{WINDOWS}{TRAINING}
        if __name__ == "__main__":
            import helpers
            with helpers.under_run(choices={{"num_workers": 1}}, budget=240):
                compare(torch.utils.data.DataLoader(Slow(0), 4, shuffle=True))
    """)
    assert json.loads(out) == SAME_FROM_WORKERS and "can't fork" not in err, err


def test_run_says_that_it_cannot_fork_to_predict_another_sampler(run_script):
    out, err = run_script(f"""{WINDOWS}{TRAINING}
        class Shuffled(torch.utils.data.RandomSampler):
            def __iter__(self):
                yield from super().__iter__()
        if __name__ == "__main__":
            import helpers
            with helpers.virtual_time(), helpers.under_run():
                compare(torch.utils.data.DataLoader(Slow(0.02), 4, sampler=Shuffled(Slow(0))))
    """)
    assert json.loads(out) == {"same": True, "from_worker": False}
    assert "this system can't fork" in err and "tuned while" not in err


def test_without_proc_a_sampler_s_copy_leaves_its_file_alone(run_script, tmp_path):
    (tmp_path / "order").write_bytes(bytes(range(100)))
    out, err = run_script("""
        import not_linux, time
        from speedtune.engine.prediction.forked import forked_prediction
        not_linux.hide_proc()
        with open("order", "rb", buffering=0) as file:
            indices = iter(lambda: file.read(1), b"")
            copy = forked_prediction(indices)
            list(copy)
            copy.close()
            print(len(list(indices)))
        copy = forked_prediction(iter([list(range(200))] * 3000))  # More than its pipe holds.
        time.sleep(1.5)
        print(len(list(copy)))
        copy.close()
    """)
    assert out == "100\n3000\n" and "Traceback" not in err


def test_run_passes_on_the_exit_code_where_a_process_cannot_be_replaced(run_script, tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, sys; print(os.environ['SPEEDTUNE_RUN']); sys.exit(7)"
    )
    out, _ = run_script("""
        import os, sys, types
        from speedtune.script import launch
        launch.sys = types.SimpleNamespace(platform="win32", executable=sys.executable)
        del os.execve
        try:
            launch.launch(["job.py"], {})
        except SystemExit as ending:
            print(ending.code)
    """)
    assert out == "{}\n7\n"


def test_a_journal_takes_turns_with_one_that_an_earlier_release_has_locked(tmp_path):
    path = str(tmp_path / "study.log")
    storage, earlier = Storage(path), JournalFileSymlinkLock(path)
    writer = threading.Thread(target=optuna.create_study, kwargs={"storage": storage.backend})
    earlier.acquire()
    writer.start()
    writer.join(0.3)
    has_waited = writer.is_alive()
    earlier.release()
    writer.join()
    assert has_waited and len(Storage(path).backend.get_all_studies()) == 1
