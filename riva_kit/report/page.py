"""Rendering a `Report` as one self-contained HTML page."""

import base64
import gzip
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from riva_kit.data.boxes import IMAGE
from riva_kit.evaluation.nuclei import NONE, SCORE_DECIMALS, get_class_scores
from riva_kit.evaluation.thresholds import MIN_MATCH_COUNT
from riva_kit.messages import format_count, format_list
from riva_kit.report.content import PAGE_SIZES, Report
from riva_kit.report.images import ReportImages, encode_images
from riva_kit.report.plots import assign_class_colours, plot_precision_recall, plot_training_curves

REPORT_DIRECTORY = Path(__file__).parent
MAX_PAGE_BYTES = 15_000_000
MIN_IMAGE_BYTES = 2_000_000  # The cell table is never truncated, so a very large one exceeds MAX_PAGE_BYTES.
SIZE_NOTICE_BYTES = 2000  # reserved for the notice about downscaled and omitted images


def _read_asset(name: str) -> Markup:
    return Markup((REPORT_DIRECTORY / "assets" / name).read_text(encoding="utf-8"))


def _serialize_cells(report: Report) -> list[dict[str, Any]]:
    cells, field_indices = report.cells, {field.name: index for index, field in enumerate(report.fields)}
    table = cells.filter(["x", "y", "class", "label", "presence", "abnormal", "marked", "flagged"])
    table = table.assign(field=cells[IMAGE].map(field_indices), scores=get_class_scores(cells).tolist())
    return [record | {"csv": report.nuclei_csv.lines.get(index)} for index, record in table.to_dict("index").items()]


def _encode_script_data(report: Report, colours: list[str]) -> str:
    """Return the `data` of assets/data.js as gzipped JSON in base64. The compression leaves more bytes for images."""
    slide_indices = {name: index for index, slide in enumerate(report.slides) for name in slide.fields}
    classes = report.predicted.dataset.classes
    data = {
        "classes": [asdict(cell_class) | {"colour": colours[index]} for index, cell_class in enumerate(classes)],
        "rule": asdict(report.thresholds.rule),
        "decimals": SCORE_DECIMALS,
        "hasTruth": report.analysis is not None,
        "hasSlides": report.has_slides,
        "boxWidth": report.box_width,
        "cropSize": report.crop_size,
        "slides": [slide.name for slide in report.slides],
        "fields": [
            {"name": field.name, "size": field.size, "slideIndex": slide_indices[field.name]} for field in report.fields
        ],
        "galleries": [{"key": key, **vars(gallery)} for key, gallery in report.galleries.items()],
        "defaultGallery": report.default_gallery_key,
        "pageSizes": PAGE_SIZES,
        "csvHeader": report.nuclei_csv.header,
        "cells": _serialize_cells(report),
    }
    return base64.b64encode(gzip.compress(json.dumps(data, separators=(",", ":")).encode(), 6, mtime=0)).decode()


def _serialize_images(report: Report, images: ReportImages) -> dict[str, Any]:
    """Return the `images` of assets/data.js: fields by field index, and crops by cell index."""
    field_images = {index: images.fields.get(field.name) for index, field in enumerate(report.fields)}
    return {
        "fields": {index: [round(image.scale, 4), image.webp] for index, image in field_images.items() if image},
        "crops": {index: [crop.box, crop.webp] for index, crop in images.crops.items()},
    }


def _draw_plots(report: Report, colours: list[str]) -> dict[str, Any]:
    classes = report.analysis.classes if report.analysis else []
    histories = report.models.histories if report.models else {}
    return {
        "classes": {metrics.class_id: plot_precision_recall(metrics, colours[metrics.class_id]) for metrics in classes},
        "training": {
            name: {stage: plot_training_curves(records) for stage, records in history.groupby("stage", sort=False)}
            for name, history in histories.items()
        },
    }


def _describe_input_mismatches(report: Report) -> list[str]:
    """Return notes on the images without predictions, and on the cells outside their image."""
    notes, fields = [], {field.name: field for field in report.fields}
    if unpredicted := sorted(fields.keys() - {*report.predicted.predictions[IMAGE].unique()}):
        amount = format_count(len(unpredicted), "image")
        notes.append(f"The file has no predictions for {amount}: {format_list(unpredicted)}.")
    centres = report.cells[[IMAGE, "x", "y"]].itertuples(index=False, name=None)
    if outside := [name for name, x, y in centres if not fields[name].get_crop_box(x, y, report.crop_size)]:
        amount = format_count(len(outside), "cell")
        notes.append(f"{amount} cannot be shown, being outside {format_list(sorted({*outside}))}.")
    return notes


def render_page(report: Report, max_bytes: int = MAX_PAGE_BYTES) -> str:
    """Return the HTML. The budget of the images is `max_bytes` minus the size of the page without them."""
    loader = FileSystemLoader(REPORT_DIRECTORY / "templates")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    colours = assign_class_colours(report.predicted.dataset)
    environment.globals |= {
        "report": report,
        "classes": report.predicted.dataset.classes,
        "colours": colours,
        "notes": [*report.notes, *_describe_input_mismatches(report)],
        "plots": _draw_plots(report, colours),
        "data": _encode_script_data(report, colours),
        "read_asset": _read_asset,
        "NONE": NONE,
        "MIN_MATCH_COUNT": MIN_MATCH_COUNT,
        "SCORE_DECIMALS": SCORE_DECIMALS,
    }

    def render_template(images: ReportImages) -> str:
        return environment.get_template("page.html").render(
            images=_serialize_images(report, images),
            downscaled_field_count=len(images.fields) - len(images.full_resolution_fields),
            omitted_field_count=len(report.fields) - len(images.fields),
            low_resolution_cell_count=int((~images.has_full_resolution(report.cells)).sum()),
        )

    remaining_bytes = max_bytes - len(render_template(ReportImages({}, {})).encode()) - SIZE_NOTICE_BYTES
    cells, byte_budget = report.sort_cells_by_crop_priority(), max(remaining_bytes, MIN_IMAGE_BYTES)
    return render_template(encode_images(report.fields, cells, report.crop_size, byte_budget))
