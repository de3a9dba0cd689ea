"""The GPU time of a Kaggle run, in minutes: the planned time, and the upper bound that the run enforces."""

import math
import time
from dataclasses import dataclass, field

from riva_kit.kaggle.account.sessions import Session
from riva_kit.kaggle.settings import GRACE_MINUTES, OVERDUE_MINUTES
from riva_kit.messages import UserError
from riva_kit.recipes.schema import INFERENCE


def _get_max_push_minutes(session: Session) -> float:
    return session.timeout_seconds / 60 + OVERDUE_MINUTES


@dataclass(frozen=True)
class KernelCost:
    """The minutes of the pushes that a session still needs, including those that resume its work."""

    session: Session
    planned_minutes: float
    max_minutes: float

    @classmethod
    def from_session(cls, session: Session) -> KernelCost:
        settings, name = session.settings, session.name
        minutes, minutes_per_push = settings.get_planned_minutes(name), settings.recipe.kaggle.kernel_hours * 60
        if name == INFERENCE:
            return cls(session, 0, 0) if session.is_pushed else cls(session, minutes, minutes + OVERDUE_MINUTES)
        if session.is_pushed:
            minutes = max(minutes - minutes_per_push, 0)
        push_count = math.ceil(minutes / minutes_per_push)
        return cls(session, minutes, minutes + push_count * (GRACE_MINUTES + OVERDUE_MINUTES))


@dataclass
class Budget:
    """Each push is charged its timeout, and is refunded the unused time when it ends."""

    costs: list[KernelCost]
    charged_minutes: dict[str, float] = field(default_factory=dict)  # by a push's stamp
    push_times: dict[str, float] = field(default_factory=dict)  # time.time(), by stamp

    @property
    def planned_minutes(self) -> float:
        return sum(cost.planned_minutes for cost in self.costs)

    @property
    def timeout_minutes(self) -> float:
        """The total if every kernel runs until its timeout."""
        return sum(cost.max_minutes for cost in self.costs)

    @property
    def max_minutes(self) -> float:
        """`timeout_minutes`, plus one retry of the longest kernel."""
        return self.timeout_minutes + max((_get_max_push_minutes(cost.session) for cost in self.costs), default=0)

    def charge_push(self, session: Session) -> None:
        """Raises a UserError if the push could exceed `max_minutes`."""
        minutes = _get_max_push_minutes(session)
        other_minutes = sum(charge for stamp, charge in self.charged_minutes.items() if stamp != session.stamp)
        if other_minutes + minutes > self.max_minutes + 0.1:
            raise UserError(
                f"Pushing {session.name} again could exceed the {self.max_minutes / 60:.1f} hours that this run"
                " announced. Run the same command to resume; finished work is kept."
            )
        self.charged_minutes[session.stamp], self.push_times[session.stamp] = minutes, time.time()

    def refund_unused_time(self, stamp: str) -> None:
        if stamp in self.charged_minutes:
            elapsed_minutes = (time.time() - self.push_times[stamp]) / 60
            self.charged_minutes[stamp] = min(self.charged_minutes[stamp], elapsed_minutes)
