"""A script under `speedtune run` holds no more than it would alone."""

import gc
import subprocess
import sys
import weakref

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from speedtune.engine.workers.kept_batches import KeptBatches
from speedtune.script.hooks import Hooks


@pytest.mark.parametrize("width", [1, 2**15])
def test_kept_batches_hold_no_descriptors(width):
    rows, batches, process = (
        torch.arange(400.0)[:, None].expand(-1, width),
        KeptBatches(),
        psutil.Process(),
    )
    before = process.num_fds()
    kept = [batches.unshare_if_needed(batch) for batch in DataLoader(rows, 2, num_workers=1)]
    assert process.num_fds() - before < 50 and torch.equal(torch.cat(kept), rows)


def test_large_batches_that_the_script_lets_go_are_not_copied():
    batches, loader = KeptBatches(), DataLoader(torch.ones(40, 2**15), 2, num_workers=1)
    assert all(batches.unshare_if_needed(batch).is_shared() for batch in loader)


def test_a_finished_dataset_is_freed():
    class Shard:
        file = None

        def __len__(self):
            return 40

        def __getitem__(self, index):
            self.file = self.file or open(__file__, "rb")  # noqa: SIM115
            return self.file.read(1)

    hooks, shards = Hooks(), []
    hooks.install()
    try:
        for _ in range(3):
            shards.append(weakref.ref(shard := Shard()))
            assert len(list(DataLoader(shard, 4))) == 10
        del shard
        gc.collect()
        assert not any(ref() for ref in shards)
    finally:
        hooks.uninstall()


# These start a new Python, since the first import of Optuna is part of what they test.
@pytest.mark.timed
def test_an_epoch_that_was_tuned_and_broken_off_ends_its_workers(script):
    source = """
        import gc, itertools, multiprocessing, time, torch
        class Slow:
            def __len__(self):
                return 3000
            def __getitem__(self, index):
                time.sleep(0.01)
                return index
        def train():
            batches = iter(torch.utils.data.DataLoader(Slow(), 4))
            list(itertools.islice(batches, 150))
            return len(multiprocessing.active_children())
        gc.disable()
        print(train() > 0, multiprocessing.active_children())
    """
    command = [sys.executable, "-m", "speedtune", "run", "--budget", "6", script(source)[1]]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == "True []\n" and "tuned while it ran" in done.stderr


@pytest.mark.timed
def test_the_model_of_a_function_that_tuned_is_freed(run_script):
    source = """
        import gc, speedtune, torch, weakref
        def experiment():
            model = torch.nn.Linear(1, 1)
            try:
                raise MemoryError
            except MemoryError:
                speedtune.auto(list(range(64)), 16, budget=2, verbose=False)
            return weakref.ref(model)
        model = experiment()
        gc.collect()
        print(model())
    """
    assert run_script(source, [])[0] == "None\n"
