"""ImageFolder on ordinary folders, against torchvision's wherever that has an answer."""

import io
import pickle
import random
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torchvision import datasets

from speedtune import ImageFolder, SpeedtuneError


def fill(root, layout):
    """`layout` has images such as `a/1`, each of its own colour, and links such as `b>a`."""
    for number, entry in enumerate(layout.split()):
        name, _, target = entry.partition(">")
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if target:
            (root / name).symlink_to(target)
        else:
            Image.new("RGB", (1, 1), (number, 0, 0)).save(root / f"{name}.png")
    return root


def colour(image):
    return image.getpixel((0, 0))[0]


def assert_as_torchvision(root, part=""):
    ours, theirs = ImageFolder(root, colour), datasets.ImageFolder(Path(root, part), colour)
    assert (ours.classes, ours.targets) == (theirs.classes, theirs.targets)
    assert list(ours) == list(theirs)


@pytest.mark.parametrize(
    "layout",
    [
        "cat/1 dog/2 preview",
        "cat/1 preview",
        "a/z a/b/1 a/b-c/1 a/b/c/1 a-b/1 a.b/1 B/1",
        "bus/1 car/2 train/3 valley/4",
        "train/1 valley/2",
        "train/1 valve/2",
        "train/1 test_tube/2",
        "train/1",
        "train/1 training/2",
        "bus/1 car/2 train/steam/3 train/diesel/4",
        "bus/1 test_tube/2 train/steam/3 train/diesel/4",
        "bus/day/1 bus/night/2 car/day/3 train/day/4 train/night/5",
        "bus/1 train/2 train/more/3",
        "cat/1 dog/2 alias>dog kitten>cat",
        "cat/1 dog/2 cat/more>../dog gone>nowhere",
    ],
)
def test_classes(tmp_path, layout):
    assert_as_torchvision(fill(tmp_path, layout))


@pytest.mark.parametrize("seed", range(20))
def test_generated_folders(tmp_path, seed):
    rng, names = random.Random(seed), ["a", "a-b", "a.b", "a_b", "B", "é", "10", "9", "valley"]
    paths = ["/".join(rng.choices(names, k=rng.randint(2, 4))) for _ in range(25)]
    links = [f"{name}>{rng.choice(paths).partition('/')[0]}" for name in ("0", "z")]
    assert_as_torchvision(fill(tmp_path, " ".join([*paths, "train/1", "stray", *links])))


@pytest.mark.parametrize(
    ("layout", "part"),
    [
        ("train/cat/1 train/dog/2", "train"),
        ("TRAIN/cat/1 TRAIN/dog/2 TRAIN/stray Val/cat/3 preview", "TRAIN"),
        ("training/cat/1 training/dog/2 testing/3 samples/4", "training"),
        ("train/cat/1 train/dog/2 test_stg1/3", "train"),
        ("train/cat/1 train/dog/2 val_blurred/cat/3", "train"),
        ("train/cat/1 train/dog/2 unlabeled/3", "train"),
        ("all/cat/1 all/dog/2 val/cat/3 train>all", "train"),
        ("train/cat/1 train/dog/2 Test>train", "train"),
    ],
)
def test_splits(tmp_path, layout, part):
    assert_as_torchvision(fill(tmp_path, layout), part)


@pytest.mark.parametrize(
    "others", ["test/1", "VAL2017/1", "test-images/1 valid/2", "test/1 train_masks/2"]
)
def test_a_split_without_classes(tmp_path, others):
    images = ImageFolder(fill(tmp_path, f"train/a train/b {others}"), colour)
    assert list(images) == [(0, 0), (1, 0)]


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("bus/1 train/2 test/3", "split, or a class like bus/.*rename"),
        ("bus/1 train/steam/2 train/diesel/3", "split, or a class like bus/"),
        ("test_tube/1 train/steam/2 train/diesel/3", "split, or a class like test_tube/"),
        ("1 2 thumbs/1 thumbs/2", "2 are in no class folder.*Move"),
        ("1 2 3 old/1 new/1", "3 are in no class folder"),
        ("val/cat/1 train>unmounted", "link to unmounted, which is missing"),
    ],
)
def test_an_ambiguous_folder_is_refused(tmp_path, layout, message):
    with pytest.raises(SpeedtuneError, match=message):
        ImageFolder(fill(tmp_path, layout))


def test_two_spellings_of_train(tmp_path):
    if len(list(fill(tmp_path, "train/a/1 Train/a/2 val/a/3").iterdir())) < 3:
        pytest.skip("needs a file system that tells letter case apart")
    with pytest.raises(SpeedtuneError, match="more than one training split"):
        ImageFolder(tmp_path)


