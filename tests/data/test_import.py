"""`riva import` from the command line to the data directory."""

import json

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image

from riva_kit.data.annotators import merge_annotations
from riva_kit.data.check import load_data, require_one_box_size
from riva_kit.data.dataset import RIVA, read_dataset
from riva_kit.data.images import read_image
from riva_kit.data.tables import read_cells
from tests.support import read_contents

WIDTH, HEIGHT = 400, 200
CELLS = [
    ("p_1.png", 100, 50, "NILM"),
    ("p_1.png", 300, 120, "ASC-US"),
    ("p_2.png", 200, 100, "HSIL"),
    ("q_1.png", 60, 140, "NILM"),
    ("r_1.png", 340, 60, "ASC-US"),
]
NAMES, LABELS = sorted({cell[0] for cell in CELLS}), ["HSIL", "NILM", "ASC-US"]
EXPECTED = sorted([name, x, y, 100, 100, RIVA.get_class_id(label)] for name, x, y, label in CELLS)


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def write_images(directory, names):
    for number, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (WIDTH, HEIGHT), (number, 0, 0)).save(directory / name)


@pytest.fixture
def run_import(tmp_path, capsys):
    """Import into tmp_path/out, and return the cells, and stdout with stderr."""
    from riva_kit.cli import main

    def run_import(annotations, *options, names=NAMES, images="smears"):
        write_images(tmp_path / "smears", names)
        main([*map(str, ["import", annotations, "--images", tmp_path / images, "--out", tmp_path / "out", *options])])
        cells = pd.concat(read_cells(tmp_path / f"out/annotations/{split}.csv") for split in ("train", "val"))
        return sorted(cells.round(2).to_numpy().tolist()), "".join(capsys.readouterr())

    return run_import


def get_cells(name):
    return [cell[1:] for cell in CELLS if cell[0] == name]


def write_csv(directory, header="file,X,Y,label", row="{0},{1},{2},{3}", cells=CELLS):
    return write_file(directory / "cells.csv", "\n".join([header, *(row.format(*cell) for cell in cells)]))


def make_coco(make_shape=lambda x, y: {"bbox": [x - 50, y - 50, 100, 100]}, cells=CELLS):
    return {
        "images": [{"id": i, "file_name": f"x/{n}", "width": WIDTH, "height": HEIGHT} for i, n in enumerate(NAMES)],
        "categories": [{"id": i + 7, "name": label} for i, label in enumerate(LABELS)],
        "annotations": [
            {"image_id": NAMES.index(name), "category_id": LABELS.index(label) + 7, **make_shape(x, y)}
            for name, x, y, label in cells
        ],
    }


def make_square(x, y, radius=50):
    return [[x - radius, y - radius], [x + radius, y - radius], [x + radius, y + radius], [x - radius, y + radius]]


def write_yolo(
    directory, make_numbers=lambda x, y: [x / WIDTH, y / HEIGHT, 100 / WIDTH, 100 / HEIGHT], names_file="data.yaml"
):
    for name in NAMES:
        lines = [" ".join(map(str, [LABELS.index(label), *make_numbers(x, y)])) for x, y, label in get_cells(name)]
        write_file((directory / "labels" / name).with_suffix(".txt"), "\n".join(lines) + "\n")
    write_file(directory / names_file, f"names: {LABELS}" if names_file == "data.yaml" else "\n".join(LABELS))
    return directory / "labels"


def write_label_studio(directory, make_values, address="/data/upload/3/0a1b2c3d-{}"):
    def make_annotation(name):
        sizes = {"original_width": WIDTH, "original_height": HEIGHT}
        values = [(x, value) for x, y, label in get_cells(name) for value in make_values(x / 4, y / 2, [label])]
        return {"result": [{"id": x, "value": value, **sizes} for x, value in values]}

    return write_file(
        directory / "x.json", [{"data": {"img": address.format(n)}, "annotations": [make_annotation(n)]} for n in NAMES]
    )


def make_feature(shape, coordinates, label=None, object_type="annotation", image=None):
    properties = {"objectType": object_type} | ({"classification": {"name": label}} if label else {})
    properties |= {"metadata": {"image_filename": image}} if image else {}
    return {"type": "Feature", "geometry": {"type": shape, "coordinates": coordinates}, "properties": properties}


def write_qupath(directory, make_object):
    for name in NAMES:
        write_file(
            (directory / "objects" / name).with_suffix(".geojson"), [make_object(*cell) for cell in get_cells(name)]
        )
    return directory / "objects"


