"""The importers' contract: every object is accounted for, and an ambiguous file is resolved or rejected."""

import json
import unicodedata
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from riva_kit.data.boxes import to_stored_frame, to_upright_frame
from riva_kit.data.dataset import RIVA
from riva_kit.data.images import read_image
from riva_kit.data.importers import coco, yolo
from riva_kit.data.importers.annotations import ObjectCounts
from riva_kit.data.importers.images import write_fields
from riva_kit.data.importers.pipeline import ImportOptions, convert_annotations
from riva_kit.data.tables import read_cells
from riva_kit.messages import UserError
from tests.inference.pyramids import write_z_stack

SIDE = 400
CELLS = [(100, 120, "HSIL"), (200, 300, "NILM"), (320, 80, "LSIL")]
NAMES = [name for _, _, name in CELLS]


class Result(NamedTuple):
    cells: list  # x, y and the class name
    splits: dict  # each split's image names
    output: str
    field_sources: dict


@pytest.fixture
def run_import(tmp_path, monkeypatch, capsys):
    """Write `files` and blank `images`, and import `source`, which by default is the first file.

    The data directory is not written: tests/data/test_import.py covers that.
    """
    monkeypatch.chdir(tmp_path)

    def run_import(files, source=None, images=("images/a.png",), image_source="images", **options):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        for name in images:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("1", (SIDE, SIDE)).save(tmp_path / name)
        converted = convert_annotations(
            Path(source or next(iter(files))), Path(image_source), Path("out"), ImportOptions(**options)
        )
        rows = [row for fields in converted.splits.values() for row in fields.cells.itertuples(index=False)]
        cells = sorted((round(row.x, 2), round(row.y, 2), converted.dataset.names[row[-1]]) for row in rows)
        splits = {name: sorted(fields.images) for name, fields in converted.splits.items() if len(fields)}
        return Result(cells, splits, f"{capsys.readouterr().err}{converted.summary}\n", converted.field_sources)

    return run_import


def make_table(header, make_row, cells=CELLS):
    separator = "\t" if "\t" in header else ","
    return "\n".join([header, *(separator.join(map(str, make_row(*cell))) for cell in cells)])


def make_coco(make_entry=lambda x, y, name: {"bbox": [x - 20, y - 20, 40, 40]}, **overrides):
    entries = [{"image_id": 1, "category_id": NAMES.index(cell[2]), **make_entry(*cell)} for cell in CELLS]
    categories = [{"id": index, "name": name} for index, name in enumerate(NAMES)]
    return {"images": [{"id": 1, "file_name": "a.png"}], "categories": categories, "annotations": entries} | overrides


def make_ring(x, y, radius=20):
    return [[x - radius, y - radius], [x + radius, y - radius], [x + radius, y + radius], [x - radius, y + radius]]


def make_feature(x, y, name=None, radius=20, **properties):
    properties |= {"classification": {"name": name}} if name else {}
    geometry = {"type": "Polygon", "coordinates": [make_ring(x, y, radius)]}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def make_voc(filename="a.png", cells=CELLS, size=(SIDE, SIDE)):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    objects = (f"<object><name>{c}</name>{box.format(x - 20, y - 20, x + 20, y + 20)}</object>" for x, y, c in cells)
    header = f"<filename>{filename}</filename><size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f'<?xml version="1.0" encoding="utf-8"?><annotation>{header}{"".join(objects)}</annotation>'


def make_labelme(shape_type, make_points, extra_shapes=()):
    shapes = [{"label": name, "shape_type": shape_type, "points": make_points(x, y)} for x, y, name in CELLS]
    return {"shapes": [*shapes, *extra_shapes], "imagePath": "..\\images\\a.png", "imageWidth": 400, "imageHeight": 400}


def make_yolo(make_numbers=lambda x, y: [x, y, 0.1, 0.1], names=NAMES):
    rows = ([names.index(name), *make_numbers(x / SIDE, y / SIDE)] for x, y, name in CELLS)
    return "\n".join(" ".join(map(str, row)) for row in rows)


