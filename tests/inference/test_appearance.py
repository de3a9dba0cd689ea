import io
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from riva_kit.data.synthetic import draw_field
from riva_kit.inference.appearance import Estimate, Measurement, Spread, fit_appearance, refine_estimate
from riva_kit.inference.blobs import find_blobs
from riva_kit.inference.overlays import remove_overlays


@cache
def draw_fields(seed, field_count):
    rng = np.random.default_rng(seed)
    return [np.array(draw_field(rng)[0]) for _ in range(field_count)]


def transform_image(image, scale=1.0, stain=1.0):
    side = round(scale * len(image))
    restained = (255 * (image / 255) ** stain).round().astype(np.uint8)
    return np.array(Image.fromarray(restained).resize((side, side), Image.Resampling.LANCZOS))


def estimate_ratios(appearance, images):
    measurements = [*filter(None, map(appearance.measure, images))]
    return appearance.estimate_scale(measurements, False), appearance.estimate_stain(measurements, False)


@pytest.fixture(scope="module")
def appearance():
    return fit_appearance(draw_fields(0, 24), [f"slide{index // 2}" for index in range(24)])


@pytest.mark.parametrize("radius", [8, 15, 30])
def test_the_blob_size_of_a_disc_is_its_radius_over_sqrt_2(radius):
    image = Image.new("RGB", (900, 600), "white")
    for row, column in np.ndindex(2, 3):
        ImageDraw.Draw(image).circle((150 + 300 * column, 150 + 300 * row), radius, "grey")
    assert np.median(find_blobs(np.array(image), 0.8).size[:6]) == pytest.approx(radius / np.sqrt(2), rel=0.12)


@pytest.mark.parametrize(("scale", "stain"), [(1, 1), (1.05, 1.1), (0.5, 1), (2, 1), (1, 1.8), (0.6, 0.55)])
def test_only_a_significant_scale_or_stain_is_applied(appearance, scale, stain):
    scale_estimate, stain_estimate = estimate_ratios(
        appearance, [transform_image(image, scale, stain) for image in draw_fields(1, 8)]
    )
    for estimate, expected in ((scale_estimate, scale), (stain_estimate, stain)):
        assert estimate.applied_ratio == (1 if 1 <= expected <= 1.1 else pytest.approx(expected, rel=0.12))


def test_one_image_needs_more_evidence_than_many(appearance):
    images = [transform_image(image, 1.28) for image in draw_fields(2, 24)]
    assert estimate_ratios(appearance, images)[0].is_significant
    assert not estimate_ratios(appearance, images[:1])[0].is_significant


def test_an_image_with_few_nuclei_needs_a_larger_difference(appearance):
    measurement = appearance.measure(transform_image(draw_fields(1, 8)[0], stain=0.45))
    assert appearance.estimate_stain([measurement], True).is_significant
    assert not appearance.estimate_stain([replace(measurement, weight=2)], True).is_likely


def test_background_and_tiny_images_give_no_estimate(appearance):
    glass = np.random.default_rng(0).normal(230, 3, (400, 400, 3)).astype(np.uint8)
    assert estimate_ratios(appearance, [glass, glass[:1, :1], 0 * glass]) == (Estimate(), Estimate())
    assert estimate_ratios(fit_appearance([glass] * 20, ["a"] * 20), draw_fields(1, 2)) == (Estimate(), Estimate())


@pytest.mark.parametrize("side", [150, 220, 300])
def test_small_crops_are_not_corrected_individually_or_as_a_set(appearance, side):
    crops = [image[offset : offset + side, :side] for image in draw_fields(1, 8) for offset in (0, 200)]
    measurements = [*filter(None, map(appearance.measure, crops))]
    for images in [measurements, *([measurement] for measurement in measurements)]:
        assert appearance.estimate_scale(images, True).applied_ratio == 1
        assert appearance.estimate_stain(images, True).applied_ratio == 1


@pytest.mark.parametrize("nucleus_count", [0, 1, 3])
def test_a_sparse_image_with_specks_gives_no_estimate(appearance, nucleus_count):
    image = Image.new("RGB", (512, 512), (237, 237, 237))
    for centre in np.random.default_rng(0).uniform(0, 512, (40, 2)).tolist():
        ImageDraw.Draw(image).circle(centre, 4, (170, 160, 175))
    for index in range(nucleus_count):
        ImageDraw.Draw(image).circle((100 + 150 * index, 256), 15, (45, 25, 80))
    assert estimate_ratios(appearance, [np.array(image)]) == (Estimate(), Estimate())


