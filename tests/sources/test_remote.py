"""Images on a real S3 server, behind a proxy on loopback."""

import io
import json
import os
import pickle
import zipfile
from types import SimpleNamespace

import pytest
import s3fs
import servers
from PIL import Image
from simulation import simulated_times
from torch.utils.data import DataLoader

import speedtune
from speedtune.cli import app
from speedtune.notices import redacted
from speedtune.sources.remote import ATTEMPTS

pytestmark = pytest.mark.slow

COUNT = 1010  # More than one page of a listing.


def picture(shade):
    buffer = io.BytesIO()
    Image.new("L", (8, 8), shade).save(buffer, "PNG")
    return buffer.getvalue()


def shade_of(image):
    return image.getpixel((0, 0))[0]


@pytest.fixture(scope="module")
def server():
    with pytest.MonkeyPatch.context() as patch, servers.moto() as port:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in servers.DUMMY_ENVIRONMENT.items():
            patch.setenv(name, value)
        client = s3fs.S3FileSystem(endpoint_url=f"http://127.0.0.1:{port}")
        client.mkdir("bucket")
        files = {
            f"bucket/photos/train/{n % 3}é/{n:04} x.PNG": picture(n % 250) for n in range(COUNT)
        }
        others = {"bucket/photos/val/0/a.png": picture(0), "bucket/photos2/bad.png": b"junk"}
        client.pipe(files | others, batch_size=8)
        yield servers.Proxy(port).in_thread()


@pytest.fixture
def proxy(server, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    server.latency = server.faults = 0
    return server


def test_workers_read_after_the_caller_has(proxy):
    images = speedtune.ImageFolder("s3://bucket/photos/", shade_of)
    assert (len(images), images.classes) == (COUNT, ["0é", "1é", "2é"])
    assert images[1] == pickle.loads(pickle.dumps(images))[1] == (3, 0)
    config = speedtune.Config(2, batch_size=10, fetch_threads=4)
    loader = config.loader(DataLoader(images, 10, sampler=range(40), timeout=30, num_workers=1))
    assert [shade for shades, _ in loader for shade in shades.tolist()] == list(range(0, 120, 3))


def test_the_command_line_searches_threads_and_keeps_no_secret(proxy, capfd, tmp_path, own_cache):
    line = "auto s3://bucket/photos --image-size 8 --batch-size 8 --sampling random --json"
    with simulated_times(), pytest.raises(SystemExit, match="0"):
        app([*line.split(), "--num-workers", "0,1", "--storage", "study.log"])
    out, err = capfd.readouterr()
    assert json.loads(out)["config"]["fetch_threads"] > 1 and "1,010 images in 3 classes" in err
    with pytest.raises(SystemExit, match="0"):
        app(["report"])
    written = [path.read_text() for path in (*tmp_path.iterdir(), *own_cache.iterdir())]
    assert len(written) == 5 and "dummy-" not in "".join([out, err, *written])


def test_throttling_is_waited_out_for_a_time(proxy, monkeypatch):
    images, pauses = speedtune.ImageFolder("s3://bucket/photos", shade_of), []
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=pauses.append))
    proxy.faults, proxy.requests = ATTEMPTS + 3, 0
    assert images[0] == (0, 0) and proxy.requests == ATTEMPTS + 4
    proxy.faults, pauses[:] = 1000, []
    with pytest.raises(speedtune.SpeedtuneError, match=r"0000 x.PNG after \d+ attempts"):
        images[0]
    assert 20 <= sum(pauses) <= 24


def test_what_is_missing_is_named(proxy, monkeypatch):
    def refused(url, message):
        with pytest.raises(speedtune.SpeedtuneError, match=message) as error:
            speedtune.ImageFolder(url)[0]
        assert "hunter2" not in str(error.value)

    refused("s3://nobucket/photos", "There is no s3://nobucket/photos")
    refused("s3://bucket/nothing", "There is no s3://bucket/nothing")
    refused("s3://bucket/photos2", "s3://bucket/photos2/bad.png: it is no image")
    refused("nosuch://me:hunter2@host/x", "Can't open nosuch://host/x")
    refused("s3://bucket/photos?token=hunter2", "has a query")
    refused("s3://me:hunter2@bucket/photos", "s3://bucket/photos")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{servers.free_port()}")
    refused("s3://bucket/photos", "Can't reach s3://bucket/photos.*Check the endpoint")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    refused("s3://bucket/photos", "No access.*AWS_ACCESS_KEY_ID")


def test_other_fsspec_urls(tmp_path):
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("cats/1.png", picture(9))
    assert list(speedtune.ImageFolder(f"zip://::file://{tmp_path}/photos.zip", shade_of)) == [
        (9, 0)
    ]
    (tmp_path / "1.png").write_bytes(picture(5))
    assert list(speedtune.ImageFolder(tmp_path.as_uri(), shade_of)) == [(5, 0)]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("sftp://me:a/b+c@host/x", "sftp://host/x"),
        ("postgresql://me:my p@ss@host/db", "postgresql://host/db"),
        ("see https://token@host/x?sig=1&y=2 now", "see https://host/x now"),
        ("s3://bucket/me@home/x", "s3://bucket/me@home/x"),
    ],
)
def test_redaction(text, shown):
    assert redacted(text) == shown


def test_retries_leave_the_seeded_random_alone_and_skip_a_missing_file(proxy):
    import random

    from speedtune.sources.remote import Store

    store = Store("s3://bucket/photos2")
    assert store.read("bad.png") == b"junk"
    proxy.faults, proxy.requests, state = 1, 0, random.getstate()
    with pytest.raises(speedtune.SpeedtuneError, match="There is no"):
        store.read("gone.png")
    assert proxy.requests == 2 and random.getstate() == state
