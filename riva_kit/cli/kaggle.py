"""`riva kaggle ...` and `submit.py`."""

from functools import partial
from pathlib import Path

from riva_kit.cli.arguments import (
    KERNEL_OPTIONS,
    Arguments,
    CommandGroup,
    CommandParser,
    format_options,
    format_submit_command,
    get_options,
)
from riva_kit.cli.files import VALIDATE_OPTIONS, validate_file
from riva_kit.messages import format_command
lazy from riva_kit import api
lazy from riva_kit.data.sipakmed import SipakmedSource
lazy from riva_kit.kaggle.account import commands as account
lazy from riva_kit.kaggle.account.doctor import require_passed
lazy from riva_kit.kaggle.account.journal import Journal
lazy from riva_kit.kaggle.account.submitting import submit_file
lazy from riva_kit.kaggle.building.build import build_kernels
lazy from riva_kit.kaggle.building.timm_models import require_timm_models
lazy from riva_kit.kaggle.settings import KernelSettings, make_settings, resolve_competition
lazy from riva_kit.recipes.schema import Recipe, Size
lazy from riva_kit.runs.train.plan import check_models

RUN_OPTIONS = (*KERNEL_OPTIONS, "--docker-image", "--out")  # Together they identify a run.
SUBMIT_OPTIONS = ("--competition", *VALIDATE_OPTIONS)


def format_kaggle_command(subcommand: str, args: Arguments, **overrides: object) -> str:
    """Return `riva kaggle SUBCOMMAND` for the run that `args` identify. An override of None removes that option."""
    unsupported = {} if subcommand == "run" else {"docker_image": None}
    options = get_options(args, *RUN_OPTIONS) | overrides | unsupported
    return format_command("riva", "kaggle", subcommand, *format_options(options))


def _format_resume_command(args: Arguments, output_directory: Path) -> str:
    """`stop` and `status` need only the options that locate the journal, which supplies the run's other options."""
    recorded_options = Journal(output_directory).entries.options | {"out": None}
    return format_kaggle_command("run", args, **recorded_options | get_options(args, *RUN_OPTIONS))


def load_kernel_recipe(args: Arguments, default_size: Size | None = "kaggle") -> Recipe:
    size, sipakmed = args.size or default_size, SipakmedSource(args.sipakmed)
    return api.resolve_recipe(args.recipe, args.set, size, args.minutes, sipakmed, smoke=args.smoke)


def _load_checked_recipe(args: Arguments) -> Recipe:
    """Load the recipe, and check that Kaggle's image can build its models."""
    recipe = load_kernel_recipe(args)
    check_models(recipe, recipe.models)
    require_timm_models(recipe)
    return recipe


def create_kernel_settings(
    args: Arguments, recipe: Recipe, owner: str, default_train_competition: str | None = None, is_local: bool = False
) -> KernelSettings:
    return make_settings(
        recipe,
        owner,
        args.competition,
        args.train_competition or default_train_competition,
        args.track,
        args.test_folder,
        None if is_local else SipakmedSource(args.sipakmed).get_kaggle_dataset(),
        getattr(args, "docker_image", None),
    )


def _get_output_directory(args: Arguments, recipe: Recipe) -> Path:
    return args.out or Path("runs", f"kaggle-{recipe.name}{'-smoke' if recipe.smoke else ''}")


def _run_build(args: Arguments) -> str:
    settings = create_kernel_settings(args, _load_checked_recipe(args), args.owner)
    directories = build_kernels(settings, args.out, args.notebook)
    print(*directories, sep="\n")
    if args.notebook:
        return "import each kernel.ipynb in Kaggle's editor, as docs/kaggle.md describes."
    timeout_seconds = f"{settings.get_timeout_minutes(directories[0].name) * 60:.0f}"
    command = format_command("kaggle", "kernels", "push", "-p", directories[0], "-t", timeout_seconds)
    return f"push the first with `{command}`."


def _run_doctor(args: Arguments) -> str:
    recipe = _load_checked_recipe(args)
    findings = account.check_account(
        partial(create_kernel_settings, args, recipe),
        _get_output_directory(args, recipe),
        api.select_policy(args.keep, args.retrain),
    )
    print(*findings, sep="\n")
    require_passed(findings)
    smoke_command = format_kaggle_command("run", args, smoke=True, keep=args.keep, retrain=args.retrain)
    return f"test the pipeline end to end with `{smoke_command}`."


def _run_recipe(args: Arguments) -> str:
    recipe = _load_checked_recipe(args)
    docker_image = account.run_recipe(
        partial(create_kernel_settings, args, recipe),
        _get_output_directory(args, recipe),
        api.select_policy(args.keep, args.retrain),
        args.message,
        args.submit,
        args.force,
        get_options(args, *RUN_OPTIONS),
    )
    if args.smoke:
        command = format_kaggle_command("run", args, smoke=None, docker_image=args.docker_image or docker_image)
        return f"start the real run with `{command}`."
    if args.submit:
        return f"compare your submissions' scores with `{format_kaggle_command('status', args)}`."
    return f"upload the result with `{format_kaggle_command('run', args, submit=True, message=args.message)}`."


