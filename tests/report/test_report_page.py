"""The report in a real browser, offline."""

import io
import json
import re
import shutil
from collections import Counter
from functools import partial

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from riva_kit.cli import main
from riva_kit.data.dataset import RIVA
from riva_kit.data.submission import write_submission
from riva_kit.evaluation.thresholds import PredictedFields
from riva_kit.report.content import Report
from riva_kit.report.models import EnsembleGain, ModelResults
from riva_kit.report.page import MAX_PAGE_BYTES, render_page
from riva_kit.runs.store.manifest import StoredScore, read_model_manifest, read_run_manifest
from riva_kit.runs.store.run import Run
from tests.support import make_boxes, make_cells, make_random_case

pytestmark = pytest.mark.slow

HTML_NAME = "<img src=x onerror=alert(1)>'\"{{7}}<!--<script>_1.png"
TRUTH = make_cells(
    (HTML_NAME, 100, 100, 0), (HTML_NAME, 300, 100, 5), (HTML_NAME, 300, 300, 5), ("plain_1.png", 100, 100, 0)
)
PREDICTIONS = make_boxes(
    (HTML_NAME, 100, 100, 0.83, 0),
    (HTML_NAME, 100, 100, 0.003, 6),  # the same nucleus again
    (HTML_NAME, 300, 100, 0.8, 7),  # high-grade, but misclassified
    (HTML_NAME, 100, 400, 0.7, 0),  # a false positive
    ("plain_1.png", 100, 100, 0.6, 0),
)
IMAGES = (HTML_NAME, "plain_1.png", "plain_2.png")  # The last has no row in either file.


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """A page that fails its test on any error, dialog, console message or network request."""
    page = browser.new_page(offline=True, viewport={"width": 1400, "height": 1150})
    unexpected_events = []
    for event in ("pageerror", "dialog", "console"):
        page.on(event, lambda event_data: unexpected_events.append(event_data))
    page.on(
        "request",
        lambda request: request.url.startswith(("file:", "blob:", "data:")) or unexpected_events.append(request),
    )
    yield page
    page.close()
    assert not unexpected_events


def load_page(page, path):
    page.goto(path.as_uri())
    expect(page.locator("#gallery-count")).not_to_be_empty(timeout=30_000)


def write_images(directory, names, image):
    directory.mkdir(exist_ok=True)
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    for name in names:
        (directory / name).write_bytes(buffer.getvalue())
    return {name: directory / name for name in names}


def write_report(directory, predictions=PREDICTIONS, truth=TRUTH, *options, names=IMAGES, image=None):
    """Run `riva report`, which writes r.html and n.csv in `directory`."""
    write_images(directory / "images", names, image or Image.new("RGB", (512, 512), "pink"))
    write_submission(predictions, directory / "p.csv")
    if truth is not None:
        truth.to_csv(directory / "t.csv", index=False)
        options = (*options, "--truth", directory / "t.csv")
    outputs = ["--nuclei", directory / "n.csv", "--out", directory / "r.html"]
    main([*map(str, ["report", directory / "p.csv", "--images", directory / "images", *options, *outputs])])
    return directory


def open_report(page, directory):
    load_page(page, directory / "r.html")
    return pd.read_csv(directory / "n.csv")


@pytest.fixture
def open_new_report(tmp_path, page):
    """Write a report and open its page. Returns its CSV."""
    return lambda *arguments, **options: open_report(page, write_report(tmp_path, *arguments, **options))


@pytest.fixture(scope="module")
def default_directory(tmp_path_factory):
    return write_report(tmp_path_factory.mktemp("default"))


@pytest.fixture
def default_report(default_directory, page):
    open_report(page, default_directory)