def make_task(make_values, image="a.png", cells=CELLS):
    results = [
        {"id": x, "from_name": control, "value": {"x": x / 4, "y": y / 4, **value}}
        for x, y, name in cells
        for control, value in make_values(name).items()
    ]
    return {"data": {"image": image}, "annotations": [{"result": results}]}


def make_mask(x, y, name):
    """An uncompressed RLE of a 10 x 10 square. The order is column-major."""
    counts = [(x - 5) * SIDE + y - 5, *[10, SIDE - 10] * 9, 10]
    return {"iscrowd": 1, "segmentation": {"counts": [*counts, SIDE**2 - sum(counts)], "size": [SIDE, SIDE]}}


YAML = f"names: {NAMES}\n"
OTHER_YAML = "names: [cat, dog, bird]\n"
QUPATH_HEADER = "Image\tObject type\tClassification\tParent\tROI\tCentroid X {0}\tCentroid Y {0}"
EQUIVALENT_INPUTS = {
    "labelme points": {"in/a.json": make_labelme("point", lambda x, y: [[x, y]])},
    "labelme circles": {"in/a.json": make_labelme("circle", lambda x, y: [[x, y], [x + 12, y - 16]])},
    "labelme reversed rectangles": {"in/a.json": make_labelme("rectangle", lambda x, y: make_ring(x, y)[2::-2])},
    "labelme named after its annotator": {"in/ann.json": make_labelme("polygon", make_ring)},
    "VOC": {"in/a.xml": make_voc(), "in/ImageSets/Main/HSIL_train.txt": "001 1"},
    "VOC with a stale filename and no size": {"in/a.xml": make_voc("old.jpg", size=(0, 0))},
    "CSV for each image": {"in/a.png.csv": make_table(",label,x,y", lambda x, y, c: [0, c, x, y])},
    "CSV with unknown headers": {"in/t.csv": make_table("Bild,Befund,x,y", lambda x, y, c: ["a.png", c, x, y])},
    "CSV with shapes": {"in/a.csv": make_table("type,main_class,x,y", lambda x, y, c: ["rectangle", c, x, y])},
    "CSV with row numbers": {"in/a.csv": make_table("label,cell_type,x,y", lambda x, y, c: [x, c, x, y])},
    "CSV with a slide's diagnosis": {"in/a.csv": make_table("diagnosis,label,x,y", lambda x, y, c: ["SCC", c, x, y])},
    "CSV with left and top": {
        "in/a.csv": make_table("label,left,top,width,height", lambda x, y, c: [c, x - 20, y - 20, 40, 40])
    },
    "QuPath table as text": {
        "in/Detections.txt": make_table(
            QUPATH_HEADER.format("px"), lambda x, y, c: ["a.png", "Cell", c, "SCC", "Polygon", x, y]
        )
    },
    "COCO with numbers as strings": {
        "in/c.json": make_coco(
            lambda x, y, c: {"bbox": [str(x - 20), str(y - 20), "40", "40.0"], "iscrowd": "0", "image_id": "1"},
            images=[{"id": 1.0, "file_name": "a.png", "width": "400.0", "height": "400"}],
        )
    },
    "COCO masks flagged as crowds": {"in/c.json": make_coco(make_mask)},
    "COCO with the class as an attribute": {
        "in/c.json": make_coco(
            lambda x, y, c: {"bbox": [x - 9, y - 9, 18, 18], "category_id": 1, "attributes": {"dx": c, "ok": True}},
            categories=[{"id": 1, "name": "cell"}],
        )
    },
    "Label Studio's COCO keypoints": {
        "in/c.json": make_coco(
            categories=[{"id": 0, "name": "default", "keypoints": ["SCC", *NAMES]}],
            annotations=[
                {
                    "image_id": 1,
                    "category_id": 0,
                    "bbox": [100, 80, 220, 220],
                    "keypoints": [0, 0, 0, 100, 120, 2, 200, 300, 2, 320, 80, 2],
                }
            ],
        )
    },
    "Label Studio choices": {
        "in/t.json": [make_task(lambda c: {"point": {"keypointlabels": ["Cell"]}, "grade": {"choices": [c]}})]
    },
    "Label Studio labels beside other choices": {
        "in/t.json": [make_task(lambda c: {"point": {"keypointlabels": [c]}, "focus": {"choices": [c[0]]}})]
    },
    "GeoJSON with a class property": {"in/a.geojson": [make_feature(x, y, id=x, type_str=c) for x, y, c in CELLS]},
    "YOLO with Label Studio's ids": {
        "in/labels/a.txt": make_yolo(),
        "in/classes.txt": "\n".join(sorted(NAMES)),
        "in/notes.json": {"categories": [{"id": NAMES.index(name), "name": name} for name in sorted(NAMES)]},
    },
    "YOLO beside other YAML files": {
        "in/labels/a.txt": make_yolo(),
        "in/data.yaml": YAML,
        "in/._data.yaml": "\0\5\26\7",
        "in/animals.yaml": OTHER_YAML,
        "in/chart.yaml": "a: {{ b }} c",
        "coco.yaml": OTHER_YAML + "train: train2017",
    },
    "YOLO with a class list below an unrelated data.yaml": {
        "in/a.txt": make_yolo(),
        "in/classes.txt": "\n".join(NAMES),
        "data.yaml": OTHER_YAML,
    },
    "YOLO with another root": {"in/data.yaml": YAML + "path: ../set", "set/labels/a.txt": make_yolo()},
    "YOLO with a stale root": {"in/data.yaml": YAML + "path: /gone\ntrain: images", "in/labels/a.txt": make_yolo()},
    "YOLO with another machine's paths": {
        "in/cells.yaml": YAML + "train: /content/cells/images/train",
        "in/labels/train/a.txt": make_yolo(),
    },
    "YOLO keypoints": {"in/a.txt": make_yolo(lambda x, y: [x, y, 0.1, 0.1, x, y, 2, 0, 0, 0]), "in/data.yaml": YAML},
    "YOLO keypoints with no visibility": {
        "in/a.txt": make_yolo(lambda x, y: [x, y, 0.1, 0.1, x + 0.01, y]),
        "in/data.yaml": YAML,
    },
    "YOLO outlines with a confidence": {
        "in/a.txt": make_yolo(lambda x, y: [*np.ravel(make_ring(x, y, 0.05)), 0.9]),
        "in/data.yaml": YAML,
    },
}


