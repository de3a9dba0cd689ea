"""The commands that create a run or predict with one."""

import os
from pathlib import Path

from riva_kit.cli.arguments import (
    KERNEL_OPTIONS,
    RECIPE_OPTIONS,
    Arguments,
    CommandGroup,
    format_options,
    get_options,
    parse_positive,
)
from riva_kit.cli.kaggle import create_kernel_settings, format_kaggle_command, load_kernel_recipe
from riva_kit.messages import UserError, format_command
lazy from riva_kit import api
lazy from riva_kit.data.layout import Layout, is_plain_image_source
lazy from riva_kit.data.scans import is_slide
lazy from riva_kit.data.sipakmed import SipakmedSource
lazy from riva_kit.kaggle.dry_run import pipeline as dry_run
lazy from riva_kit.kaggle.smoke import format_forecast
lazy from riva_kit.recipes.loader import load_recipe
lazy from riva_kit.runs.finalize.refit import refit_run
lazy from riva_kit.runs.store.manifest import format_score_table
lazy from riva_kit.runs.store.run import Run

DRY_RUN_OWNER = "dry-run"  # replaces the Kaggle username in the kernels' metadata


def _run_dry_run(args: Arguments) -> str:
    recipe = dry_run.add_placeholder_datasets(load_kernel_recipe(args, None if args.data else "demo"))
    settings = create_kernel_settings(args, recipe, DRY_RUN_OWNER, is_local=True)
    directory = args.out or dry_run.get_default_directory(settings.recipe)
    policy, sipakmed = api.select_policy(args.keep, args.retrain, args.force), SipakmedSource(args.sipakmed)
    manifest = dry_run.execute_dry_run(settings, args.data, sipakmed.directory, directory, policy, args.kernel_python)
    print(format_score_table(manifest))
    if args.smoke:
        print(format_forecast(Run(directory / "run")))
    print(f"{directory / 'submission.csv'} is valid. Open {directory / 'report.html'} to inspect the predictions.")
    command = format_kaggle_command("doctor", args, size=None, minutes=None, sipakmed=None, out=None)
    return f"check your Kaggle account with `{command}`."


def _suggest_prediction(run_directory: Path, data_directory: Path) -> str:
    """Suggest the test images, or the val images for imported data, which has no test split."""
    layout = Layout.from_directory(data_directory)
    if layout.test_directories:
        images = data_directory if len(layout.test_directories) == 1 else layout.test_directories[-1]
        split, output_file = "test", "submission.csv"
    else:
        split, images, output_file = "val", layout.get_image_directory("val"), "val-predictions.csv"
    command = format_command("riva", "predict", run_directory, images, "--out", output_file)
    return f"predict the {split} images with `{command}`."


def _run_train(args: Arguments) -> str:
    result = api.train(
        args.data,
        args.out,
        recipe=args.recipe,
        settings=args.set,
        size=args.size,
        minutes=args.minutes,
        models=args.model,
        final=args.final,
        sipakmed=args.sipakmed,
        from_run=args.from_run,
        scale=args.scale,
        keep=args.keep,
        retrain=args.retrain,
        force=args.force,
    )
    if result.manifest is None:
        return "the classifier is saved, but it needs a detector. Run this command again without --model."
    print(result)
    return _suggest_prediction(args.out, args.data)


def _run_refit(args: Arguments) -> str:
    if invalid_settings := [setting for setting in args.set if not setting.strip().startswith("fusion.")]:
        raise UserError(
            f"refit keeps the weights, so it cannot set {invalid_settings[0]}. Give fusion settings, or train again."
        )
    stored_recipe = Run(args.run).read_recipe()
    fusion = load_recipe(args.recipe or stored_recipe, stored_recipe.size, settings=args.set).fusion
    fusion = fusion.model_copy(update={"method": args.method or fusion.method})
    print(format_score_table(refit_run(args.run, fusion, args.out, args.data, args.force)))
    if args.data:
        return _suggest_prediction(args.out, args.data)
    return f"compare it with the original run, with `{format_command('riva', 'compare', args.run, args.out)}`."