@pytest.fixture(scope="module")
def large_report_directory(tmp_path_factory):
    """A report with enough matched cells to fit both thresholds."""
    predictions, truth = make_random_case(0, fields=24, false_alarms=10)
    images = {"names": predictions.image_filename.unique(), "image": Image.new("RGB", (1024, 1024), "pink")}
    return write_report(tmp_path_factory.mktemp("large_report"), predictions, truth, "--recall", 0.5, **images)


@pytest.fixture
def large_report(large_report_directory, page):
    """Open the report in `large_report_directory`. Returns the CSV and the truth."""
    return open_report(page, large_report_directory), pd.read_csv(large_report_directory / "t.csv")


def parse_integer(text):
    return int(re.search(r"\d[\d,]*", text)[0].replace(",", ""))


def read_table_rows(page, section):
    return page.locator(f"{section} tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.trim()))"
    )


def download_csv(page):
    with page.expect_download() as download:
        page.click("#save-csv")
    return download.value.path()


def get_centre(page, selector):
    box = page.locator(selector).bounding_box()
    return np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])


def get_crosshair_position(page):
    """Return the crosshair's position in a field that is 512 px wide, and assert that it is in the viewport."""
    field, viewport = (page.locator(selector).bounding_box() for selector in ("#field-layer", "#viewport"))
    point = get_centre(page, "#crosshair")
    assert (abs(point - get_centre(page, "#viewport")) <= [viewport["width"] / 2, viewport["height"] / 2]).all()
    return ((point - [field["x"], field["y"]]) * 512 / field["width"]).round().tolist()


def wait_for_render(page):
    page.evaluate("new Promise(resolve => requestAnimationFrame(() => requestAnimationFrame(resolve)))")


def take_screenshot(page, selector):
    return np.asarray(Image.open(io.BytesIO(page.locator(selector).screenshot())).convert("RGB")).astype(float)


def test_page_opens_on_the_most_suspicious_cell_and_escapes_names(default_report, page):
    assert "For research, not diagnosis. The file has no predictions for 1 image: plain_2" in page.inner_text("header")
    assert page.inner_text("#gallery h3 a") == HTML_NAME.removesuffix("_1.png")
    assert page.locator("#field-select option").all_text_contents() == list(IMAGES)
    assert (page.locator(".thumbnail").count(), page.inner_text("#cell-name"), get_crosshair_position(page)) == (
        1,
        "SCC",
        [300, 100],
    )
    for text in ("Squamous cell carcinoma (high-grade)", "abnormal score 0.800 ≥ 0.300", "Labelled HSIL"):
        assert text in page.inner_text("#cell-summary")
    assert "needs 30 abnormal cells that the model found. There are 1 in" in page.inner_text("#rule")


def test_marker_click_shows_the_class_and_all_scores(default_report, page):
    page.click(".marker[title^='NILM 0.830']")
    assert (page.inner_text("#cell-name"), get_crosshair_position(page)) == ("NILM", [100, 100])
    scores = {name: score for name, _, score in read_table_rows(page, "#cell-scores")}
    assert scores == dict.fromkeys(RIVA.names, "0.000") | {"NILM": "0.830", "ASCH": "0.003"}
    assert "Not flagged: abnormal score 0.003 < 0.300" in page.inner_text("#cell-summary")
    page.select_option("#marker-mode", "label")
    assert sorted(page.locator(".marker").all_text_contents()) == ["HSIL", "HSIL", "NILM"]