@pytest.mark.parametrize("files", EQUIVALENT_INPUTS.values(), ids=EQUIVALENT_INPUTS)
def test_input_gives_the_expected_cells(run_import, files):
    result = run_import(files, source="in")
    assert result.cells == CELLS
    assert "3 objects: 3 cells imported\n" in result.output


CORNERS = make_coco(lambda x, y, c: {"bbox": [x - 20, y - 20, x + 20, y + 20]})
AMBIGUOUS_INPUTS = {
    "COCO corners": ({"in/c.json": CORNERS}, "corner and the size.*two opposite corners", ["--box-format", "xyxy"]),
    "CSV sizes under corner headers": (
        {"in/a.csv": make_table("label,x1,y1,x2,y2", lambda x, y, c: [c, x - 20, y - 20, 40, 40])},
        "two opposite corners.*corner and the size",
        ["--box-format", "xywh"],
    ),
    "two class columns": (
        {"in/a.csv": make_table("label,review,x,y", lambda x, y, c: [c.replace("LSIL", "SCC"), c, x, y])},
        r"label \(HSIL, NILM, SCC\), review \(HSIL, NILM, LSIL\)",
        ["--class-column", "Review"],
    ),
    "microns": (
        {"in/a.csv": make_table("label,X (µm),Y (µm)", lambda x, y, c: [c, x / 4, y / 4])},
        "microns, not pixels",
        ["--microns-per-pixel", "0.25"],
    ),
}


@pytest.mark.parametrize(("files", "message", "options"), AMBIGUOUS_INPUTS.values(), ids=AMBIGUOUS_INPUTS)
def test_ambiguity_error_names_both_interpretations_and_a_working_option(run_import, riva, files, message, options):
    with pytest.raises(UserError, match=f"{message}.*{options[0]}"):
        run_import(files, source="in")
    assert "3 objects: 3 cells imported" in riva("import", "in", "--images", "images", "--out", "out", *options)
    cells = read_cells(Path("out/annotations/train.csv"))
    assert [(row.x, row.y, RIVA.names[row[-1]]) for row in cells.itertuples(index=False)] == CELLS


