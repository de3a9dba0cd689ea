"""The commands that create and audit a data directory."""

from argparse import ArgumentTypeError
from pathlib import Path

from riva_kit.cli.arguments import Arguments, CommandGroup, parse_positive
from riva_kit.messages import UserError, format_command
lazy from riva_kit.data.check import Audit, audit_data
lazy from riva_kit.data.importers.pipeline import ImportOptions, import_dataset
lazy from riva_kit.data.layout import Layout


def _parse_pairs(text: str) -> dict[str, str]:
    """Parse A=B,C=D. A key may contain commas, as several Bethesda class names do."""
    pairs, key_prefix = {}, ""
    for token in text.split(","):
        key, equals, value = (key_prefix + token).rpartition("=")
        key_prefix = "" if equals else f"{key_prefix}{token},"
        if equals:
            pairs[key.strip()] = value.strip()
    if remainder := key_prefix.strip(", "):
        raise ArgumentTypeError(f"{remainder!r} has no =. Write pairs such as a=b,c=d")
    return pairs


def _parse_box_size(text: str) -> tuple[float, float]:
    width, _, height = text.lower().replace(",", "x").partition("x")
    if min(box_size := (parse_positive(width), parse_positive(height or width))) <= 1:
        raise ArgumentTypeError(f"{text} is too small. Give it in pixels, such as 100 or 100x80")
    return box_size


def _suggest_training(audit: Audit, data_directory: Path) -> str:
    if "val" not in audit.splits:
        return "label and import more fields, since training needs a val split to score on."
    prerequisite = "give the boxes one size as the note says, and then " if audit.box_size_problem else ""
    return f"{prerequisite}train with `{format_command('riva', 'train', data_directory)} --out runs/mine`."


def _run_check(args: Arguments) -> str:
    audit = audit_data(Layout.from_directory(args.data))
    print(audit.format_summary())
    if audit.errors:
        raise UserError(f"{args.data} cannot be used until the errors above ({len(audit.errors)}) are fixed.")
    return _suggest_training(audit, args.data)


def _run_import(args: Arguments) -> str:
    options = ImportOptions(
        classes=args.classes,
        grades=args.grades,
        box_size=args.box_size,
        microns_per_pixel=args.microns_per_pixel,
        slide_pattern=args.slides,
        skip_missing=args.skip_missing,
        class_column=args.class_column,
        box_format=args.box_format,
    )
    result = import_dataset(args.annotations, args.images, args.out, options, args.force)
    print(result.summary)
    print(result.audit.format_summary())
    return _suggest_training(result.audit, args.out)


def add_commands(commands: CommandGroup) -> None:
    parser = commands.add_command("check", _run_check, "audit a data directory", "riva check data/riva")
    parser.add_path("data", "DATA", "the directory with annotations/ and images/")

    summary = "create a data directory from COCO, YOLO, VOC, labelme, QuPath, Label Studio, CSV or RIVA annotations"
    example = "riva import cells.json --images smears --out data/mine"
    parser = commands.add_command("import", _run_import, summary, example)
    parser.add_path("annotations", "ANNOTATIONS", "a file or directory; the format is detected")
    parser.add_path("--images", "DIR", "a directory, searched recursively; or one image or slide", required=True)
    help_text = "rename or merge classes; an empty TO drops the class"
    parser.add_argument("--classes", type=_parse_pairs, default={}, metavar="FROM=TO,...", help=help_text)
    parser.add_argument(
        "--class-column", metavar="NAME", help="the column or property of the class (default: detected)"
    )
    help_text = "a COCO or CSV box's convention: corner and size, two corners, or centre and size"
    parser.add_argument("--box-format", choices=("xywh", "xyxy", "cxcywh"), help=help_text)
    help_text = "normal, low or high for custom classes; the report flags low and high"
    parser.add_argument("--grades", type=_parse_pairs, default={}, metavar="CLASS=GRADE,...", help=help_text)
    help_text = "one size for all boxes, such as 100x80 (default: as drawn; 100 for points)"
    parser.add_argument("--box-size", type=_parse_box_size, metavar="PIXELS", help=help_text)
    help_text = "the pixel size (default: from the images' metadata)"
    parser.add_argument("--microns-per-pixel", type=parse_positive, metavar="MICRONS", help=help_text)
    help_text = "a regular expression whose first group is the slide in an image's path (default: inferred)"
    parser.add_argument("--slides", metavar="PATTERN", help=help_text)
    parser.add_flag("--skip-missing", "skip the annotations of images that are not in --images")
    parser.add_flag("--force", "replace edited files of an earlier import")
    parser.add_path("--out", "DATA", "the data directory to write", required=True)