def test_header_markers_tables_and_csv_agree(large_report, page, large_report_directory):
    table, truth = large_report
    flagged, abnormal_names = table[table.flagged == 1], RIVA.names[3:]
    assert (table.class_name == table[RIVA.names].idxmax(axis=1)).all()
    threshold = float(re.search(r"abnormal score of ([\d.]+)", page.inner_text("header"))[1])
    assert flagged.equals(table[table.abnormal >= threshold])

    true_flag_count, abnormal_count = flagged.label.isin(abnormal_names).sum(), (truth["class"] >= 3).sum()
    assert [parse_integer(page.inner_text(f"#{name}-count")) for name in ("marked", "flagged")] == [
        len(table),
        len(flagged),
    ]
    assert f"{true_flag_count} of {abnormal_count} abnormal cells are flagged" in page.inner_text("#sensitivity")
    assert f"per field: {len(flagged) - true_flag_count} in all" in page.inner_text("#false-flags")
    assert "fitted on these same fields" in page.inner_text("#metrics-source")
    expected_row = ["a recall of 50% (in use)", f"{threshold:.3f}", f"{true_flag_count / abnormal_count:.0%}"]
    assert read_table_rows(page, "#operating-points")[1] == [
        *expected_row,
        f"{(len(flagged) - true_flag_count) / 24:.1f}",
    ]

    (_, *columns), *rows = read_table_rows(page, "#confusion")
    confusion = {(row[0], name): int(text) for row in rows for name, text in zip(columns, row[1:], strict=True) if text}
    missed = Counter(RIVA.names[class_id] for class_id in truth["class"]) - Counter(table.label)
    pairs = Counter(zip(table.label.fillna("False alarm"), table.class_name, strict=True))
    assert confusion == pairs | Counter({(label, "Missed"): count for label, count in missed.items()})
    for name, truth_count, predicted_count, precision, recall, *_ in read_table_rows(page, "#classes")[1:]:
        assert (int(truth_count), int(predicted_count)) == (
            (truth["class"] == RIVA.get_class_id(name)).sum(),
            sum(table.class_name == name),
        )
        percentages = [100 * pairs[name, name] / int(total) for total in (predicted_count, truth_count)]
        assert [parse_integer(precision), parse_integer(recall)] == pytest.approx(percentages, abs=0.501)
    by_slide = table.groupby(table.image_filename.map(RIVA.get_slide)).flagged.agg(["size", "sum"])
    assert {row[0]: [int(row[2]), int(row[3])] for row in read_table_rows(page, "#slides")[1:]} == by_slide.T.to_dict(
        "list"
    )

    for name, rows in table.groupby("image_filename"):
        page.select_option("#field-select", label=name)
        assert sorted(page.locator(".marker:not(.missed)").all_text_contents()) == sorted(rows.class_name)
        assert page.locator(".marker.flagged").count() == rows.flagged.sum()
    assert pd.read_csv(download_csv(page)).equals(flagged.reset_index(drop=True))
    page.select_option("#gallery-select", label="Named HSIL")
    assert pd.read_csv(download_csv(page)).x.tolist() == table[table.class_name == "HSIL"].x.tolist()
    page.select_option("#gallery-select", "marked")
    assert download_csv(page).read_bytes() == (large_report_directory / "n.csv").read_bytes()


def test_every_count_links_to_a_gallery_of_that_size(large_report, page):
    links = page.evaluate("""() => [...document.querySelectorAll("header a, #legend a, td a")]
        .filter((link) => link.hash.startsWith("#show="))
        .map((link) => {
          link.click();
          const titles = [".thumbnail", ".marker"]
            .map((selector) => document.querySelector(`${selector}[aria-current]`).title);
          return [link.title, link.innerText, document.getElementById("gallery-count").innerText, ...titles];
        })""")
    assert len(links) > 70
    for title, count, gallery_count, thumbnail, marker in links:
        assert (parse_integer(count), thumbnail) == (parse_integer(gallery_count), marker)
        if entry := re.fullmatch(r"Labelled (\w+), (?:named )?(\w+)", title):
            assert re.match(rf"{entry[2]}\b.*labelled {entry[1]},", thumbnail, re.IGNORECASE)

    slide, _, marked, _, missed, _ = read_table_rows(page, "#slides")[2]
    page.get_by_role("link", name=slide, exact=True).last.click()
    titles = page.locator(".thumbnail").evaluate_all("thumbnails => thumbnails.map(thumbnail => thumbnail.title)")
    assert len(titles) == int(marked) + int(missed)
    assert all(f"in {slide}_" in title for title in titles)