def make_cell_object(x, y, label):
    nucleus = {"type": "Polygon", "coordinates": [make_square(x, y, 6)]}
    return make_feature("Polygon", [make_square(x + 9, y, 30)], label, "cell") | {"nucleusGeometry": nucleus}


EXPORT = [make_feature("Polygon", [make_square(x, y)], label, "detection", name) for name, x, y, label in CELLS]
FORMATS = {
    "points": write_csv,
    "points from Excel": lambda root: write_csv(root, "Class;Image;Center X;Center Y", "{3};D:\\a\\{0};{1},0;{2},0"),
    "points with their images' size": lambda root: write_csv(
        root, "file,x,y,label,width,height", "{0},{1},{2},{3},400,200"
    ),
    "corners": lambda root: write_csv(
        root,
        "filename,width,height,class,xmin,ymin,xmax,ymax",
        "{0},400,200,{1},{2},{3},{4},{5}",
        [(name, label, x - 50, y - 50, x + 50, y + 50) for name, x, y, label in CELLS],
    ),
    "CRIC": lambda root: write_csv(
        root,
        "image_id,image_filename,image_doi,cell_id,bethesda_system,nucleus_x,nucleus_y",
        "{4},{0},null,1,{3},{1},{2}",
        [(*c[:3], c[3].replace("NILM", "Negative for intraepithelial lesion"), 2 * NAMES.index(c[0])) for c in CELLS],
    ),
    "RIVA": lambda root: write_file(
        root / "annotations.json",
        {n[:-4]: {"one": [{"x": x / 4, "y": y / 2, "keypointlabels": c} for x, y, c in get_cells(n)]} for n in NAMES},
    ),
    "COCO": lambda root: write_file(root / "any.name", make_coco()),
    "COCO outlines": lambda root: write_file(
        root / "c.json", make_coco(lambda x, y: {"segmentation": [np.ravel(make_square(x, y)).tolist()]})
    ),
    "COCO keypoints": lambda root: write_file(
        root / "c.json", make_coco(lambda x, y: {"keypoints": [0, 0, 0, x, y, 2]})
    ),
    "YOLO": write_yolo,
    "YOLO by its YAML": lambda root: write_yolo(root).parent / "data.yaml",
    "YOLO outlines": lambda root: write_yolo(
        root, lambda x, y: np.divide(make_square(x, y), [WIDTH, HEIGHT]).ravel(), "classes.txt"
    ),
    "Label Studio points": lambda root: write_label_studio(
        root, lambda x, y, c: [{"x": x, "y": y, "width": 1, "keypointlabels": c}]
    ),
    "Label Studio rotated rectangles": lambda root: write_label_studio(
        root,
        lambda x, y, c: [{"x": x + 12.5, "y": y - 25, "width": 25, "height": 50, "rotation": 90, "rectanglelabels": c}],
    ),
    "Label Studio ellipses, labelled separately": lambda root: write_label_studio(
        root,
        lambda x, y, c: [{"x": x, "y": y, "radiusX": 12.5, "radiusY": 25}, {"labels": c}],
        "/data/local-files/?d=a%20b/{}",
    ),
    "QuPath points": lambda root: write_qupath(root, lambda x, y, label: make_feature("MultiPoint", [[x, y]], label)),
    "QuPath cells": lambda root: write_qupath(root, make_cell_object),
    "the kit's export": lambda root: write_file(root / "c.geojson", {"type": "FeatureCollection", "features": EXPORT}),
}


@pytest.mark.parametrize("write_input", FORMATS.values(), ids=FORMATS)
def test_every_format_gives_the_same_cells_in_a_valid_data_directory(tmp_path, run_import, write_input):
    assert run_import(write_input(tmp_path / "in"))[0] == EXPECTED
    data = load_data(tmp_path / "out")
    require_one_box_size(data)
    assert data.dataset.classes == RIVA.classes
    slide_of = read_dataset(tmp_path / "out").get_slide
    assert not {*map(slide_of, data.train.images)} & {*map(slide_of, data.val.images)}
    assert slide_of("p_1.png") == slide_of("p_2.png")


