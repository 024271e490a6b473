"""Pillow's operations give the same images with their kernels as without."""

import io

import pytest
from fused_images import assert_unchanged, encoded, picture
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageFile
from torchvision.datasets import folder
from torchvision.transforms import functional

from speedtune.loading.images import machine_code, proofs
from speedtune.loading.images.fusing import fused
from speedtune.loading.images.pixels import SHOWS_MEMORY, core

pytestmark = pytest.mark.usefixtures("kernel_calls")
needs_arrow = pytest.mark.skipif(not SHOWS_MEMORY, reason="this Pillow doesn't show its memory")
seeded = settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
LENGTHS = st.integers(1, 20) | st.integers(20, 200)
SIZES = st.tuples(LENGTHS, LENGTHS)
MODES = st.just("RGB") | st.sampled_from(["RGB", "L", "RGBA", "CMYK", "P", "HSV", "I", "1"])
FILTERS = st.sampled_from([None, 2, *Image.Resampling])


@needs_arrow
def test_every_operation_is_proved_and_used(kernel_calls):
    assert machine_code.proved == {"resize", "blend", "convert", "transform"}
    image = picture(50, 40)
    with fused():
        functional.adjust_hue(functional.adjust_saturation(image, 0.5), 0.1)
        functional.to_tensor(image.resize((31, 17)).rotate(9, Image.Resampling.BILINEAR))
    assert kernel_calls.keys() | {"fill_weights"} == vars(machine_code.kernels).keys()


@needs_arrow
@pytest.mark.slow
def test_a_pillow_that_rounds_otherwise_is_not_proved(monkeypatch):
    stock = Image.blend
    monkeypatch.setattr(Image, "blend", lambda a, b, alpha: stock(a, b, alpha + 1e-6))
    assert proofs.prove_all() == ["resize", "convert", "transform"]


@seeded
@given(SIZES, MODES, SIZES, FILTERS)
def test_resizing(old, mode, new, resample):
    image = picture(*old, mode)
    assert_unchanged(lambda: image.resize(new, resample))


@pytest.mark.parametrize("old", [(9, 1200), (1200, 9), (700, 500)])
@pytest.mark.parametrize("new", [(7, 8), (300, 4), (224, 224)])
def test_extreme_shapes(old, new):
    assert_unchanged(lambda: picture(*old).resize(new, Image.Resampling.LANCZOS))


@needs_arrow
@pytest.mark.parametrize(("new", "calls"), [((50, 40), 5), ((290, 20), None)])
def test_an_image_in_several_blocks(new, calls, kernel_calls):
    block = core.get_block_size()
    core.set_block_size(2**17)
    try:
        image = picture(300, 290)
        assert_unchanged(lambda: [image.resize(new), functional.to_tensor(image)])
    finally:
        core.set_block_size(block)
    assert calls is None or kernel_calls["resample_columns"] == calls


@pytest.mark.parametrize(
    "arguments",
    [
        {"size": (9, 9), "box": (1.5, 2, 30, 20)},
        {"size": (9, 9), "reducing_gap": 2.0},
        {"size": [9, 9], "reducing_gap": None},
        {"size": (0, 9)},
        {"size": (9.0, 9)},
        {"size": (9, 9), "resample": 17},
        {"size": (9, 9), "filter": None},
        {},
    ],
)
def test_other_arguments_of_resize(arguments):
    assert_unchanged(lambda: picture(50, 40).resize(**arguments))


@seeded
@given(SIZES, MODES, st.floats(-1, 3), st.sampled_from(["Color", "Contrast", "Brightness"]))
def test_enhancing(size, mode, factor, name):
    image = picture(*size, mode)
    assert_unchanged(lambda: getattr(ImageEnhance, name)(image).enhance(factor))


@seeded
@given(SIZES, MODES, st.sampled_from(["RGB", "L", "HSV"]), st.booleans())
def test_converting(size, mode, new_mode, has_transparency):
    image = picture(*size, mode)
    if has_transparency:
        image.info["transparency"] = (1, 2, 3) if mode == "RGB" else 1
    assert_unchanged(lambda: image.convert(new_mode))


@seeded
@given(
    SIZES,
    SIZES,
    st.lists(st.floats(-2, 2) | st.integers(-30, 30), min_size=6, max_size=6),
    st.sampled_from(Image.Resampling),
    st.sampled_from([None, 7, (1, 128, 255), "teal", "no colour"]),
)
def test_warping(old, new, matrix, resample, fill):
    image, affine = picture(*old), Image.Transform.AFFINE
    assert_unchanged(lambda: image.transform(new, affine, matrix, resample, fillcolor=fill))


JPEG = encoded(picture(90, 70))
FILES = {
    "plain": JPEG,
    "grey": encoded(picture(90, 70, "L")),
    "CMYK": encoded(picture(90, 70, "CMYK")),
    "progressive": encoded(picture(90, 70), progressive=True),
    "tiny": encoded(picture(1, 1)),
    "PNG": encoded(picture(90, 70), "PNG"),
    "palette": encoded(picture(90, 70, "P"), "PNG", transparency=3),
    "BMP": encoded(picture(90, 70, "L"), "BMP"),
    "cut short": JPEG[:2000],
    "garbled": JPEG[:1500] + bytes(range(256)) + JPEG[1756:],
    "empty": b"",
}


@pytest.mark.parametrize("is_lenient", [False, True])
@pytest.mark.parametrize("kind", FILES)
def test_files_load_or_raise_as_in_pillow(kind, is_lenient, tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", is_lenient)
    (path := tmp_path / "photo.jpg").write_bytes(FILES[kind])
    assert_unchanged(lambda: folder.default_loader(str(path)))
    for use in (functional.to_tensor, lambda i: i.resize((30, 20)), lambda i: i.convert("RGB")):
        assert_unchanged(lambda use=use: use(Image.open(io.BytesIO(FILES[kind]))))


def test_a_file_that_is_turned_as_it_loads():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(picture(40, 90), "TIFF", exif=exif)
    assert_unchanged(lambda: Image.open(io.BytesIO(data)).resize((30, 20)))


def test_a_closed_image_raises_as_in_pillow():
    image = picture(50, 40)
    image.close()
    assert assert_unchanged(lambda: image.resize((9, 9)))[0] is ValueError