def test_gallery_lists_all_cells_if_all_are_missed(open_new_report, page):
    assert open_new_report(PREDICTIONS.assign(conf=0.01)).empty
    assert [text.split()[0] for text in page.locator(".thumbnail").all_inner_texts()] == ["Missed"] * 4
    page.click("#confusion a[title='Labelled HSIL, missed']")
    assert (page.locator(".thumbnail").count(), get_crosshair_position(page)) == (2, [300, 100])
    assert "0.010 < 0.300" in page.inner_text("#cell-summary")


def test_back_and_reload_restore_the_selection(default_report, page):
    def expect_field(name, marker_count):
        expect(page.locator("#field-select option:checked")).to_have_text(name)
        expect(page.locator(".marker")).to_have_count(marker_count)

    page.select_option("#field-select", label="plain_1.png")
    page.select_option("#field-select", label="plain_2.png")
    expect_field("plain_2.png", 0)
    assert page.inner_text("#cell-name") == "No cell is chosen"
    page.goto("about:blank")
    page.go_back()
    expect_field("plain_2.png", 0)
    page.go_back()
    expect_field("plain_1.png", 1)
    page.reload()
    expect_field("plain_1.png", 1)
    page.go_back()
    expect_field(HTML_NAME, 4)
    page.goto(page.url + "#show=constructor&slide=99&cell=length&field=-1")
    expect_field(HTML_NAME, 4)


def test_field_pans_and_zooms_and_a_drag_does_not_select(default_report, page):
    fit_box = page.locator("#field-layer").bounding_box()
    page.click("#zoom-in", click_count=2)
    wait_for_render(page)
    assert page.locator("#field-layer").bounding_box()["width"] == pytest.approx(np.e * fit_box["width"], abs=2)
    assert get_crosshair_position(page) == [300, 100]
    page.click("#zoom-fit")
    wait_for_render(page)
    assert page.locator("#field-layer").bounding_box() == pytest.approx(fit_box, abs=1)

    page.click("#zoom-in")
    wait_for_render(page)
    width = page.locator("#field-layer").bounding_box()["width"]
    page.mouse.move(*(start := get_centre(page, ".marker[aria-current]")))
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    expect(page.locator("#field-layer")).not_to_have_js_property("offsetWidth", round(width))
    assert get_centre(page, ".marker[aria-current]") == pytest.approx(
        start, abs=2
    )  # The point under the mouse stays there.

    page.click("#zoom-out")
    wait_for_render(page)
    other_marker = ".marker[title^='NILM 0.830']"
    expect(page.locator(other_marker)).to_be_in_viewport(ratio=0.6)  # and so is its centre
    page.mouse.move(*(start := get_centre(page, other_marker)))
    page.mouse.down()
    page.mouse.move(*(start + np.array([0, -15])), steps=3)
    wait_for_render(page)
    page.mouse.up()
    assert get_centre(page, other_marker) - start == pytest.approx([0, -15], abs=2)
    assert page.inner_text("#cell-name") == "SCC"


def test_keyboard_navigation(default_report, page):
    def press_keys(*keys):
        for key in keys:
            page.keyboard.press(key)
        wait_for_render(page)

    page.focus("#gallery-select")
    press_keys("ArrowDown", "Tab", "Tab", "Tab", "ArrowRight")  # to all marked nuclei, and past the slide and the CSV
    expect(page.locator(".thumbnail[title^='NILM 0.830']")).to_be_focused()
    assert get_crosshair_position(page) == [100, 100]
    press_keys("Enter")
    expect(page.locator(".marker[title^='NILM 0.830']")).to_be_focused()
    press_keys("+", "+", "+", "End")
    assert (page.inner_text("#cell-name"), get_crosshair_position(page)) == ("Missed", [300, 300])
    before = get_centre(page, "#crosshair")
    press_keys("Shift+Tab", "ArrowRight")
    assert get_centre(page, "#crosshair") - before == pytest.approx([-60, 0], abs=1)
    press_keys("Escape")
    expect(page.locator(".thumbnail:focus")).to_have_count(1)