def _suggest_inspection(args: Arguments, images: dict[str, Path], geojson_paths: dict[str, Path]) -> str:
    if geojson_paths:
        name = min(images)
        return f"open {images[name]} in QuPath, choose File > Import objects from file, and pick {geojson_paths[name]}."
    if args.out.suffix.lower() == ".json":
        return "load it with pycocotools' loadRes." + ("" if args.coco_ids else " --coco-ids gives it your file's ids.")
    if any(map(is_slide, images.values())):
        options = get_options(args, "--track", "--test-folder", "--scale", "--stain", "--quick")
        words = format_options(options | {"out": args.out.with_suffix(".geojson")})
        return f"write the cells for QuPath with `{format_command('riva', 'predict', args.run, args.images, *words)}`."
    source = args.images
    if not is_plain_image_source(source):  # A download may repeat a file name in another split.
        source = os.path.commonpath([path.parent for path in images.values()])
    report_path = args.out.with_name(f"{args.out.stem}-report.html")
    words = format_options({"images": source or Path(), "run": args.run, "track": args.track, "out": report_path})
    return f"inspect the cells with `{format_command('riva', 'report', args.out, *words)}`."


def _run_predict(args: Arguments) -> str:
    prediction = api.predict(
        args.run,
        args.images,
        args.out,
        track=args.track or "a",
        test_folder=args.test_folder,
        scale=args.scale,
        stain=args.stain,
        quick=args.quick,
        coco_ids=args.coco_ids,
        force=args.force,
        keep_boxes=False,
    )
    print(prediction)
    geojson_paths = prediction.geojson_paths
    if args.out.suffix and len(geojson_paths) > 1:
        print(f"{os.path.commonpath([*geojson_paths.values()])}: the same cells in one file per image")
    return _suggest_inspection(args, prediction.images, geojson_paths)


def add_commands(commands: CommandGroup) -> None:
    summary, example = "run the built kernels on this machine", "riva dry-run --recipe paper --out runs/demo"
    parser = commands.add_command("dry-run", _run_dry_run, summary, example, is_resumable=True)
    parser.add_path("--data", "DIR", "the competition's data (default: synthetic fields)")
    parser.add_shared_options(*KERNEL_OPTIONS)
    parser.add_path("--kernel-python", "PATH", "the interpreter that runs the kernels (default: the current one)")
    parser.add_policy_flags(with_force=True)
    parser.add_path("--out", "DIR", "the output directory (default: a new or unfinished one in runs/)")

    summary = "train a recipe's models and fit their fusion"
    example = "riva train data/riva --minutes 30 --out runs/mine"
    parser = commands.add_command("train", _run_train, summary, example, is_resumable=True)
    parser.add_path("data", "DATA", "the directory with annotations/ and images/")
    parser.add_shared_options(*RECIPE_OPTIONS)
    help_text = "train only this model; repeatable"
    parser.add_argument("--model", action="append", default=[], metavar="NAME", help=help_text)
    parser.add_flag("--final", "train on train and val together, without a score")
    parser.add_path("--from", "RUN", "fine-tune this run, by default with its recipe", dest="from_run")
    help_text = "DATA's cell size divided by that of --from (default: estimated)"
    parser.add_argument("--scale", type=parse_positive, metavar="S", help=help_text)
    parser.add_policy_flags(with_force=True)
    parser.add_path("--out", "RUN", "the run directory; an unfinished one is resumed", required=True)

    summary = "fuse and score a run's weights with other settings"
    example = "riva refit runs/mine --set fusion.max_rows=50 --out runs/refitted"
    parser = commands.add_command("refit", _run_refit, summary, example)
    parser.add_path("run", "RUN", "a finished run")
    parser.add_path("--data", "DIR", "the run's training data, if the models must predict again")
    parser.add_argument("--recipe", help="the recipe whose [fusion] to use (default: the run's)")
    parser.add_shared_options("--set")
    parser.add_argument("--method", choices=["wbf", "points"], help="the fusion method")
    parser.add_flag("--force", "replace the run in --out")
    parser.add_path("--out", "RUN", "the new run directory", required=True)

    example = "riva predict runs/mine data/riva --out submission.csv"
    parser = commands.add_command("predict", _run_predict, "predict with a finished run", example, is_resumable=True)
    parser.add_path("run", "RUN", "a finished run")
    parser.add_path("images", "IMAGES", "an image, a whole slide or a directory; or a download, for its test images")
    parser.add_shared_options("--track", "--test-folder")
    help_text = "the cell size divided by that in the training fields (default: estimated)"
    parser.add_argument("--scale", type=parse_positive, metavar="S", help=help_text)
    help_text = "the stain's density divided by that in the training fields (default: estimated)"
    parser.add_argument("--stain", type=parse_positive, metavar="D", help=help_text)
    parser.add_flag("--quick", "use one fold and one view: much faster, slightly less accurate")
    parser.add_path("--coco-ids", "JSON", "COCO annotations whose ids the .json results use")
    parser.add_flag("--force", "replace --out even if riva-kit did not write it")
    help_text = "a submission (.csv), COCO results (.json), or cells for QuPath (.geojson or a directory)"
    parser.add_path("--out", "FILE", help_text, required=True)