def test_top_left_corners_under_centre_headers_are_rejected(run_import):
    files = {"a.csv": "x,y,width,height\n0,10,30,20\n200,200,50,60"}
    with pytest.raises(UserError, match=r"centre and the size.*top left corner"):
        run_import(files)
    assert run_import(files, box_format="xywh").cells == [(15, 20, "CELL"), (225, 230, "CELL")]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"in/a.txt": make_yolo(), "in/data.yaml": YAML, "in/classes.txt": "NILM\nHSIL\nLSIL"},
            r"Class 0 is NILM in .*classes.txt, but HSIL in .*data.yaml",
        ),
        ({"in/a.txt": "0 .5 .5 .1 .1 .5 .5\n0 .2 .2 .21 .2 .2 .21"}, "may be an outline, or a box with keypoints"),
        ({"in/a.xml": make_voc("b.png")}, "named after the image a, but states the image b.png"),
        ({"in/a.xml": "<annotation><object>"}, "not valid XML"),
        ({"in/a.xml": "<annotation><object/></annotation>"}, "object 1 has no bndbox"),
        ({"in/a.tsv": "Parent\tROI\tNum points\tx\ty\nImage\tPoints\t7\t50\t50"}, "row 2: it is the centroid of 7"),
        ({"in/a.geojson": [make_feature(200, 200, radius=150)]}, r"0 cells imported, 1 left out \(1 region\)"),
        ({"in/a.geojson": [make_feature(200, 200, radius=r) for r in (160, 170, 180)]}, r"3 left out \(3 regions\)"),
        ({"in/a.geojson": [make_feature(200, 200, "Tumor", 100)]}, r"0 cells imported, 1 left out \(1 region\)"),
    ],
)
def test_error_names_the_cause(run_import, files, message):
    with pytest.raises(UserError, match=message):
        run_import(files, source="in", images=["images/a.png", "images/b.png"])


FEATURES = [make_feature(*cell) for cell in CELLS]
TASK = make_task(lambda name: {"point": {"keypointlabels": [name]}})
BRUSH = {"type": "brushlabels", "value": {"rle": [0], "brushlabels": ["HSIL"]}}
TWO_IMAGES = [{"id": 1, "file_name": "a.png"}, {"id": 2, "file_name": "b.png"}]
PARTLY_IMPORTED_INPUTS = {
    "1 ignored (*) object": {"in/a.geojson": [*FEATURES, make_feature(30, 30, "Ignore*")]},
    "1 region": {"in/a.geojson": [*FEATURES, make_feature(200, 200, radius=90)]},
    "1 exact duplicate": {"in/a.xml": make_voc(cells=[*CELLS, CELLS[0]])},
    "1 line": {
        "in/a.json": make_labelme("polygon", make_ring, [{"label": "a", "shape_type": "line", "points": [[1, 1]] * 2}])
    },
    "1 unlabelled task": {"in/t.json": [{"data": {"image": "b.png"}}, TASK]},
    "1 brushlabels result": {"in/t.json": [TASK, {"data": {"image": "b.png"}, "annotations": [{"result": [BRUSH]}]}]},
    "1 unlabelled task, COCO": {"in/c.json": make_coco(images=TWO_IMAGES, info={"contributor": "Label Studio"})},
    "1 unlabelled task, YOLO": {
        "in/labels/a.txt": make_yolo(),
        "in/labels/b.txt": "",
        "in/notes.json": {"categories": [{"id": index, "name": name} for index, name in enumerate(NAMES)]},
    },
    "1 region, table": {
        "in/t.tsv": make_table(
            QUPATH_HEADER.format("px"),
            lambda x, y, c: ["a.png", "Cell" if c else "Annotation", c, "Image", "Polygon", x, y],
            [*CELLS, (200, 200, "")],
        )
    },
}


