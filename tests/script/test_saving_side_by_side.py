"""Jobs that `--save` to one file."""

import multiprocessing
from dataclasses import replace

import pytest

from speedtune.common.files import locked
from speedtune.errors import UsageError
from speedtune.records import picks
from speedtune.records.picks import Entry
from speedtune.report import saved_run
from speedtune.script.pick_files import PickSaver

PHOTOS = Entry("Photos", "train.py:3", ["DataLoader(data, 8)"], 1200, 8, "random")


class Job:
    def __init__(self, path, entry):
        self.saver, self.entry, self.position = PickSaver(path, False, {}), entry, None

    def save(self, workers=None):
        self.position = self.saver.save(
            replace(self.entry, pick=workers and {"num_workers": workers}),
            position=self.position,
            status=f"Got {workers}.",
            result=None,
            is_final=workers is not None,
        )


def saved(path):
    """Each entry's number of workers, which its record has to agree with."""
    counts = [each.pick and each.pick["num_workers"] for each in picks.read(path).loaders]
    assert [each.status for each in saved_run.read(path)] == [f"Got {n}." for n in counts]
    return counts


@pytest.mark.parametrize("other", [{"dataset": "Clips"}, {"samples": 700}])
@pytest.mark.parametrize("has_older_pick", [False, True])
def test_jobs_that_overlap_both_keep_their_picks(tmp_path, other, has_older_pick):
    path = tmp_path / "picks.yaml"
    if has_older_pick:
        Job(path, PHOTOS).save(9)
    first, second = Job(path, PHOTOS), Job(path, replace(PHOTOS, **other))
    first.save()
    second.save()
    first.save(2)
    second.save(3)
    assert sorted(saved(path)) == [2, 3]


def test_jobs_with_the_same_loader_share_an_entry(tmp_path):
    first, second = (Job(tmp_path / "picks.yaml", PHOTOS) for _ in range(2))
    first.save()
    second.save()
    first.save(2)
    second.save()
    assert saved(tmp_path / "picks.yaml") == [2]


def save_many(path, number, barrier):
    barrier.wait()
    for loader in range(4):
        Job(path, replace(PHOTOS, dataset=f"Data{number}{loader}")).save(1 + 4 * number + loader)


def test_processes_that_write_at_once_lose_nothing_and_leave_no_lock(tmp_path):
    path, context = tmp_path / "picks.yaml", multiprocessing.get_context("fork")
    barrier = context.Barrier(3)
    jobs = [context.Process(target=save_many, args=(path, n, barrier)) for n in range(3)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    assert sorted(saved(path)) == list(range(1, 13))
    assert {each.name for each in tmp_path.iterdir()} == {"picks.yaml", "picks.record.json"}


def test_a_file_that_is_removed_during_the_run_is_written_again(tmp_path):
    job = Job(path := tmp_path / "picks.yaml", PHOTOS)
    job.save()
    path.unlink()
    job.save(2)
    assert saved(path) == [2]


def test_hundreds_of_untuned_loaders_leave_the_file_short(tmp_path):
    saver = PickSaver(path := tmp_path / "picks.yaml", False, {})
    for samples in range(600):
        job = Job(path, replace(PHOTOS, samples=samples))
        job.saver = saver
        job.save()
    job.save(2)
    assert saved(path) == [None] * 16 + [2]


def test_the_lock_of_a_killed_job_is_taken_over(tmp_path):
    (tmp_path / ".picks.yaml.lock").write_text("1\nanother-node\n")
    with locked(tmp_path / "picks.yaml", patience=0.01):
        assert "another-node" not in (tmp_path / ".picks.yaml.lock").read_text()
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=r"Can't write .*picks\.yaml"):
        Job(tmp_path / "file" / "picks.yaml", PHOTOS).save(2)
