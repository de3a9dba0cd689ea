"""The commands that use a Kaggle account. `output_directory` is the directory with a run's journal."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from riva_kit.kaggle.account.client import Client, KernelStatus
from riva_kit.kaggle.account.cost import Budget
from riva_kit.kaggle.account.doctor import Finding, check_entry, require_passed, run_checks
from riva_kit.kaggle.account.flow import KaggleExecutor, KernelScheduler
from riva_kit.kaggle.account.history import History
from riva_kit.kaggle.account.journal import Journal, list_journal_files
from riva_kit.kaggle.account.sessions import TERMINAL_STATES, Notebooks
from riva_kit.kaggle.account.submitting import TAG_PATTERN, submit_once
from riva_kit.kaggle.settings import SHARED_KERNEL, SUBMISSION_FILENAME, KernelSettings
from riva_kit.kaggle.smoke import format_forecast
from riva_kit.messages import UserError, format_count, log_info
from riva_kit.recipes.schema import INFERENCE
from riva_kit.runs.store.manifest import format_score_table, read_run_manifest
from riva_kit.runs.store.run import Run
from riva_kit.runs.store.signature import StaleWorkPolicy
from riva_kit.utils.output_directory import open_output_directory

OUTPUT_DESCRIPTION = "a Kaggle run"  # stored in the ledger
# It takes the account's username, and the competition that the directory's earlier runs trained on.
SettingsFactory = Callable[[str, str | None], KernelSettings]


def _create_scheduler(make_settings: SettingsFactory, directory: Path, policy: StaleWorkPolicy) -> KernelScheduler:
    client, journal = Client(), Journal(directory)
    settings = make_settings(client.username, journal.entries.train_competition)
    return KernelScheduler(client, History(journal, settings, directory, policy))


def check_account(make_settings: SettingsFactory, output_directory: Path, policy: StaleWorkPolicy) -> list[Finding]:
    """`riva kaggle doctor`: check the account against the work that the run still needs."""
    scheduler = _create_scheduler(make_settings, output_directory, policy)
    return run_checks(scheduler.client, scheduler.settings, scheduler.estimate_budget())


def _log_plan(settings: KernelSettings, budget: Budget) -> None:
    log_info(f"Plan: train on {settings.train_competition}, predict {settings.competition}.")
    for cost in budget.costs:
        models = f" ({', '.join(cost.session.jobs)})" if cost.session.name == SHARED_KERNEL else ""
        duration = format_count(cost.planned_minutes, "minute") if cost.planned_minutes else "already pushed"
        log_info(f"  {cost.session.slug}{models}: {duration}")
    hours, max_hours = map(settings.to_gpu_hours, (budget.planned_minutes, budget.max_minutes))
    log_info(
        f"Cost: {hours:.1f} GPU hours are planned. Even with hangs and retries, it spends at most {max_hours:.1f}."
    )
    log_info("The same command resumes after an interruption.")


def run_recipe(
    make_settings: SettingsFactory,
    output_directory: Path,
    policy: StaleWorkPolicy,
    message: str | None,
    should_submit: bool,
    force: bool,
    options: dict[str, Any],
) -> str | None:
    """`riva kaggle run`: record `options` in the journal, run the kernels, and print the scores.

    Returns the Docker image of a smoke run's inference kernel, and None for another run.
    """
    with open_output_directory(output_directory, OUTPUT_DESCRIPTION, list_journal_files) as output:
        scheduler = _create_scheduler(make_settings, output_directory, policy)
        client, settings, journal = scheduler.client, scheduler.settings, scheduler.journal
        budget = scheduler.estimate_budget()
        findings = run_checks(client, settings, budget)
        log_info("\n".join(map(str, findings)))
        require_passed(findings)
        _log_plan(settings, budget)
        output.claim([journal.path])
        journal.entries.train_competition, journal.entries.options = settings.train_competition, options
        journal.save()

        result_directory = KaggleExecutor(scheduler, budget, output).run_plan()
        run = Run(result_directory / "run")
        manifest = read_run_manifest(run.root, verify=False)
        print(format_score_table(manifest))
        print(f"{output_directory / SUBMISSION_FILENAME} is valid. Its run directory is {run.root}.")
        if manifest.smoke:
            print(format_forecast(run))
        if should_submit:
            message = message or f"riva-kit {settings.recipe.name}{' smoke' if settings.recipe.smoke else ''}"
            file = result_directory / SUBMISSION_FILENAME
            print(submit_once(client, file, message, settings.competition, manifest, force, exist_ok=True))
    inference_slug = Notebooks(client, journal).resolve_slug(settings.get_kernel_slug(INFERENCE))
    notebook = client.get_notebook(inference_slug) if settings.recipe.smoke else None
    return notebook.docker_image if notebook else None


def stop_kernels(output_directory: Path, discard_output: bool) -> list[str]:
    """`riva kaggle stop`: stop the run's kernels. Returns a line for each."""
    if not list_journal_files(output_directory):
        raise UserError(
            f"{output_directory} holds no Kaggle run. Give the --recipe, --smoke or --out that `riva kaggle run` had."
        )
    with open_output_directory(output_directory, OUTPUT_DESCRIPTION, list_journal_files):
        client, journal, lines, errors = Client(), Journal(output_directory), [], []
        slugs = {push.kernel for push in journal.entries.pushes.values() if push.kernel and push.is_in_flight}
        for slug in sorted(slugs):
            statuses = (client.get_kernel_status(push.reference) for push in journal.list_pushes(slug))
            if any(status and status.state not in TERMINAL_STATES for status in statuses):
                try:
                    Notebooks(client, journal).stop_kernel(slug, discard_output)
                    lines.append(f"{slug} is stopped, and its notebook is deleted.")
                except UserError as error:
                    errors.append(str(error))
    if errors:
        raise UserError(" ".join([*lines, *errors]))
    return lines or ["None of this run's kernels is running."]