MIN_FONT_SIZE_SCRIPT = """() => Math.min(...[...document.querySelectorAll("body *")]
    .filter((element) => element.offsetHeight && [...element.childNodes].some((node) => node.data?.trim()))
    .map((element) => parseFloat(getComputedStyle(element).fontSize)))"""
OVERFLOWING_ELEMENTS_SCRIPT = """(selector) => [...document.querySelectorAll(selector)]
    .filter((element) => element.scrollWidth > element.clientWidth + 1)
    .map((element) => element.id || element.className)"""


def test_phone_layout_has_no_overflow_and_shows_the_selected_cell(large_report, page):
    page.set_viewport_size({"width": 390, "height": 844})
    page.check("#show-captions")
    assert page.evaluate(OVERFLOWING_ELEMENTS_SCRIPT, "html, section, .scroll-x, .scroll-y, #gallery") == []
    assert page.evaluate(MIN_FONT_SIZE_SCRIPT) >= 12
    assert page.locator(".marker span").first.bounding_box()["height"] >= 12
    page.locator(".thumbnail").nth(2).click()
    for selector in ("#cell-image", "#viewport"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)
    page.click("#back-to-gallery")
    expect(page.locator(".thumbnail[aria-current]")).to_be_in_viewport()


def test_print_layout_has_the_entire_field_and_no_scrolling(large_report, page):
    page.click("#zoom-in", click_count=3)
    wait_for_render(page)
    page.set_viewport_size({"width": 700, "height": 1000})
    page.emulate_media(media="print")
    assert (
        page.locator("#field-layer").bounding_box()["height"] <= page.locator("#viewport").bounding_box()["height"] + 1
    )
    assert page.evaluate(OVERFLOWING_ELEMENTS_SCRIPT, "html, section") == []
    for selector in ("#gallery", ".scroll-y"):
        assert page.locator(selector).evaluate("element => element.scrollHeight - element.clientHeight") <= 1
    expect(page.locator("#zoom-in")).to_be_hidden()


def test_page_without_truth(open_new_report, page):
    table = open_new_report(truth=None)
    assert (page.locator(".marker").count(), page.locator("#confusion, #sensitivity, .missed").count()) == (3, 0)
    assert "0.300 or more (not fitted)" in page.inner_text("header")
    assert "not fitted, which needs --run or --truth" in page.inner_text("#rule")
    assert (table.flagged.tolist(), table.columns[-1]) == ([1, 0, 0, 0], "flagged")


def test_page_without_marked_nuclei_shows_its_fields(open_new_report, page):
    open_new_report(PREDICTIONS.assign(conf=0.01), None)
    assert (page.inner_text("#gallery-count"), page.locator("#field-images img").count()) == ("0 cells", 1)


def test_track_b_page_has_one_class_and_the_track_b_score(open_new_report, page, riva, tmp_path):
    track_b = PREDICTIONS.drop(index=1).assign(**{"class": 0})
    table = open_new_report(track_b)
    assert table.class_name.tolist() == ["CELL"] * 4
    assert "read as Track B" in page.inner_text("header")
    assert not re.search("NILM|naming", page.inner_text("body"))
    assert (page.locator(".thumbnail").count(), page.locator(".flagged, #sensitivity").count()) == (4, 0)
    assert read_table_rows(page, "#confusion")[1:] == [["CELL", "3", "1"], ["False alarm", "1", ""]]
    score = json.loads(riva("score", tmp_path / "p.csv", tmp_path / "t.csv", "--track", "b", "--json"))
    assert page.inner_text("#map") == f"{score['map50_95']:.3f}"
    assert open_new_report(track_b, TRUTH, "--track", "a").class_name.tolist() == ["NILM"] * 4


