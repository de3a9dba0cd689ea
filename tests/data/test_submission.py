import pandas as pd
import pytest

from riva_kit.data.images import list_images
from riva_kit.data.submission import add_placeholders, read_column_order, validate_submission, write_submission
from riva_kit.data.tables import read_cells, read_predictions
from riva_kit.messages import UserError
from tests.support import IMAGES, make_boxes


@pytest.fixture
def images(small_data):
    return list_images(small_data / IMAGES / "test")


@pytest.fixture
def table(images):
    first, second = images
    return make_boxes((first, 300, 400, 0.9, 1), (first, 5, 500, 0.5, 7), (second, 250, 20, 0.1, 0)).assign(id=range(3))


def set_second_row(column, value):
    def transform(table):
        table = table.astype({column: object})
        table.loc[1, column] = value
        return table

    return transform


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda rows: rows.drop(columns="conf"), "lacks the column conf"),
        (set_second_row("id", 0), "row 3: id 0 is repeated"),
        (set_second_row("image_filename", "other.png"), "row 3: other.png is not one of the test images"),
        (lambda rows: rows[:2], "has no row for SYNTHETIC_test0_1.png"),
        (set_second_row("x", None), "row 3: x is nan"),
        (set_second_row("y", float("inf")), "row 3: y is inf"),
        (set_second_row("class", 8), "row 3: class is 8"),
        (set_second_row("class", -1), "row 3: class is -1"),
        (set_second_row("conf", 1.2), "row 3: conf is 1.2"),
        (set_second_row("x", 700), "row 3: the box at 700, 500 is entirely outside"),
        (
            lambda rows: rows.assign(**rows[["x", "y", "width", "height"]] / 512),
            "row 2 (also rows 3, 4): the coordinates look",
        ),
        (
            lambda rows: rows.assign(x=rows.x - 50, y=rows.y - 50, width=rows.x + 50, height=rows.y + 50),
            "look like a far corner",
        ),
        (lambda rows: rows[:0], "has no rows"),
    ],
)
def test_an_invalid_submission_is_rejected(tmp_path, images, table, transform, message):
    transform(table).to_csv(tmp_path / "s.csv", index=False)
    with pytest.raises(UserError) as error:
        validate_submission(tmp_path / "s.csv", images)
    assert message in str(error.value)


def test_field_sized_boxes_of_an_untrained_model_are_valid(tmp_path, images, table):
    write_submission(table.assign(x=256, y=256, width=512, height=512), tmp_path / "s.csv")
    assert len(validate_submission(tmp_path / "s.csv", images)) == 3


def test_validate_reports_whether_it_checked_coverage(tmp_path, small_data, table, riva):
    write_submission(table, path := tmp_path / "s.csv")
    assert "Coverage was not checked" in riva("validate", path)
    assert "exactly the test images" in riva("validate", path, "--images", small_data)
    with pytest.raises(SystemExit, match="Track B has only 0"):
        riva("validate", path, "--track", "b")


def test_a_field_without_detections_gets_one_placeholder_row(tmp_path, images):
    write_submission(add_placeholders(make_boxes(), images), path := tmp_path / "s.csv")
    written = validate_submission(path, images)
    assert written.image_filename.tolist() == list(images)
    assert written.conf.between(1e-12, 1e-6).all()


def test_paths_may_be_strings(tmp_path, table):
    write_submission(table, path := str(tmp_path / "s.csv"))
    assert read_predictions(path)["conf"].tolist() == table["conf"].tolist()
    assert read_cells(path)["class"].tolist() == table["class"].tolist()


def test_columns_follow_the_sample_submission(tmp_path, table):
    order = ["id", "image_filename", "class", "x", "y", "width", "height", "conf"]
    (tmp_path / "sample.csv").write_text(",".join(order) + "\n")
    write_submission(table, tmp_path / "s.csv", read_column_order(tmp_path / "sample.csv"))
    assert pd.read_csv(tmp_path / "s.csv").columns.tolist() == order


def test_a_failed_write_leaves_the_existing_file_unchanged(tmp_path, table):
    (path := tmp_path / "s.csv").write_text("earlier")
    with pytest.raises(KeyError):
        write_submission(table, path, ["no such column"])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