def _format_submissions(client: Client, slug: str) -> str:
    if (finding := check_entry(slug, client.get_competition(slug))).fix:
        return f"{finding.text} {finding.fix}"
    rows = [
        {
            "date (UTC)": f"{submission.date:%Y-%m-%d %H:%M}",
            "public": submission.public_score or submission.status.name.lower(),
            "local": (tag["score"] if (tag := TAG_PATTERN.search(submission.description or "")) else None) or "-",
            "message": TAG_PATTERN.sub("", submission.description or ""),
        }
        for submission in client.list_submissions(slug)
    ]
    return pd.DataFrame(rows).to_string(index=False) if rows else f"No submissions to {slug} yet."


def format_status(make_settings: SettingsFactory, output_directory: Path) -> str:
    """`riva kaggle status`: the GPU quota, each kernel's state, and the submissions."""
    client, journal = Client(), Journal(output_directory)
    settings = make_settings(client.username, journal.entries.train_competition)
    hours_left, refresh_time = client.get_gpu_quota()
    lines = [f"{hours_left:.1f} GPU hours are left until {refresh_time}.", ""]
    for name in settings.kernel_names:
        slug = Notebooks(client, journal).resolve_slug(settings.get_kernel_slug(name))
        status = client.get_kernel_status(slug) or KernelStatus("not pushed")
        lines.append(f"{slug}: {status.state.lower()} {status.failure_message}".rstrip())
    return "\n".join([*lines, "", _format_submissions(client, settings.competition)])


def download_competition(slug: str, data_directory: Path) -> None:
    """`riva kaggle download`: extract the competition's data into `data_directory`, which must be new or empty."""
    if data_directory.exists() and any(data_directory.iterdir()):
        raise UserError(f"{data_directory} is not empty. Choose another --out.")
    client = Client()
    require_passed([check_entry(slug, client.get_competition(slug))])
    data_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=data_directory.parent, prefix=".downloading-") as temporary_directory:
        client.download_competition(slug, Path(temporary_directory, "data"))
        Path(temporary_directory, "data").replace(data_directory)