def test_custom_class_names_are_escaped_and_ungraded_classes_are_not_flagged(open_new_report, page, tmp_path):
    names = [f"<b>type {index}" for index in range(11)]
    (tmp_path / "dataset.toml").write_text("".join(f'[[classes]]\nname = "{name}"\n' for name in names))
    assert open_new_report(PREDICTIONS.replace({"class": {7: 10}})).flagged.sum() == 0
    assert [row[0] for row in read_table_rows(page, "#legend")[1:]] == names
    page.select_option("#gallery-select", label="Labelled <b>type 5, named <b>type 10")
    assert (page.inner_text("#cell-name"), get_crosshair_position(page)) == ("<b>type 10", [300, 100])


@pytest.mark.parametrize("size", [(512, 512), (17_000, 2_000)], ids=["ordinary", "wider than WebP allows"])
def test_cell_crop_has_full_resolution(open_new_report, page, size):
    x, y = size[0] - 100, size[1] - 200
    image, stripes = Image.new("L", size, 255), np.tile(np.array([0, 0, 255, 255], np.uint8), (160, 40))
    image.paste(Image.fromarray(stripes), (x - 80, y - 80))
    open_new_report(
        make_boxes(("a.png", x, y, 0.9, 5), ("a.png", -900, 50, 0.9, 0)), None, names=["a.png"], image=image
    )
    row = take_screenshot(page, "#cell-image")[60, :, 1]
    assert np.count_nonzero(np.diff(row > 128)) in (79, 80, 81)  # 40 stripes, which a downscaled image would blur
    assert "1 cell cannot be shown, being outside a.png" in page.inner_text("header")
    assert page.locator("#size-notice").count() == (size[0] > 512)
    expect(page.locator(".marker[aria-current]")).to_be_in_viewport(ratio=0.99)
    assert page.locator(".marker[aria-current]").bounding_box()["width"] >= 12


def test_incompressible_fields_fit_the_size_limit_with_a_notice(open_new_report, page, tmp_path, monkeypatch):
    max_bytes = MAX_PAGE_BYTES * 2 // 5
    monkeypatch.setattr("riva_kit.report.build.render_page", partial(render_page, max_bytes=max_bytes))
    rng = np.random.default_rng(0)
    names = [f"one-slide_{index}.png" for index in range(300)]
    rows = [(name, 40 + 50 * column, 100, rng.uniform(0.3, 1), column + 3) for name in names for column in range(3)]
    noise = Image.fromarray(rng.integers(0, 256, (200, 200, 3), np.uint8))
    assert len(open_new_report(make_boxes(*rows), None, names=names, image=noise)) == 900
    assert 0.8 * max_bytes < (tmp_path / "r.html").stat().st_size <= max_bytes
    assert (page.inner_text("#gallery-count"), page.locator("#field-select option").count()) == ("900 cells", 300)
    assert (page.locator(".thumbnail").count(), page.locator(".thumbnail .crop small").count()) == (100, 0)
    page.locator(".load-more").evaluate("button => { while (!button.hidden) button.click(); }")
    low_resolution_count = page.locator(".thumbnail .crop small").count()
    assert f"{low_resolution_count:,} of 900 cells have no close-up at full resolution" in page.inner_text(
        "#size-notice"
    )


def test_least_suspicious_fields_are_omitted_if_the_budget_is_exhausted(page, tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (100, 100, 3), np.uint8))
    images = write_images(tmp_path / "images", [f"{index}.png" for index in range(500)], noise)
    predictions = make_boxes(*[(name, 50, 50, 0.4 + index / 1000, 5) for index, name in enumerate(images)])
    text = render_page(Report("many", PredictedFields(RIVA, predictions, None), images), max_bytes=2_300_000)
    assert (tmp_path / "r.html").write_bytes(text.encode()) <= 2_300_000
    load_page(page, tmp_path / "r.html")
    assert re.search(r"no picture of the least suspicious \d+ fields", page.inner_text("#size-notice"))
    page.select_option("#field-select", label="0.png")
    assert page.inner_text("#field-count") == "1 marked, 1 flagged; picture left out"


