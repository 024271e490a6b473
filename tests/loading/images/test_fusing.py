"""`fuse_transforms` through each way in, and how its kernels come to a machine."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import torch
from fused_images import MEAN, STD, Photos, described
from helpers import tune, under_run
from PIL import Image
from scripted import Rows
from scripted_search import WATCHED, PlannedSearch, searching_with
from test_operations import needs_arrow
from torch.utils.data import DataLoader
from torchvision import transforms

import speedtune
from speedtune.live.proposals import Change
from speedtune.loading.images import fusing, machine_code
from speedtune.loading.images.machine_code import Compiled

STOCK_RESIZE = Image.Image.resize
CHAIN = transforms.Compose(
    [
        transforms.RandomResizedCrop(16),
        transforms.RandomHorizontalFlip(),
        transforms.ColorJitter(0.4, 0.4, 0.4, 0.1),
        transforms.ToTensor(),
        transforms.Normalize(MEAN, STD),
    ]
)


def is_fused():
    return Image.Image.resize is not STOCK_RESIZE


class Telling(Photos):
    def __getitem__(self, index):
        return super().__getitem__(index)[0], is_fused()


def trained(loader):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(768, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for images, labels in (batch for _ in range(3) for batch in loader):
        assert not is_fused()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return described(list(model.parameters()))


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"sample_cache": True}, {"keep_workers": True}])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_model_reaches_the_same_weights(workers, more):
    stock = DataLoader(Photos(CHAIN, 64), 8, shuffle=True, num_workers=workers)
    config = speedtune.Config(workers, batch_size=8, fuse_transforms=True, **more)
    assert trained(config.loader(stock)) == trained(stock)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("is_on", [False, True])
def test_only_the_setting_turns_it_on(workers, is_on):
    config = speedtune.Config(workers, batch_size=8, reuse_buffers=True, fuse_transforms=is_on)
    assert [bool(fused.all()) for _, fused in config.loader(Telling(CHAIN))] == [is_on] * 2


@pytest.mark.slow
def test_a_worker_that_is_not_forked_fuses():
    config = speedtune.Config(1, batch_size=8, fuse_transforms=True)
    loader = config.loader(Telling(CHAIN), multiprocessing_context="spawn")
    assert all(fused.all() for _, fused in loader)


def test_an_error_leaves_the_libraries_as_they_were():
    loader = speedtune.Config(fuse_transforms=True).loader(Photos(lambda _: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        next(iter(loader))
    assert not is_fused()


def test_a_config_keeps_it(tmp_path):
    speedtune.Config(fuse_transforms=True).save(tmp_path / "config.yaml")
    assert speedtune.load(tmp_path / "config.yaml").fuse_transforms


class SlowUnlessFused(Photos):
    def __getitem__(self, index):
        end = time.thread_time() + (0.0005 if is_fused() else 0.004)
        while time.thread_time() < end:
            pass
        return super().__getitem__(index)


def as_label(image):
    return image.width


@pytest.mark.timed
@pytest.mark.parametrize("workers", [0, 1])
def test_tuning_picks_it_where_it_is_faster(workers):
    result = tune(SlowUnlessFused(as_label, 4000), 8, num_workers=workers, budget=10)
    assert result.config.fuse_transforms


@pytest.mark.timed
@pytest.mark.parametrize("workers", [0, 1])
def test_a_running_script_gets_it(workers, capsys):
    with under_run(choices={"num_workers": workers}):
        assert len(list(DataLoader(SlowUnlessFused(as_label, 2000), 8, num_workers=workers))) == 250
    assert "fuse_transforms=True" in capsys.readouterr().err


class Fusing(PlannedSearch):
    def run(self):
        yield from self.look(WATCHED, skip=1)
        self.change(Change.FUSING, self.settings.but(fuse_transforms=True))
        yield from self.rest()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_switch_in_mid_epoch_changes_no_batch(workers):
    def epoch():
        torch.manual_seed(0)
        return list(DataLoader(Telling(CHAIN, 120), 4, True, num_workers=workers))

    stock = epoch()
    with searching_with(Fusing), under_run():
        ours = epoch()
    assert described([each[0] for each in ours]) == described([each[0] for each in stock])
    assert [bool(ours[at][1].all()) for at in (0, -1)] == [False, True]


def test_the_flag_keeps_it_off():
    with searching_with(Fusing), under_run(choices={"fuse_transforms": False}):
        assert not any(fused.any() for _, fused in DataLoader(Telling(CHAIN, 120), 4))


@pytest.mark.timed
def test_it_is_not_searched_without_images():
    result = tune(Rows(2000), 10)
    assert {trial.fuse_transforms for trial in result.trials} == {False}


def test_a_job_without_images_imports_none_of_it(script):
    command = script("""
        import sys, time, torch, torchvision, speedtune
        from torch.utils.data import DataLoader

        class Slow(list):
            def __getitem__(self, index):
                time.sleep(0.002)
                return index

        list(DataLoader(Slow(range(600)), 4))
        list(speedtune.auto(Slow(range(600)), 4, budget=3))
        ours = [name for name in sys.modules if name.startswith("speedtune.loading.images.")]
        print(ours, "numba" in sys.modules or "llvmlite" in sys.modules)
    """)
    printed = subprocess.check_output([command[0], "-m", "speedtune", "run", command[1]], text=True)
    assert printed == "['speedtune.loading.images.fusing'] False\n"


@needs_arrow
def test_a_read_only_install_compiles_once_into_the_cache_folder(script, tmp_path, own_cache):
    package = tmp_path / "install" / "speedtune"
    source = Path(speedtune.__file__).parent
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "loading" / "images" / "__pycache__").touch()  # Not even root can write into that.
    command = script("""
        import sys
        from speedtune.loading.images import fusing, machine_code
        found = fusing.kernels.load()
        fusing.kernels.prepare(wait=True)
        print(found, len(machine_code.proved), "numba" in sys.modules)
    """)
    env = os.environ | {"PYTHONPATH": str(package.parent)}
    printed = [subprocess.check_output(command, env=env, text=True) for _ in range(2)]
    assert printed == ["False 4 False\n", "True 4 False\n"]
    assert len(list(own_cache.glob("kernels-*.bin"))) == 1


def test_damaged_code_is_not_loaded(tmp_path):
    whole = next(path for path in machine_code.places() if path.exists()).read_bytes()
    for content, is_whole in ((whole, True), (whole[:-1], False), (b"", False)):
        (tmp_path / "kernels.bin").write_bytes(content)
        assert bool(Compiled.read(tmp_path / "kernels.bin")) is is_whole


@pytest.mark.slow
def test_kernels_that_can_not_be_kept_cost_only_speed(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(machine_code, "places", lambda: [tmp_path / "file" / "kernels.bin"])
    monkeypatch.setattr(machine_code, "_engines", [])
    for name, value in vars(fusing._Kernels()).items():
        monkeypatch.setattr(fusing.kernels, name, value)
    assert not fusing.kernels.prepare(wait=True)
    with pytest.warns(speedtune.SpeedtuneWarning, match="Set SPEEDTUNE_CACHE_DIR"):
        batches = list(speedtune.Config(batch_size=8, fuse_transforms=True).loader(Telling(CHAIN)))
    assert [bool(fused.any()) for _, fused in batches] == [False, False]
