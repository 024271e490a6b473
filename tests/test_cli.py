import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from simulation import STEP_BOUND, WORLD, simulated_times

import speedtune
from speedtune.cli import app

TRAIN = """
import sys, time, torch
assert sys.argv[1:] == []
print("noise from the script")
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

class Data:
    def __len__(self): return 2000
    def __getitem__(self, index): return time.sleep(0.002) or index

def make_loader(): return torch.utils.data.DataLoader(Data(), 8)
def step(batch): optimizer.step()
def broken(batch): raise ValueError("[red]bad[/] label")
number = 3
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "train.py").write_text(TRAIN)

    def run(line, world=WORLD):
        with simulated_times(world), pytest.raises(SystemExit) as exit:
            app(["auto", *line.split()])
        return exit.value.code, *capfd.readouterr()

    yield run
    for name in [name for name in sys.modules if name.rstrip("_") == "train"]:
        del sys.modules[name]


@pytest.fixture
def photos(tmp_path):
    for number in range(12):
        (folder := tmp_path / "photos" / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 30)).save(folder / f"{number}.jpg")
    return tmp_path / "photos"


def test_help_and_load_import_little():
    source = """if True:
        import sys, speedtune, speedtune.cli
        assert not {"torch", "optuna", "numpy"} & set(sys.modules)
        speedtune.load
        assert not {"optuna", "rich"} & set(sys.modules)
        speedtune.cli.app(["auto", "--help"])
    """
    assert "--batch-size" in subprocess.check_output([sys.executable, "-c", source], text=True)


def test_the_demo_is_labelled_and_writes_no_file(cli, tmp_path):
    code, out, err = cli("")
    assert (code, out) == (0, ""), err
    assert "a demo of" in err and "Winner:" in err
    assert not list(tmp_path.glob("*.yaml"))


def test_a_loader_and_a_step_from_a_script_as_json(cli):
    line = "train.py:make_loader --step train.py:step --num-workers 0,3 --json"
    code, out, err = cli(line)
    result = json.loads(out)
    assert code == 0 and "noise from the script" in err and result["warnings"] == []
    assert result["config"]["num_workers"] == speedtune.load("speedtune.yaml").num_workers == 3
    assert {trial["batch_size"] for trial in result["trials"]} == {8}
    assert result["speedup_interval"][0] > 1


def test_a_bare_dataset_from_a_module_is_tuned_for_training(cli):
    code, out, _ = cli("train:Data --num-workers 0 --json -q", STEP_BOUND)
    trials = json.loads(out)["trials"]
    assert code == 0 and len({trial["batch_size"] for trial in trials}) > 1
    assert {trial["sampling"] for trial in trials} == {"random"}


def test_a_study_file_with_a_folder_and_a_model(cli, photos):
    study = "target: photos\nmodel: resnet18\nimage_size: 48\nbatch_size: 4\noutput: out/tuned.yaml"
    (photos.parent / "study.yaml").write_text(study)
    code, _, err = cli("study.yaml")
    assert code == 0 and "12 images in 2 classes" in err and "No step was given" not in err
    assert speedtune.load("out/tuned.yaml").shuffle


def test_a_text_file_with_a_model(cli, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join("word " * (1 + n % 40) for n in range(400)))
    code, out, _ = cli("a.txt --model transformer --batch-size 16 --num-workers 0 --json")
    assert code == 0
    assert {"random", "bucket"} <= {trial["sampling"] for trial in json.loads(out)["trials"]}


@pytest.mark.parametrize(
    ("line", "expected", "message"),
    [
        ("missing", 2, "no file or folder missing"),
        ("missing.py:x", 2, "no file missing.py"),
        ("empty", 2, "no images in"),
        ("train.py", 2, "file.py:name"),
        ("train.py:make_laoder", 2, "Did you mean 'make_loader'"),
        ("train.py:number", 2, "gives a int"),
        ("bad.py:x", 1, "No module named 'not_installed'"),
        ("no.module:x", 1, "No module named 'no'"),
        ("train.py:Data --step train.py:broken", 1, "[red]bad[/] label"),
        ("train.py:Data --model resnet18", 2, "--model is only for"),
        ("photos --model resnet81", 2, "Did you mean 'resnet18'"),
        ("photos --model resnet18 --step 1", 2, "both give the step"),
        ("photos --batch-size 1,024", 2, "one number or two"),
        ("photos --num-workers 0 --prefetch-factor 2", 2, "needs workers"),
        ("photos -o empty", 2, "Can't write"),
        ("photos --batch-size 4", 2, "class0/2.jpg"),
        ("typo.yaml", 2, "Did you mean 'batch_size'"),
        ("speedtune.yaml", 2, "not a study"),
    ],
)
def test_bad_input_is_explained_and_the_old_config_kept(cli, photos, line, expected, message):
    folder = photos.parent
    (folder / "empty").mkdir()
    (folder / "bad.py").write_text("import not_installed")
    (folder / "typo.yaml").write_text("batchsize: 3")
    (folder / "speedtune.yaml").write_text("loader: {}")
    (damaged := photos / "class0/2.jpg").write_bytes(damaged.read_bytes()[:200])
    code, out, err = cli(line)
    assert (code, out) == (expected, "") and message in err
    assert str(Path(speedtune.__file__).parent) not in err
    assert (folder / "speedtune.yaml").read_text() == "loader: {}"