@pytest.mark.parametrize(
    ("interval", "expected_text"),
    [
        ([0.001, 0.04], "the ensemble is better"),
        ([-0.01, 0.04], "is -0.010 to +0.040. That includes zero"),
        ([-0.04, -0.01], "solo alone is better"),
        (None, "It has no interval"),
    ],
)
def test_ensemble_is_highlighted_only_if_its_gain_is_significant(page, tmp_path, interval, expected_text):
    scores = {name: StoredScore(map50_95=0.3, map50=0.4, on="val") for name in ("solo", "ensemble")}
    models = ModelResults(scores, {}, EnsembleGain("solo", 0.02, interval, "slides"), [])
    images = write_images(tmp_path / "images", IMAGES, Image.new("RGB", (512, 512)))
    report = Report("run", PredictedFields(RIVA, PREDICTIONS, None), images, models=models)
    (tmp_path / "r.html").write_text(render_page(report), encoding="utf-8")
    load_page(page, tmp_path / "r.html")
    assert expected_text in page.inner_text("#ensemble-gain")
    assert page.locator("#models .highlighted").count() == (expected_text == "the ensemble is better")


def test_dry_run_report_has_the_gain_that_riva_score_computes(best_demo, page, riva):
    load_page(page, best_demo / "report.html")
    for text in ("synthetic", "centre", "classifier", "lost to naming", "False alarm", "Training curves"):
        assert text in page.inner_text("body")
    run = Run(best_demo / "run")
    scores = read_run_manifest(run.root).scores
    best = max([name for name in scores if name != "ensemble"], key=lambda name: scores[name].map50_95)
    files = [run.get_predictions_file("ensemble"), run.truth_file, "--against", run.get_predictions_file(best)]
    gain = json.loads(riva("score", *files, "--json"))["against"]
    assert f"{best}, is {gain['difference']:+.3f} mAP50-95" in page.inner_text("#ensemble-gain")
    assert "is {:+.3f} to {:+.3f}".format(*gain["interval"]) in page.inner_text("#ensemble-gain")


def test_run_adds_training_curves_and_held_out_metrics(best_demo, open_new_report, page, tmp_path):
    run = Run(shutil.copytree(best_demo / "run", tmp_path / "run"))
    history = [
        {"stage": stage, "step": step, "seconds": 0.5 * step, "loss": 1 / step, "learning_rate": 1e-3}
        for stage in ("pretraining", "training")
        for step in (1, 2, 3)
    ]
    for model, records in {"centre": history, "classifier": [], "probe": []}.items():
        for fold in read_model_manifest(run.get_model_directory(model)).folds:
            details = run.get_model_directory(model) / f"{fold}.json"
            details.write_text(json.dumps(json.loads(details.read_text()) | {"history": records}))

    def read_metrics():
        return re.findall(r"[\d.]+", page.inner_text("#sensitivity") + page.inner_text("#false-flags"))

    load_page(page, best_demo / "report.html")
    val_metrics = read_metrics()

    open_new_report(PREDICTIONS, None, "--run", run.root)
    assert page.locator("#training figcaption").all_inner_texts() == ["centre pretraining", "centre training"]
    assert page.locator("#training img").evaluate_all("plots => plots.every(plot => plot.naturalWidth > 0)")
    assert "classifier has no recorded curve" in page.inner_text("#training")
    assert read_metrics() == val_metrics
    assert "on held-out fields" in page.inner_text("#sensitivity")
    assert "those of the run's" in page.inner_text("#metrics-source")