@pytest.mark.parametrize("reason", PARTLY_IMPORTED_INPUTS)
def test_excluded_object_is_counted(run_import, reason):
    result = run_import(PARTLY_IMPORTED_INPUTS[reason], source="in", images=["images/a.png", "images/b.png"])
    assert result.cells == CELLS
    assert f"4 objects: 3 cells imported, 1 left out ({reason.partition(',')[0]})" in result.output
    assert result.splits == {"train": ["a.png"]}


def test_parser_that_loses_an_object_stops_the_import(run_import, monkeypatch):
    def parse_all_but_one(content, path, parse=coco.parse_content):
        annotations = parse(content, path)
        annotations.items.pop()
        return annotations

    monkeypatch.setattr(coco, "parse_content", parse_all_but_one)
    with pytest.raises(RuntimeError, match="3 objects: 2 cells imported"):
        run_import({"c.json": make_coco()})
    with pytest.raises(RuntimeError, match="do not add up"):
        ObjectCounts(3, Counter(region=1)).format_summary(3)


def test_image_listed_for_each_annotator_is_merged(run_import):
    content = make_coco(lambda x, y, c: {"bbox": [x - 22, y - 20, 40, 40]})
    content["images"].append({"id": 2, "file_name": "a.png"})
    content["annotations"] += make_coco(lambda x, y, c: {"bbox": [x - 18, y - 20, 40, 40], "image_id": 2})[
        "annotations"
    ]
    result = run_import({"c.json": content})
    assert result.cells == CELLS
    assert "6 objects: 3 cells imported, 3 merged" in result.output


def test_small_boxes_are_merged_at_the_requested_box_size(run_import):
    files = {
        f"in/{shift}.json": make_coco(lambda x, y, c, shift=shift: {"bbox": [x - 5 + shift, y - 5, 10, 10]})
        for shift in (-4, 4)
    }
    assert run_import(files, source="in", box_size=(100, 100)).cells == CELLS


def test_object_type_is_not_a_class(run_import):
    assert run_import({"a.geojson": [make_feature(50, 50, object_type="detection")]}).cells == [(50, 50, "CELL")]


def test_yaml_of_another_root_gives_no_names(run_import):
    files = {"in/a.txt": make_yolo(), "data.yaml": OTHER_YAML + "path: pets\ntrain: labels", "pets/labels/a.txt": ""}
    assert [name for _, _, name in run_import(files, source="in").cells] == ["0", "1", "2"]


@pytest.mark.parametrize(("stem", "has_note"), [("a", False), ("b", True)])
def test_file_named_after_another_image_is_applied_to_the_only_image_with_a_note(run_import, stem, has_note):
    result = run_import({f"{stem}.xml": make_voc(f"{stem}.png")})
    assert result.cells == CELLS
    assert ("is not named after a.png" in result.output) == has_note


def test_labelme_group_is_one_cell(run_import):
    shapes = [{"label": "HSIL", "group_id": 1, "points": make_ring(x, 50, 5)} for x in (40, 80)]
    assert run_import({"a.json": {"shapes": shapes}}).cells == [(60, 50, "HSIL")]


def test_each_yolo_directory_uses_its_local_class_list(run_import):
    files = {}
    for directory, names in (("p", NAMES), ("q", NAMES[::-1])):
        files |= {
            f"images/{directory}/a.txt": make_yolo(names=names),
            f"images/{directory}/classes.txt": "\n".join(names),
        }
    result = run_import(files, source="images", images=["images/p/a.png", "images/q/a.png"])
    assert result.cells == sorted(CELLS * 2)
    assert "give no slides" not in result.output


@pytest.mark.parametrize("val_entry", ["images/second", "../images/second", "val_list.txt", "[images/second]"])
def test_yaml_gives_the_root_and_the_split(run_import, val_entry):
    names = ["first/p_1", "second/q_1", "second/r_1"]
    files = {"config/cells.yaml": f"{YAML}path: ../set\ntrain: images/first\nval: {val_entry}"}
    files |= {f"set/labels/{name}.txt": make_yolo() for name in [*names, "predicted/p_1"]}
    files["set/val_list.txt"] = "./images/second/q_1.png\n./images/second/r_1.png"
    result = run_import(files, images=[f"set/images/{name}.png" for name in names], image_source="set")
    assert result.splits == {"train": ["p_1.png"], "val": ["q_1.png", "r_1.png"]}


