"""Perceptual fingerprints, and the leak check that uses them."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw

from riva_kit.data.leaks import Exposure, find_copies, identify_image
from riva_kit.data.synthetic import FIELD_SIZE, draw_field


@pytest.fixture(scope="module")
def images():
    rng = np.random.default_rng(0)
    return [draw_field(rng)[0] for _ in range(24)]


def create_identity(image, *slides):
    return replace(identify_image(np.array(image.convert("RGB"))), slides=slides)


def encode_lossily(image, file_format="JPEG", quality=50):
    image.save(buffer := io.BytesIO(), file_format, quality=quality)
    return Image.open(buffer)


def draw_sparse_field(seed, cell_count, has_overlays):
    """Vignetted, noisy glass with small cells. The overlays are a black surround and a scale bar."""
    rng, radius = np.random.default_rng(seed), np.hypot(*np.mgrid[-1 : 1 : FIELD_SIZE * 1j, -1 : 1 : FIELD_SIZE * 1j])
    levels = 240 - 15 * radius**2 + rng.normal(0, 3, radius.shape)
    image = Image.fromarray((levels * (radius < 1.1 if has_overlays else 1)).clip(0, 255).astype(np.uint8))
    for centre in rng.uniform(100, FIELD_SIZE - 100, (cell_count, 2)):
        ImageDraw.Draw(image).circle(centre.tolist(), 12, fill=90)
    if has_overlays:
        ImageDraw.Draw(image).rectangle((150, 470, 350, 482), fill=0)
    return image


COPY_TRANSFORMS = {
    "JPEG": lambda image: encode_lossily(image, quality=20),
    "WebP": lambda image: encode_lossily(image, "WEBP"),
    "half size": lambda image: encode_lossily(image.reduce(2)),
    "stretched": lambda image: image.resize((700, 300), Image.Resampling.NEAREST),
    "greyscale": lambda image: image.convert("L"),
    "rotated": lambda image: encode_lossily(image.rotate(90)),
    "flipped": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
}


@pytest.mark.parametrize("transform_name", COPY_TRANSFORMS)
def test_a_copy_matches_its_original_and_no_other_field(images, transform_name):
    copies = [create_identity(COPY_TRANSFORMS[transform_name](image)) for image in images[:8]]
    assert find_copies(copies, [create_identity(image) for image in images[4:]]) == [False] * 4 + [True] * 4


@pytest.mark.parametrize("has_overlays", [False, True])
def test_one_cell_distinguishes_nearly_blank_fields(has_overlays):
    fields = [draw_sparse_field(seed, 1, has_overlays) for seed in range(6)]
    copies = [create_identity(encode_lossily(image.reduce(2), quality=75)) for image in fields]
    assert find_copies(copies, [create_identity(image) for image in fields[:3]]) == [True] * 3 + [False] * 3


def test_a_blank_field_matches_only_identical_pixels():
    first, second = (create_identity(draw_sparse_field(seed, 0, False)) for seed in range(2))
    assert find_copies([first, second], [first]) == [True, False]
    assert find_copies([first], []) == [False] and find_copies([], [first]) == []


def test_the_renamed_slide_of_a_copy_leaks_only_if_the_copy_is_annotated(images):
    exposure = Exposure((create_identity(images[0], "A"),))
    identities = {
        "copy": create_identity(encode_lossily(images[0]), "renamed"),
        "slide of the copy": create_identity(images[1], "renamed"),
        "same slide": create_identity(images[2], "A"),
        "other slide": create_identity(images[3], "B"),
        "no slide": create_identity(images[4]),
    }
    expected = {"copy": "copy", "same slide": "slide"}
    assert exposure.find_leaks(identities) == expected
    assert exposure.find_leaks(identities, annotated={"copy"}) == expected | {"slide of the copy": "slide"}


def test_no_field_passes_until_every_training_field_is_identified(images):
    first, second, other = (create_identity(image) for image in images[:3])
    exposure = Exposure(short_hashes=(first.pixel_hash[:12], second.pixel_hash[:12]))
    identities = {"first": first, "other": other, "JPEG": create_identity(encode_lossily(images[1]))}
    assert exposure.find_leaks(identities) == {"first": "copy", "other": "unverified", "JPEG": "unverified"}
    assert exposure.resolve_hashes([second]).find_leaks(identities) == {"first": "copy", "JPEG": "copy"}
    assert Exposure(has_unknown_fields=True).find_leaks({"other": other}) == {"other": "unverified"}
