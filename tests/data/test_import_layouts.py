"""Directory layouts, names and columns that annotation tools write, with the cells and slides that they mean."""

import json

import pytest
from PIL import Image

from riva_kit.data.dataset import RIVA
from riva_kit.data.importers.pipeline import ImportOptions, convert_annotations
from riva_kit.messages import UserError

STEMS = [f"P{slide}_{field}" for slide in (1, 2, 3) for field in (1, 2)]
CELLS = [(100, 120, "NILM"), (300, 200, "HSIL")]
YOLO_ROWS = "1 0.25 0.3 0.1 0.1\n0 0.75 0.5 0.1 0.1\n"
CSV_ROWS = "x,y,class\n100,120,NILM\n300,200,HSIL\n"


@pytest.fixture
def convert(tmp_path):
    """Return a function that writes `files` and `images` to one directory, and converts that directory."""

    def write_and_convert(files, images=tuple(f"images/{stem}.png" for stem in STEMS), **options):
        source = tmp_path / "source"
        for name in [*files, *images]:
            (source / name).parent.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (source / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        for name in images:
            Image.new("L", (400, 400)).save(source / name)
        return convert_annotations(source, source, tmp_path / "out", ImportOptions(**options))

    return write_and_convert


def assert_cells(converted, expected=CELLS, field_count=6):
    fields = [cells for split in converted.splits.values() for _, _, cells in split]
    assert len(fields) == field_count
    for cells in fields:
        rows = cells[["x", "y", "class"]].itertuples(index=False)
        assert sorted((round(x), round(y), converted.dataset.names[class_id]) for x, y, class_id in rows) == expected


def build_yolo_labels():
    return {f"labels/{stem}.txt": YOLO_ROWS for stem in STEMS}


def build_csv(header, row_format, stems=STEMS):
    rows = [
        row_format.format(stem=stem, x=x, y=y, name=name, x0=x - 20, y0=y - 20, x1=x + 20, y1=y + 20)
        for stem in stems
        for x, y, name in CELLS
    ]
    return "\n".join([header, *rows])


@pytest.mark.parametrize(
    "name", ["_darknet.labels", "pap.names", "labels.txt", "predefined_classes.txt", "Classes.txt"]
)
def test_yolo_class_list_names(convert, name):
    assert_cells(convert(build_yolo_labels() | {name: "HSIL\nNILM\n"}))


def test_data_yaml_takes_precedence_over_unrelated_class_list(convert):
    assert_cells(convert(build_yolo_labels() | {"coco.names": "person\ncar", "data.yaml": "names: [HSIL, NILM]"}))


def test_yolo_directory_without_class_list_is_rejected_beside_one_with_it(convert):
    files = {"a/1.txt": YOLO_ROWS, "b/1.txt": YOLO_ROWS, "a/classes.txt": "HSIL\nNILM"}
    with pytest.raises(UserError, match=r"no list names those in .*b\. Add a classes\.txt"):
        convert(files, ["a/1.png", "b/1.png"])


@pytest.mark.parametrize(("directory", "line"), [("", "/content/data/images/{}.png\n"), ("ImageSets/Main/", "{}\n")])
def test_split_lists_are_kept(convert, directory, line):
    lists = {"train.txt": STEMS[:2] + STEMS[4:], "val.txt": STEMS[2:4]}
    files = {directory + name: "".join(map(line.format, stems)) for name, stems in lists.items()}
    assert [*convert(build_yolo_labels() | files).splits["val"].images] == ["P2_1.png", "P2_2.png"]


def test_split_in_file_name_is_kept(convert):
    files = {
        name: build_csv("image,x,y,class", "{stem}.png,{x},{y},{name}", stems)
        for name, stems in {"cells_train.csv": STEMS[:2] + STEMS[4:], "cells_val.csv": STEMS[2:4]}.items()
    }
    assert [*convert(files).splits["val"].images] == ["P2_1.png", "P2_2.png"]


def test_annotation_directory_beside_image_directory(convert):
    files = {f"csv/{slide}/1.csv": CSV_ROWS for slide in "AB"}
    assert_cells(convert(files, ["rgb/A/1.png", "rgb/B/1.png"]), field_count=2)


@pytest.mark.parametrize(
    ("reference", "name"),
    [("/data/upload/3/0a1b2c3d-Case_{stem}_a.png", "Case {} (a).png"), ("{stem}.tif - Series 1", "{}.tif")],
)
def test_image_names_that_tools_change(convert, reference, name):
    table = build_csv("image,x,y,class", reference + ",{x},{y},{name}")
    assert_cells(convert({"cells.csv": table}, [*map(name.format, STEMS)]))


@pytest.mark.parametrize(
    ("header", "row_format"),
    [
        ("x0,y0,x1,y1", "{x0},{y0},{x1},{y1}"),
        ("x,y,x2,y2", "{x0},{y0},{x1},{y1}"),
        ("bbox_x,bbox_y,bbox_w,bbox_h", "{x0},{y0},40,40"),
    ],
)
def test_corner_headers(convert, header, row_format):
    assert_cells(convert({"cells.csv": build_csv(f"image,class,{header}", "{stem}.png,{name}," + row_format)}))


def test_unit_column(convert):
    table = build_csv("image,x,y,unit,class", "{stem}.png,{x},{y},\u00b5m,{name}")
    assert_cells(convert({"cells.csv": table}, microns_per_pixel=2), [(50, 60, "NILM"), (150, 100, "HSIL")])


@pytest.mark.parametrize(
    "get_properties",
    [lambda name: {"class": {"name": name}}, lambda name: {"labels": [name]}, lambda name: {"name": name}],
)
def test_geojson_class_properties(convert, get_properties):
    cells = [(100, 120, "superficial"), (300, 200, "koilocyte")]
    features = [
        {"type": "Feature", "geometry": {"type": "Point", "coordinates": [x, y]}, "properties": get_properties(name)}
        for x, y, name in cells
    ]
    assert_cells(convert({f"{stem}.geojson": features for stem in STEMS}), cells)


@pytest.mark.parametrize(
    "name_format",
    [
        "{slide}_{field}_tile_3_level0_{x}-{y}-1024-1024.png",
        "{slide}_{field}_{x}-{y}-1024-1024.png",
        "{slide}_{field}_x{x}_y{y}_z0.png",
        "{slide}_{field}_d2x{x}y{y}w512h512.png",
        "{slide}_{field}_{x}x{y}.png",
        "{slide}_{field}_({x},{y}).png",
        "{slide}_{scattered_x}_{scattered_y}.png",
        "{slide}_{field}_e92c{index:04}.png",
        "e92c{index:04}_{slide}_{field}.png",
        "170000000{index:04}-{slide}_{field}.png",
        "{slide}_{field}_flip_rot90.png",
        "{diagnosis}/{slide}_{field}.png",
    ],
)
def test_slides_of_names_that_tools_extend(name_format):
    tiles = [(stem, x, y) for stem in STEMS for x in (0, 512) for y in (0, 512)]
    expected = {
        name_format.format(
            slide=stem[:2],
            field=stem[3],
            x=x,
            y=y,
            index=index,
            scattered_x=index * 731,
            scattered_y=index * 397,
            diagnosis=["normal", "abnormal"][index % 2],
        ): stem[:2]
        for index, (stem, x, y) in enumerate(tiles)
    }
    assert [*map(RIVA.for_images(expected).get_slide, expected)] == [*expected.values()]


def test_shared_hexadecimal_prefix_is_a_slide_id():
    names = [f"{slide}_smear_{field}.png" for slide in ("a3f9c2d1", "7be01c55") for field in (1, 2)]
    assert {*map(RIVA.for_images(names).get_slide, names)} == {"a3f9c2d1_smear", "7be01c55_smear"}


@pytest.mark.parametrize(
    ("header", "other_row", "cell_type"),
    [
        ("ROI\tObject type\tClassification", "Rectangle\tAnnotation\t", "Ellipse\tAnnotation"),
        ("Object type\tClassification", "Annotation\tIgnore*", "Detection"),
    ],
)
def test_qupath_table_with_selected_columns(convert, header, other_row, cell_type):
    table = build_csv(
        f"Image\tCentroid X px\tCentroid Y px\t{header}", f"{{stem}}.png\t{{x}}\t{{y}}\t{cell_type}\t{{name}}"
    )
    assert_cells(convert({"cells.tsv": f"{table}\nP1_1.png\t200\t200\t{other_row}"}))


def test_accession_and_field_numbers_are_not_positions():
    names = [f"C{year}_{1000 + 731 * index}_{index % 3}.png" for year in (23, 24) for index in range(6)]
    assert [*map(RIVA.for_images(names).get_slide, names)] == [name.rpartition("_")[0] for name in names]


def test_csv_for_each_class_takes_the_class_from_its_name(convert):
    files = {f"{name}.csv": "image,x,y\n" + "".join(f"{stem}.png,{x},{y}\n" for stem in STEMS) for x, y, name in CELLS}
    assert_cells(convert(files))


def test_class_column_takes_precedence_over_the_csv_name(convert):
    assert_cells(convert({"LSIL.csv": build_csv("image,x,y,class", "{stem}.png,{x},{y},{name}")}))


def test_region_directories_belong_to_the_slide_that_contains_them(convert):
    images = [f"{slide}/area{area}/{slide}{area}.png" for slide in "abc" for area in (1, 2)]
    converted = convert({image.replace(".png", ".csv"): CSV_ROWS for image in images}, images)
    assert converted.dataset.slides == {f"{slide}{area}.png": slide for slide in "abc" for area in (1, 2)}
