"""The libraries that people load their data with, under `speedtune run` and with `auto`."""

import itertools
import re

import numpy as np
import pytest
import torch
from helpers import codes, under_run
from PIL import Image
from scripted import Rows, scripted, sleep, train, workers
from simulation import rehearse
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import speedtune
from speedtune.notices import RESEEDED
from speedtune.report.summary import paste_line

HUGGING_FACE = """
stream = datasets.Dataset.from_dict({"id": range(400)}).to_iterable_dataset(num_shards=6).map(slow)
loader, model = DataLoader(stream, 10), torch.nn.Linear(1, 1)
def save(optimizer, data):
    return model.state_dict(), optimizer.state_dict()
epochs = [train((each["id"], each["workers"]) for each in loader) for _ in range(2)]
"""


def run_stream(source, folder):
    import datasets

    def slow(row):
        sleep(0.02)
        return {"workers": workers()}

    (path := folder / "train.py").write_text(source)
    names = {"__name__": "script", "datasets": datasets, "slow": slow, "train": train}
    names |= {"torch": torch, "DataLoader": DataLoader}
    # These tests use state_dict themselves.
    with scripted(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("speedtune.engine.stream_state.is_users", lambda _, file: file == str(path))
        exec(compile(source, str(path), "exec"), names)
    assert all(sorted(indices) == list(range(400)) for indices, _ in names["epochs"])
    return [set(counts) for _, counts in names["epochs"]]


def test_a_hugging_face_stream_gets_workers(tmp_path, capsys):
    assert run_stream(HUGGING_FACE, tmp_path) == [{0}, {3}]
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("owner", ["stream", "data", "loader.dataset"])
def test_unless_the_script_may_save_its_state(owner, tmp_path, capsys):
    assert run_stream(HUGGING_FACE.replace("model.", f"{owner}."), tmp_path) == [{0}, {0}]
    assert "train.py:5 may use it" in capsys.readouterr().err


def test_a_hidden_use_of_its_state_is_told_and_remembered(tmp_path, capsys):
    source = HUGGING_FACE + "eval('stream.state' + '_dict()')"
    assert [run_stream(source, tmp_path) for _ in range(2)] == [[{0}, {3}], [{0}, {0}]]
    assert "the script has called it" in capsys.readouterr().err


def numbers(cut=lambda stream: stream):
    import datasets

    stream = datasets.Dataset.from_dict({"id": range(400)}).to_iterable_dataset(num_shards=4)
    return cut(stream).map(lambda row: {"workers": Rows()[row["id"]][1]})


def epoch_of(loader):
    return train((each["id"], each["workers"]) for each in loader)


class Skipping(IterableDataset):
    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        return iter(self.stream.skip(80))


CUTS = {
    "wrapped": lambda: Skipping(numbers()),
    "skip": lambda: numbers(lambda stream: stream.skip(80)),
    "take": lambda: numbers(lambda stream: stream.take(320)),
    "shuffled": lambda: numbers(lambda stream: stream.shuffle(0, buffer_size=8).skip(80)),
}


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("choices", [{}, {"num_workers": 2}])
def test_a_stream_that_holds_rows_out_keeps_them_out(cut, choices, capsys):
    own = epoch_of(DataLoader(CUTS[cut](), 10))
    with scripted(choices=choices), pytest.MonkeyPatch.context() as patch:
        patch.setattr("speedtune.engine.stream_state.is_users", lambda *_: False)
        loader = DataLoader(CUTS[cut](), 10)
        epochs = [epoch_of(loader) for _ in range(2)]
    assert epochs == [own, own] and "[stream-cut]" in capsys.readouterr().err


def test_auto_keeps_the_workers_that_cut_a_stream():
    result = rehearse(DataLoader(CUTS["skip"](), 10, num_workers=2), num_workers=[1, 2, 4])
    tried = {trial.num_workers for trial in result.trials} - {0}  # The probe has none.
    assert tried == {result.config.num_workers} == {2} and "stream-cut" in codes(result)


def stateful(dataset, **arguments):
    torch.manual_seed(0)
    shuffle = not isinstance(dataset, IterableDataset)
    return StatefulDataLoader(dataset, 10, shuffle=shuffle, **arguments)


def interrupted(loader, batches=15):
    return *train(itertools.islice(loader, batches)), loader.state_dict()


def resumed(loader, state):
    loader.load_state_dict(state)
    return train(loader)


def test_a_stateful_loader_is_tuned_in_mid_epoch_and_resumes_without_speedtune():
    whole = train(stateful(Rows()))[0]
    with scripted():
        first, counts, state = interrupted(stateful(Rows()))
    assert counts[-1] == 3 and first + resumed(stateful(Rows()), state)[0] == whole


@pytest.mark.parametrize("own", [0, 2])
@pytest.mark.parametrize("every", [1, 4])
def test_its_checkpoints_resume_with_any_pick_or_none(own, every):
    def loader():
        return stateful(Rows(), num_workers=own, snapshot_every_n_steps=every)

    whole = train(loader())[0]
    with under_run(choices={"num_workers": 3}):
        first, counts, state = interrupted(loader())
    with under_run(choices={"num_workers": 1}):
        rest, later = resumed(loader(), state)
    assert first + rest == whole and (set(counts), set(later)) == ({3}, {1})
    assert resumed(loader(), state)[0] == rest


class Position(IterableDataset):
    done = 0

    def __iter__(self):
        me = get_worker_info()
        for index in range(me.id if me else 0, 360, workers() or 1)[self.done :]:
            self.done += 1
            yield Rows()[index]
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def test_a_stateful_stream_resumes_with_the_workers_of_its_checkpoint(capsys):
    with scripted(cache=False):
        loader = stateful(Position())
        assert set(train(loader)[1]) == {0}
        first, counts, state = interrupted(loader)
        del loader
    assert set(counts) == {3} and "checkpoints now need 3 workers" in capsys.readouterr().err
    with scripted(cache=False, best=2):
        rest, counts = resumed(stateful(Position()), state)
    assert sorted(first + rest) == list(range(360)) and set(counts) == {3}


@pytest.mark.parametrize("choices", [{}, {"num_workers": 2}])
def test_a_stream_that_resumed_without_workers_gets_none_later(choices):
    def second(stream):
        return StatefulDataLoader(stream, 20)

    def later_epochs():
        (loader := stateful(numbers())).load_state_dict(state)
        return [epoch_of(each) for each in (loader, loader, loader, second(loader.dataset))]

    list(itertools.islice(first := stateful(numbers()), 15))
    state = first.state_dict()
    with scripted(choices=choices):
        tuned = later_epochs()
    assert tuned == later_epochs() and tuned[0][0] == list(range(150, 400))


@pytest.mark.parametrize("own", [0, 1])
def test_auto_gives_a_stateful_loader_workers_and_its_own_checkpoints(own):
    result = rehearse(stateful(Rows(), num_workers=own), num_workers=[own, 3])
    first, counts, state = interrupted(result.loader())
    rest, _ = resumed(stateful(Rows(), num_workers=own), state)
    assert sorted(first + rest) == list(range(400)) and set(counts) == {3} and not result.warnings


def test_auto_knows_a_stateful_loaders_batch_size():
    result = rehearse(stateful(Rows()), 20, num_workers=2)
    first, _, state = interrupted(result.loader(), 5)
    assert result.config.batch_size == 20 and len(first) == 100
    assert sorted(first + resumed(result.loader(), state)[0]) == list(range(400))
    assert "batch_size=10" in paste_line(rehearse(stateful(Rows()), num_workers=1).config)
    earlier = speedtune.Config(2, batch_size=None, requires=("batch_sampler", "loader"))
    assert len(train(earlier.loader(stateful(Rows())))[1]) == 40


def albumentations_noise(seed=None):
    import albumentations

    steps = [albumentations.HorizontalFlip(), albumentations.VerticalFlip()]
    compose = albumentations.Compose(
        [*steps, albumentations.GaussNoise((0.01, 0.02), p=1)], seed=seed
    )
    return lambda image: compose(image=image)["image"].copy()


def monai_noise(seed=None):
    from monai import transforms

    steps = [transforms.RandFlip(0.5, axis) for axis in range(2)]
    compose = transforms.Compose([*steps, transforms.RandGaussianNoise(1, std=0.02)])
    compose.set_random_state(seed)
    return lambda image: compose(image[None]).numpy()[0]


NOISES = [albumentations_noise, pytest.param(monai_noise, marks=pytest.mark.torchscript)]


class Augmented(Rows):
    """One corner is bright. Two transforms stand for those of an image and its mask."""

    def __init__(self, make):
        self.size, self.first, self.second = 200, make(1), make(1)

    def __getitem__(self, index):
        image = np.full((4, 4), 0.4, np.float32)
        image[0, 0] = 0.9
        return self.first(image), self.second(image), super().__getitem__(index)[1]


def assert_fresh_draws(loader):
    batches = [batch for _ in range(2) for batch in loader]
    images, masks, counts = (torch.cat(column) for column in zip(*batches, strict=True))
    by_workers = images[counts > 1].flatten(1)
    assert len(by_workers.unique(dim=0)) == len(by_workers) > 300 and torch.equal(images, masks)
    assert by_workers.argmax(1).unique().tolist() == [0, 3, 12, 15]  # The flips are independent.


@pytest.mark.parametrize("make", NOISES)
@pytest.mark.slow
def test_a_librarys_generator_is_reseeded_in_each_worker(make):
    with scripted():
        assert_fresh_draws(DataLoader(Augmented(make), 10))
    result = rehearse(Augmented(make), 10, num_workers=2)
    assert_fresh_draws(result.loader())
    assert_fresh_draws(result.config.loader(Augmented(make)))
    assert not result.warnings and RESEEDED in result.notes
    assert paste_line(result.config.but(reuse_buffers=False), result.notes).startswith("speedtune")


@pytest.mark.torchscript
def test_monais_own_loader_gets_workers():
    from monai import data, transforms

    def slow(image):
        sleep(0.02)
        return image + 100 * workers()

    steps = transforms.Compose([slow, transforms.RandGaussianNoise(1)])
    with scripted():
        loader = data.DataLoader(data.Dataset([torch.zeros(1, 4)] * 400, steps), batch_size=10)
        images = torch.cat([batch for _ in range(2) for batch in loader]).flatten(1)
    assert len(images.unique(dim=0)) == 800 and images[-1].mean() > 250


@pytest.mark.parametrize(
    "make",
    [np.random.default_rng, np.random.RandomState, lambda n: torch.Generator().manual_seed(n)],
)
def test_the_line_for_an_unknown_generator_works_when_pasted(make):
    class Own(Rows):
        def __getitem__(self, index):
            is_torchs = isinstance(self.rng, torch.Generator)
            return torch.rand((), generator=self.rng).item() if is_torchs else self.rng.random()

    (rows := Own(40)).rng, names = make(0), {"np": np, "torch": torch}
    result = rehearse(rows, 10, num_workers=2)
    exec(re.search("`(def reseed.*)`", result.warnings[0])[1], names)
    mended = rehearse(rows, 10, num_workers=2, worker_init_fn=names["reseed"])
    assert "own-generator" in codes(result) - codes(mended)
    assert len(torch.cat([*mended.loader(), *mended.loader()]).unique()) == 80


class Pictures(Rows):
    transform = None

    def __getitem__(self, index):
        return self.transform(Image.new("RGB", (8, 8), (index % 256, 0, 0))), workers()


def timm_loader():
    from timm.data import create_loader

    return create_loader(Pictures(60), (3, 8, 8), 10, num_workers=1, device=torch.device("cpu"))


def test_the_loader_inside_timms_prefetch_loader_is_tuned():
    wrapper, kinds = timm_loader(), set()
    result = rehearse(
        wrapper, num_workers=2, step=lambda batch: kinds.add(batch[0].dtype), restore=[]
    )
    for tuned in (result.loader(), result.config.loader(timm_loader())):
        assert type(tuned) is type(wrapper) and wrapper.loader.num_workers == 1
        for (image, count), (own, _) in zip(tuned, timm_loader(), strict=True):
            assert torch.equal(image, own) and count[0] == 2
    assert kinds == {torch.float32}


def test_a_wrapper_of_several_loaders_is_refused():
    class Pair:
        def __init__(self):
            self.left, self.right = DataLoader(Rows()), DataLoader(Rows())

        def __iter__(self):
            return zip(self.left, self.right, strict=True)

    with pytest.raises(speedtune.SpeedtuneError, match=r"several loaders \(left, right\)"):
        rehearse(Pair())


@pytest.mark.slow
def test_a_loader_is_named_by_the_users_own_line(capsys):
    import accelerate
    from lightning.fabric.utilities.data import _update_dataloader

    with under_run():
        list(timm_loader())
        own = DataLoader(Rows(10), 10)
        list(accelerate.data_loader.prepare_data_loader(own, num_processes=1, process_index=0))
        list(_update_dataloader(own, [1, 0]))
    with open(__file__) as file:
        source = file.readlines()
    lines = [
        source[int(n) - 1] for n in re.findall(r"test_libraries.py:(\d+)", capsys.readouterr().err)
    ]
    assert "create_loader(" in lines[0] and {each.strip() for each in lines[1:]} == {
        "own = DataLoader(Rows(10), 10)"
    }


def test_trials_leave_a_wrappers_own_state_alone():
    class Mixing:
        def __init__(self):
            self.loader, self.rng, self.log = DataLoader(Rows(40), 10), np.random.default_rng(0), []

        def __iter__(self):
            for batch in self.loader:
                self.log.append(self.rng.random())
                yield batch

    steps = []
    rehearse(wrapper := Mixing(), num_workers=0, step=steps.append, restore=[])
    assert steps and not wrapper.log and wrapper.rng.random() == Mixing().rng.random()


@pytest.mark.parametrize("make", NOISES)
def test_reproducible_covers_a_librarys_generator(make):
    class Uneven(Augmented):
        def __getitem__(self, index):
            self.second(np.zeros((4, 4), np.float32))
            return super().__getitem__(index)[:2]

    def epochs(count):
        torch.manual_seed(0)
        loader = speedtune.Config(count, batch_size=50, reproducible=True).loader(Uneven(make))
        return torch.cat([torch.cat(batch) for _ in range(2) for batch in loader])

    assert torch.equal(alone := epochs(0), epochs(3)) and not torch.equal(alone[:400], alone[400:])