def test_annotators_are_merged_by_distance_and_majority(tmp_path, run_import):
    annotations = {
        "a": [(100, 100, "NILM"), (108, 100, "INFL"), (300, 50, "NILM")],
        "b": [(97, 100, "NILM"), (304, 50, "LSIL")],
        "c": [(100, 94, "HSIL"), (200, 150, "ENDO")],
    }
    release = {
        r: [{"x": x / 4, "y": y / 2, "keypointlabels": c} for x, y, c in points] for r, points in annotations.items()
    }
    cells, output = run_import(write_file(tmp_path / "a.json", {"p_1": release}))
    # One annotator's two annotations stay two cells, and a tie goes to the higher grade.
    assert [[x, y, RIVA.names[c]] for _, x, y, _, _, c in cells] == [
        [99, 98, "NILM"],
        [108, 100, "INFL"],
        [200, 150, "ENDO"],
        [302, 50, "LSIL"],
    ]
    assert "7 objects: 4 cells imported, 3 merged" in output


@pytest.mark.parametrize("seed", range(5))
def test_merging_finds_the_cells_in_any_row_order(seed):
    rng = np.random.default_rng(seed)
    cells = [(image, x, y) for image in "ab" for x in range(0, 300, 50) for y in range(0, 300, 50)]
    rows = [
        (image, *rng.uniform(-8, 8, 2) + np.array([x, y]), 100, 100, x // 50, annotator)
        for image, x, y in cells
        for annotator in rng.permutation(4)[: rng.integers(1, 5)]
    ]
    annotations = pd.DataFrame(rows, columns=["image_filename", "x", "y", "width", "height", "class", "annotator"])
    merged = merge_annotations(annotations.sample(frac=1, random_state=seed), 100, [0] * 6)
    assert sorted((i, round(x / 50) * 50, round(y / 50) * 50) for i, x, y, *_ in merged.to_numpy()) == cells
    assert (merged["class"] == (merged.x / 50).round()).all()


def test_classes_are_mapped_kept_or_left_out_by_request(tmp_path, run_import):
    labels = ["odd, large", "Clue cell", "dust", "clue-cell", ""]
    table = write_csv(
        tmp_path, row='{0},{1},{2},"{3}"', cells=[(*c[:3], n) for c, n in zip(CELLS, labels, strict=True)]
    )
    cells, output = run_import(table, "--classes", "odd, large=asc-h,dust=", "--grades", "clue cell=low")
    dataset = read_dataset(tmp_path / "out")
    assert dataset.names == [*RIVA.names, "Clue cell", "Unclassified"]
    assert [dataset.names[cell[-1]] for cell in cells] == ["ASCH", "Clue cell", "Clue cell", "Unclassified"]
    assert "5 objects: 4 cells imported, 1 left out (1 --classes exclusion)" in output
    run_import(table)
    second_dataset = read_dataset(tmp_path / "out")
    assert [
        (cell_class.name, cell_class.grade) for cell_class in second_dataset.classes if cell_class.grade != "normal"
    ] == [("Clue cell", "low")]
    assert len(second_dataset.classes) == 4


def test_a_directory_per_slide_with_shared_names(tmp_path, run_import):
    names = [f"{slide}/IMG_{number}.png" for slide in "abcde" for number in (1, 2)]
    run_import(write_csv(tmp_path, cells=[(name, 50, 50, "x") for name in names]), names=names)
    data = load_data(tmp_path / "out")
    (slide,) = {*map(data.dataset.get_slide, data.val.images)}
    assert list(data.val.images) == [f"{slide}_IMG_1.png", f"{slide}_IMG_2.png"]
    assert data.val.images[f"{slide}_IMG_2.png"].read_bytes() == (tmp_path / f"smears/{slide}/IMG_2.png").read_bytes()


@pytest.mark.parametrize(("options", "val_field_count"), [([], 2), (["--slides", r"^(\w+)_"], 5)])
def test_a_cameras_names_give_no_slides(tmp_path, run_import, options, val_field_count):
    names = [f"{camera}_{number}.jpg" for camera in ("IMG", "DSC") for number in range(5)]
    run_import(write_csv(tmp_path, cells=[(name, 50, 50, "x") for name in names]), *options, names=names)
    assert len(load_data(tmp_path / "out").val) == val_field_count


@pytest.mark.parametrize(("val", "is_kept"), [(["q_1.png", "r_1.png"], True), (["p_2.png"], False)])
def test_the_directories_split_is_kept_unless_it_divides_a_slide(tmp_path, run_import, val, is_kept):
    run_import(write_csv(tmp_path), names=[f"{'val' if name in val else 'train'}/{name}" for name in NAMES])
    assert (list(load_data(tmp_path / "out").val.images) == val) == is_kept


def test_clipped_boxes_are_restored_and_varying_sizes_are_reported(tmp_path, run_import):
    content = make_coco()
    content["annotations"][0]["bbox"] = [0, 130, 60, 70]
    assert ["p_1.png", 10, 180, 100, 100, 0] in run_import(write_file(tmp_path / "c.json", content))[0]
    varying = write_file(tmp_path / "c.json", make_coco(lambda x, y: {"bbox": [x - x / 10, y - 10, x / 5, 20]}))
    assert "vary in size" in run_import(varying)[1]
    assert run_import(varying, "--box-size", "100")[0] == EXPECTED


def test_the_images_calibration_sizes_the_boxes_of_points(tmp_path, run_import):
    (tmp_path / "smears").mkdir()
    for name in NAMES:
        path = (tmp_path / "smears" / name).with_suffix(".ome.tif")
        tifffile.imwrite(path, np.zeros((HEIGHT, WIDTH), np.uint8), metadata={"PhysicalSizeX": 0.5})
    run_import(write_csv(tmp_path), names=[])
    dataset = read_dataset(tmp_path / "out")
    assert (dataset.microns_per_pixel, dataset.box_size) == (0.5, (50, 50))


def test_every_exclusion_is_reported(tmp_path, run_import):
    content = make_coco(cells=CELLS[:-1])
    content["annotations"][1]["iscrowd"] = 1
    cells, output = run_import(
        write_file(tmp_path / "c.json", content), "--skip-missing", names=[*NAMES[:1], *NAMES[2:], "new.png"]
    )
    assert [cell[0] for cell in cells] == ["p_1.png", "q_1.png"]
    for note in (
        "4 objects: 2 cells imported, 2 left out (1 crowd region, 1 missing-image annotation)",
        "1 missing image (x/p_2.png)",
        "1 image (new.png)",
        "as background: r_1.png",
    ):
        assert note in output


def test_a_corrected_export_of_one_image(tmp_path, run_import, riva):
    added_features = [
        make_feature("Point", [30, 40], "LSIL"),
        make_feature("Polygon", [make_square(200, 100, 900)]),
        make_feature("LineString", []),
    ]
    export = write_file(
        tmp_path / "fixed.geojson",
        [make_feature("Polygon", [make_square(200, 100, 30)], "NILM", "detection"), *added_features],
    )
    cells, output = run_import(export, images="smears/q_1.png")
    assert cells == [["q_1.png", 30, 40, 60, 60, 4], ["q_1.png", 200, 100, 60, 60, 0]]
    assert "4 objects: 2 cells imported, 2 left out (1 line or empty object, 1 region)" in output
    riva("check", tmp_path / "out")
    with pytest.raises(SystemExit, match="no val fields"):
        riva("train", tmp_path / "out", "--size", "demo", "--out", tmp_path / "run")


@pytest.mark.parametrize("limit", [10**9, 10], ids=["as an image", "as a slide"])
def test_a_slide_is_cut_into_the_fields_that_contain_cells(tmp_path, run_import, monkeypatch, limit):
    monkeypatch.setattr("riva_kit.data.importers.images.MAX_FIELD_PIXELS", 1000)
    monkeypatch.setattr("riva_kit.data.importers.images.FIELD_SIDE", 256)
    monkeypatch.setattr("riva_kit.data.scans.MAX_PIXELS", limit)
    slide, points = np.zeros((530, 800, 3), np.uint8), [(10, 10), (267, 264), (266, 265), (799, 529)]
    for number, (x, y) in enumerate(points):
        slide[y, x] = 100 + number
    with tifffile.TiffWriter(tmp_path / "slide.tif") as tiff:
        tiff.write(slide, tile=(128, 128))
        tiff.write(slide[::2, ::2], tile=(128, 128), subfiletype=1)
    run_import(write_file(tmp_path / "c.geojson", [make_feature("MultiPoint", points, "LSIL")]), images="slide.tif")
    data = load_data(tmp_path / "out")
    fields = data.train + data.val
    pixel_values = [
        read_image(path)[int(y), int(x), 0] for _, path, cells in fields for x, y in cells[["x", "y"]].to_numpy()
    ]
    assert (sorted(pixel_values), len(fields)) == ([100, 101, 102, 103], 4)


def set_wrong_width(content):
    content["images"][0]["width"] = 800
    return content


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.json", '{"images": [', [], "not valid JSON"),
        ("a.json", [{"image_id": 1, "bbox": []}], [], "no annotations in a supported format"),
        ("a.xml", "<annotation/>", [], "no annotations in a supported format"),
        ("a.json", {"images": [{}], "annotations": []}, [], "looks like COCO JSON, but an entry lacks"),
        ("a.json", set_wrong_width(make_coco()), [], "is 800 x 200, but upright it is 400 x 200"),
        ("a.json", make_coco(cells=[]), [], "annotates no cell"),
        ("a.json", make_coco(), ["--classes", "typo=NILM"], "--classes names typo"),
        ("a.json", make_coco(), ["--grades", "NILM=bad"], "normal, low or high"),
        ("a.json", make_coco(), ["--slides", "(z)"], "finds no slide"),
        ("a.geojson", [*EXPORT, make_feature("Point", [1, 1])], [], "object 6 does not state its image"),
        ("a.geojson", [make_feature("Point", [1, 1])], [], "Name the file after its image"),
        ("a.csv", "file,x,y\np_1.png,500,5", [], "cannot be on the image"),
        ("a.csv", "file,x,y\np_1.png,0.5,0.2", [], "from 0 to 1"),
        ("a.csv", "file,x,y\np_1.png,5,5\nz.png,5,5", [], "--skip-missing"),
        ("a.csv", "file,x,y\np_1.png,5,", [], "row 2: y is nan"),
        ("a.csv", "file,u,v\np_1.png,5,5", [], "needs columns"),
        ("a.csv", "id,image_filename,x,y,conf\n0,p_1.png,5,5,0.1", [], "holds predictions"),
        ("p_1.txt", "0 .5 .5 .1 .1\n0 50 50 10 10", [], "line 2: its numbers are not fractions"),
    ],
)
def test_invalid_input_is_named_and_nothing_is_written(tmp_path, run_import, name, content, options, message):
    with pytest.raises(SystemExit, match=message):
        run_import(write_file(tmp_path / name, content), *options)
    assert not (tmp_path / "out").exists()