def test_an_estimator_that_fails_on_held_out_fields_never_rescales():
    scales = np.random.default_rng(0).permutation(np.geomspace(0.45, 2, 18))
    mixed = [transform_image(image, scale) for image, scale in zip(draw_fields(0, 18), scales, strict=True)]
    appearance = fit_appearance(mixed, list("abcdefghijklmnopqr"))
    assert appearance.stain
    assert estimate_ratios(appearance, [transform_image(image, 3) for image in draw_fields(1, 2)])[0] == Estimate()


def draw_bar(image, color):
    ImageDraw.Draw(image).rectangle((280, 470, 480, 482), color)
    return image


def draw_text(image, color):
    ImageDraw.Draw(image).text((20, 20), "Patient 0042, Pap stain, 40x", color, ImageFont.load_default(30))
    return image


def draw_eyepiece(image, color, blur=0):
    mask = Image.new("L", image.size)
    ImageDraw.Draw(mask).circle((256, 256), 280, 255)
    return Image.composite(image, Image.new("RGB", image.size, color), mask.filter(ImageFilter.GaussianBlur(blur)))


def draw_frame(image, color):
    framed = Image.new("RGB", (640, 600), color)
    framed.paste(image, (64, 44))
    return framed


@pytest.mark.parametrize(
    ("draw", "color"),
    [
        (draw_bar, "black"),
        (draw_bar, (0, 0, 90)),
        (draw_text, "black"),
        (draw_text, "red"),
        (draw_eyepiece, "black"),
        (lambda image, color: draw_eyepiece(image, color, blur=10), (12, 12, 12)),
        (draw_frame, "white"),
        (draw_frame, (90, 0, 60)),
    ],
)
def test_overlays_and_surrounds_leave_the_measurements_unchanged(appearance, draw, color):
    def measure_as_jpeg(image):
        image.save(buffer := io.BytesIO(), "JPEG", quality=90)
        measurement = appearance.measure(np.array(Image.open(buffer)))
        return measurement.scale, measurement.stain

    # A pale stain on grey glass differs most from both black and white.
    images = [
        Image.fromarray((0.8 * transform_image(image, stain=0.6)).astype(np.uint8)) for image in draw_fields(3, 3)
    ]
    errors = [np.subtract(measure_as_jpeg(draw(image.copy(), color)), measure_as_jpeg(image)) for image in images]
    assert np.median(errors, 0) == pytest.approx([0, 0], abs=0.05)


def test_a_scale_bar_is_removed_and_black_nuclei_are_kept():
    image = Image.fromarray(np.random.default_rng(0).integers(220, 230, (512, 512, 3), np.uint8))
    for x in (100, 200, 300):
        ImageDraw.Draw(image).circle((x, 200), 20, "black")
    cleaned = remove_overlays(np.array(draw_bar(image.copy(), "black")))
    assert np.array_equal(cleaned[:400], np.array(image)[:400])
    assert cleaned[400:].min() >= 220


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("image_counts", [(40, 0, 0), (5, 6, 0), (30, 1, 0), (8, 8, 8)])
def test_clusters_are_the_populations_that_were_sampled(seed, image_counts):
    rng, spread = np.random.default_rng(seed), Spread(median=0, below=0.08, above=0.08)
    scales = rng.permutation(np.repeat([1, 2, 0.5], image_counts))
    clusters = spread.cluster(rng.normal(np.log(scales), 0.06))
    expected = [np.flatnonzero(scales == scale).tolist() for scale in np.unique(scales)]
    assert sorted(map(sorted, clusters)) == sorted(expected)


def test_common_scale_converges_although_each_search_is_biased_towards_its_assumed_scale():
    def remeasure(log_scale):
        measured = 0.6 * np.log(0.75) + 0.4 * log_scale
        return [None, Measurement(measured, measured, 0.0, np.zeros((2, 3)), 1.0, is_reliable=True)]

    estimate = refine_estimate(Estimate(0.89, z_score=4), remeasure)
    assert (estimate.ratio, estimate.z_score) == (pytest.approx(0.75, abs=0.02), 4)