@pytest.mark.parametrize("place", [str, Path.as_uri])
def test_links_that_lead_back_are_not_followed(tmp_path, place):
    loops = "set/cat/here>. set/cat/up>.. set/cat/out>../.. set/self>self dogs/back>../set"
    fill(tmp_path, f"set/cat/1 dogs/2 outside/3 set/dog>../dogs {loops}")
    assert list(ImageFolder(place(tmp_path / "set"), colour)) == [(0, 0), (1, 1)]


def save(root, suffix, dtype, *rows):
    for number, row in enumerate(rows):
        Image.fromarray(np.array([row], dtype)).save(root / f"{number}.{suffix}")
    return root


def shades(root, **options):
    images = pickle.loads(pickle.dumps(ImageFolder(root, np.asarray, **options)))
    return [image[0, :, 2].tolist() for image, _ in images]


@pytest.mark.parametrize(
    ("suffix", "dtype", "white"),
    [("png", "<u2", 65535), ("tif", "<u2", 65535), ("tif", ">u2", 65535), ("tif", "f4", 1)],
)
def test_deep_images_share_one_scale(tmp_path, suffix, dtype, white):
    rows = [[5, 10], [0, 255], [100, 200], [0, 0]]
    assert shades(save(tmp_path, suffix, dtype, *np.array(rows) * white / 255)) == rows


@pytest.mark.parametrize("white", [4095, 65535])
def test_a_pgm_states_its_range(tmp_path, white):
    pixels = struct.pack(">3H", 0, white // 5, white)
    (tmp_path / "0.pgm").write_bytes(b"P5 3 1 %d\n" % white + pixels)
    assert shades(tmp_path) == [[0, 51, 255]]


def test_a_12_bit_tiff_states_its_range(tmp_path):
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 278: 1, 279: 3}
    table = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    start = b"II*\0" + struct.pack("<I", 12) + b"\x33\x3f\xff\0" + struct.pack("<H", len(tags))
    (tmp_path / "0.tif").write_bytes(start + table + bytes(4))
    assert shades(tmp_path) == [[51, 255]]


@pytest.mark.parametrize(
    ("suffix", "dtype", "black", "white", "cause"),
    [
        ("png", "u2", 0, 4095, "may hold 10, 12 or 14 bits"),
        ("tif", "i4", 0, 1_000_000, "32-bit integers"),
        ("tif", "i4", -1000, 3000, "from -1000 to 3000"),
        ("tif", "f4", 0, 4.5, "floats from 0 to 4.5"),
        ("tif", "f4", 0, 1000, "floats from 0 to 1000"),
        ("tif", "f4", -1, 1, "floats from -1 to 1"),
    ],
)
def test_a_range_that_is_not_stated_has_to_be_given(tmp_path, suffix, dtype, black, white, cause):
    save(tmp_path, suffix, dtype, [black, white], [black, black + (white - black) / 5])
    with pytest.raises(SpeedtuneError, match=rf"0\.{suffix}: .*{cause}.*pixel_range="):
        shades(tmp_path)
    assert shades(tmp_path, pixel_range=(black, white)) == [[0, 255], [0, 51]]


def test_16_bit_colour(tmp_path):
    def write(value):
        header = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
        pixel = zlib.compress(struct.pack(">B3H", 0, 0, 0, value))
        file = io.BytesIO()
        for chunk in (b"IHDR" + header, b"IDAT" + pixel, b"IEND"):
            size, check = struct.pack(">I", len(chunk) - 4), struct.pack(">I", zlib.crc32(chunk))
            file.write(size + chunk + check)
        (tmp_path / "0.png").write_bytes(b"\x89PNG\r\n\x1a\n" + file.getvalue())

    write(200 * 257)
    assert shades(tmp_path) == [[200]]
    write(4095)
    with pytest.raises(SpeedtuneError, match="12 or 14 bits"):
        shades(tmp_path)
    with pytest.raises(SpeedtuneError, match="only the upper 8 bits"):
        shades(tmp_path, pixel_range=(0, 4095))


def test_pixel_range_clips_and_leaves_8_bit_images_alone(tmp_path):
    save(save(tmp_path, "tif", "f4", [-5, np.inf]), "png", "u1", [7, 9])
    assert shades(tmp_path, pixel_range=(0, 10)) == [[7, 9], [0, 255]]
    with pytest.raises(SpeedtuneError, match="NaN"):
        shades(save(tmp_path, "tif", "f4", [0, np.nan]), pixel_range=(0, 10))


@pytest.mark.parametrize("given", [4095, (1, 1), (2, 1), (0, np.inf), "01", (0, 1, 2)])
def test_a_bad_pixel_range(tmp_path, given):
    with pytest.raises(SpeedtuneError, match="pixel_range must be"):
        ImageFolder(fill(tmp_path, "1"), pixel_range=given)


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_wide_files_that_hold_8_bit_values_are_read_as_they_are(tmp_path, dtype):
    save(tmp_path, "tif", dtype, [0, 255], [3, 40])
    assert shades(tmp_path) == [[0, 255], [3, 40]]