def test_percentages_in_a_table_are_rejected(tmp_path, run_import):
    Image.new("RGB", (512, 512)).save(tmp_path / "large.png")
    with pytest.raises(SystemExit, match="look like percentages"):
        run_import(
            write_csv(tmp_path, cells=[("large.png", position, position, "x") for position in range(0, 100, 5)]),
            images="large.png",
        )


def test_a_directory_of_files_has_annotators_or_slides(tmp_path, run_import):
    for annotator, shift in (("ann", -2), ("bob", 2)):
        write_file(tmp_path / f"in/{annotator}.json", make_coco(lambda x, y, by=shift: {"keypoints": [x + by, y, 2]}))
    write_file(tmp_path / "in/settings.json", {"zoom": 2})
    cells, output = run_import(tmp_path / "in")
    assert cells == EXPECTED
    assert "not read as annotations" in output
    for slide, x in (("a", 10), ("b", 20)):
        write_csv(tmp_path / "slides" / slide, cells=[("1.png", x, 5, "NILM")])
    write_images(tmp_path / "slides", ["a/1.png", "b/1.png"])
    assert [cell[:2] for cell in run_import(tmp_path / "slides", images="slides")[0]] == [
        ["a_1.png", 10],
        ["b_1.png", 20],
    ]


def test_only_an_earlier_import_is_replaced(tmp_path, run_import):
    user_file = write_file(tmp_path / "out/notes.txt", "user data")
    with pytest.raises(SystemExit, match="holds other files"):
        run_import(write_csv(tmp_path))
    user_file.unlink()
    run_import(write_csv(tmp_path), images=".")
    write_file(user_file, "user data")
    before = read_contents(tmp_path / "out")
    (broken := tmp_path / "smears/q_1.png").write_bytes(broken.read_bytes()[:100])
    with pytest.raises(SystemExit, match=r"smears/q_1\.png is not a readable image"):
        run_import(write_csv(tmp_path), names=[])
    with pytest.raises(SystemExit, match="which the import would replace"):
        run_import(tmp_path / "out/annotations/train.csv")
    assert read_contents(tmp_path / "out") == before
    run_import(write_csv(tmp_path, cells=CELLS[2:]), images=".")
    assert user_file.exists()
    assert sorted(path.name for path in (tmp_path / "out").rglob("*.png")) == NAMES[1:]