def _run_stop(args: Arguments) -> str:
    output_directory = _get_output_directory(args, load_kernel_recipe(args))
    print(*account.stop_kernels(output_directory, args.force), sep="\n")
    return f"`{_format_resume_command(args, output_directory)}` restarts the stopped kernels."


def _run_status(args: Arguments) -> str:
    recipe = load_kernel_recipe(args)
    output_directory = _get_output_directory(args, recipe)
    print(account.format_status(partial(create_kernel_settings, args, recipe), output_directory))
    return f"`{_format_resume_command(args, output_directory)}` starts or resumes the remaining work."


def _run_download(args: Arguments) -> str:
    slug, _ = resolve_competition(args.competition)
    data_directory = args.out or Path("data", slug)
    account.download_competition(slug, data_directory)
    print(data_directory)
    return f"audit the data with `{format_command('riva', 'check', data_directory)}`."


def _run_submit(args: Arguments) -> str:
    slug, track = resolve_competition(args.competition, args.track)
    print(validate_file(args, track))
    if args.dry_run:
        print(f"Nothing was sent. Without --dry-run it goes to {slug}.")
        options = get_options(args, "--message", "--run", "--force", *SUBMIT_OPTIONS)
        return f"upload it with `{format_submit_command(args.file, options)}`."
    print(submit_file(args.file, args.message, slug, args.run, args.force))
    return f"compare your submissions' scores with `{format_kaggle_command('status', args)}`."


def add_commands(parent: CommandGroup) -> None:
    commands = parent.add_group("kaggle", "build and run the kernels", "example: riva kaggle run --smoke")
    output_help = "the directory of the run's journal and results (default: runs/kaggle-RECIPE)"

    summary = "write a pushable directory for each kernel; needs no account"
    parser = commands.add_command("build", _run_build, summary, "riva kaggle build --owner YOU --notebook --out build")
    parser.add_shared_options(*KERNEL_OPTIONS, "--docker-image")
    parser.add_argument("--owner", required=True, help="your Kaggle username")
    parser.add_flag("--notebook", "write notebooks instead of scripts")
    parser.add_path("--out", "DIR", "the directory for the kernels", required=True)

    summary = "check the account against a recipe"
    parser = commands.add_command("doctor", _run_doctor, summary, "riva kaggle doctor --recipe paper")
    parser.add_shared_options(*KERNEL_OPTIONS)
    parser.add_policy_flags()
    parser.add_path("--out", "DIR", output_help)

    summary = "list the quota, the kernels and the submissions"
    parser = commands.add_command("status", _run_status, summary, "riva kaggle status")
    parser.add_shared_options(*KERNEL_OPTIONS)
    parser.add_path("--out", "DIR", output_help)

    summary, example = "train, publish the weights and predict on Kaggle", 'riva kaggle run --submit -m "first try"'
    parser = commands.add_command("run", _run_recipe, summary, example, is_resumable=True)
    parser.add_shared_options(*KERNEL_OPTIONS, "--docker-image")
    parser.add_policy_flags()
    parser.add_flag("--submit", "submit the result and print its score")
    parser.add_argument("-m", "--message", help="the submission's description")
    parser.add_flag("--force", "submit even a file that Kaggle already has")
    parser.add_path("--out", "DIR", output_help)

    summary = "stop a run's kernels, which requires deleting their notebooks"
    parser = commands.add_command("stop", _run_stop, summary, "riva kaggle stop --recipe paper")
    parser.add_shared_options(*KERNEL_OPTIONS)
    parser.add_flag("--force", "also delete a notebook whose earlier output is not downloaded yet")
    parser.add_path("--out", "DIR", output_help)

    summary = "download a competition's data"
    parser = commands.add_command("download", _run_download, summary, "riva kaggle download --out data/riva")
    parser.add_shared_options("--competition")
    parser.add_path("--out", "DIR", "a new directory (default: data/SLUG)")


def create_submit_parser() -> CommandParser:
    parser = CommandParser("submit.py")
    summary = "validate a submission, upload it and print its score"
    parser.set_command(_run_submit, summary, 'python submit.py submission.csv -m "first try"')
    parser.add_path("file", "FILE", "the submission")
    parser.add_argument("-m", "--message", default="riva-kit", help="the submission's description")
    parser.add_flag("--dry-run", "only validate; needs no account or network")
    parser.add_path("--run", "RUN", "the run that made the file, to record its validation score")
    parser.add_flag("--force", "submit even a duplicate, a fallback CSV or the synthetic demo")
    parser.add_shared_options(*SUBMIT_OPTIONS)
    return parser