@pytest.mark.parametrize("seed", range(3))
def test_outlines_are_never_read_as_keypoints(seed):
    rng = np.random.default_rng(seed)
    for vertex_count in (3, 4, 5, 8):
        angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False) + rng.uniform(0, 2 * np.pi, (30, 1))
        outlines = rng.uniform(0, 1, (30, 1, 2)) + 0.05 * np.dstack([np.cos(angles), np.sin(angles)])
        rows = [yolo.Row(None, 1, "0", outline.clip(0, 1).ravel().tolist()) for outline in outlines]
        assert not yolo._has_keypoints(rows, None)


def test_none_and_na_are_classes_and_unicode_forms_are_one(run_import):
    names = ["None", "NA", "Célula", unicodedata.normalize("NFD", "Célula")]
    cells = [(50 * index + 50, 50, name) for index, name in enumerate(names)]
    result = run_import({"a.csv": make_table("x,y,label", lambda *cell: cell, cells)})
    assert [name for _, _, name in result.cells] == ["None", "NA", "Célula", "Célula"]


def test_object_numbers_are_not_classes(run_import):
    result = run_import({"a.csv": make_table("x,y,label", lambda n: [30 * n, 200, n], [(n,) for n in range(1, 11)])})
    assert {name for _, _, name in result.cells} == {"CELL"}
    assert "If one of label (1, 2, 3 and 7 more) has them" in result.output


def test_microns_use_the_recorded_pixel_size(run_import, tmp_path):
    tifffile.imwrite(tmp_path / "a.ome.tif", np.zeros((SIDE, SIDE), np.uint8), metadata={"PhysicalSizeX": 0.5})
    table = make_table(
        QUPATH_HEADER.format("µm"), lambda x, y, c: ["a.ome.tif", "Cell", c, "", "Polygon", x / 2, y / 2]
    )
    assert run_import({"t.tsv": table}, image_source="a.ome.tif").cells == CELLS


@pytest.mark.parametrize("orientation", range(1, 9))
def test_qupath_annotations_follow_the_exif_orientation(run_import, tmp_path, orientation):
    image, exif = Image.new("RGB", (300, 200)), Image.Exif()
    image.paste("white", (240, 30, 260, 50))
    exif[ExifTags.Base.Orientation] = orientation
    image.save(tmp_path / "a.jpg", exif=exif)
    result = run_import({"a.geojson": [make_feature(250, 40, "HSIL")]}, images=[], image_source="a.jpg")
    rows, columns = np.nonzero(read_image(tmp_path / "a.jpg")[..., 0] > 127)
    assert result.cells == [(columns.mean() + 0.5, rows.mean() + 0.5, "HSIL")]
    box = np.array([[250.0, 40, 10, 30]])
    assert (to_stored_frame(to_upright_frame(box, orientation, (300, 200)), orientation, (300, 200)) == box).all()


def test_stated_size_shows_that_exif_was_ignored(run_import, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # 90 degrees clockwise
    Image.new("RGB", (300, 200)).save(tmp_path / "a.jpg", exif=exif)
    files = {"a.xml": make_voc("a.jpg", [(250, 40, "HSIL")], (300, 200))}
    assert run_import(files, images=[], image_source="a.jpg").cells == [(160, 250, "HSIL")]


def test_qupath_annotations_keep_their_plane(run_import, tmp_path):
    write_z_stack(tmp_path / "a.svs", [np.full((SIDE, SIDE, 3), value, np.uint8) for value in (50, 120, 200)])
    features = [make_feature(100, 100, "HSIL"), make_feature(300, 300, "NILM")]
    features[1]["geometry"]["plane"] = {"c": -1, "z": 2, "t": 0}
    (field_source,) = run_import({"a.geojson": features}, images=[], image_source="a.svs").field_sources.values()
    write_fields({tmp_path / "field.png": field_source})
    pixels = read_image(tmp_path / "field.png")
    assert [pixels[100, 100, 0], pixels[300, 300, 0]] == pytest.approx([50, 200], abs=2)
