"""The checks of an account that precede any use of GPU quota or of a submission."""

from dataclasses import dataclass
from typing import Any

from riva_kit.kaggle.account.client import Client
from riva_kit.kaggle.account.cost import Budget
from riva_kit.kaggle.settings import KernelSettings
from riva_kit.messages import UserError
from riva_kit.recipes.schema import INFERENCE


@dataclass(frozen=True)
class Finding:
    text: str
    fix: str = ""  # empty if the check passed
    blocks_training: bool = True

    def __str__(self) -> str:
        label = "ok" if not self.fix else "FAIL" if self.blocks_training else "note"
        return f"{label:<4} {self.text} {self.fix}".rstrip()


def check_entry(slug: str, competition: Any | None) -> Finding:
    """Check that `competition`, the result of `Client.get_competition`, exists and that the user has joined it."""
    if competition is None:
        return Finding(f"Kaggle shows you no competition {slug}.", "Check the slug against the competition's address.")
    if not competition.user_has_entered:
        return Finding(f"You have not joined {slug}.", f"Accept the rules at kaggle.com/competitions/{slug}/rules.")
    return Finding(f"The rules of {slug} are accepted.")


def check_submissions_open(client: Client, slug: str, competition: Any) -> Finding:
    if competition.submissions_disabled:
        text, fix = f"{slug} takes no more submissions.", "Choose another --competition to get a score."
    elif competition.is_kernels_submissions_only:
        text, fix = f"{slug} takes notebooks only.", "Submit from the inference kernel's page instead."
    elif submission_count := client.count_submissions_left(slug):
        text, fix = f"Submissions are open: {submission_count} left today.", ""
    else:
        text, fix = "No submissions are left today.", "Submit after 00:00 UTC."
    return Finding(text, fix, blocks_training=False)


def _check_quota(client: Client, required_hours: float) -> Finding:
    hours_left, refresh_time = client.get_gpu_quota()
    text = f"{max(hours_left, 0):.1f} GPU hours are left, and the kernels' time limits add up to {required_hours:.1f}."
    if required_hours <= max(hours_left, 0):
        return Finding(text)
    return Finding(text, f"Wait for {refresh_time}, or lower --minutes. GPU quota needs a verified phone number.")


def run_checks(client: Client, settings: KernelSettings, budget: Budget) -> list[Finding]:
    """Check the credentials, the quota, the competitions and the input datasets."""
    quota = _check_quota(client, settings.to_gpu_hours(budget.timeout_minutes))  # It also tests the credentials.
    findings = [Finding(f"Signed in as {client.username}."), quota]
    for slug in dict.fromkeys([settings.train_competition, settings.competition]):
        competition = client.get_competition(slug)
        findings.append(check_entry(slug, competition))
        if slug == settings.competition and not findings[-1].fix:
            findings.append(check_submissions_open(client, slug, competition))
    steps = [name for cost in budget.costs if cost.planned_minutes for name in cost.session.jobs]
    for slug in settings.get_external_datasets([name for name in steps if name != INFERENCE]):
        option = "with --sipakmed OWNER/SLUG" if slug == settings.sipakmed else "in the recipe"
        fix = "" if client.get_dataset(slug) else f"Name another copy {option}."
        findings.append(Finding(f"The input dataset {slug} {'is unavailable' if fix else 'can be read'}.", fix))
    return findings


def require_passed(findings: list[Finding]) -> None:
    """Raise a UserError for the first finding that blocks training."""
    for finding in findings:
        if finding.fix and finding.blocks_training:
            raise UserError(f"{finding.text} {finding.fix}")
