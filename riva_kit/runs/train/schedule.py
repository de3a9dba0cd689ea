"""Scheduling models and folds on devices so that none is idle."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from riva_kit.recipes.schema import Recipe
from riva_kit.runs.store.manifest import is_finished
from riva_kit.runs.store.partitions import get_fold_names

MIN_SLICE_FRACTION = 0.05  # of a task's duration; a shorter slice is not worth loading the data again


@dataclass(frozen=True)
class TimeSlice:
    task: str
    seconds: float | None = None  # After this long the task pauses, and another device finishes it. None is no limit.


def get_fold_seconds(recipe: Recipe, name: str, device_count: int) -> float:
    """The time budget of one fold. A model's minutes cover all of its folds, on the devices that they can use."""
    fold_count = len(get_fold_names(recipe, name))
    return recipe.models[name].minutes * 60 * min(device_count, fold_count) / fold_count


def compute_makespan(durations: Collection[float], device_count: int) -> float:
    """The time until the last task ends, in the schedule of `schedule_tasks`."""
    return max([sum(durations) / device_count, *durations])


def schedule_tasks(durations: Mapping[str, float], device_count: int) -> list[list[TimeSlice]]:
    """Each device's queue for tasks of these `durations`, by McNaughton's rule: fill one device after another.

    A task that does not fit is split in two. Its first slice starts the next device's queue, and its second ends this
    one's. Three equal models on two devices thus take as long as one and a half.
    """
    makespan = compute_makespan(durations.values(), device_count)
    queues: list[list[TimeSlice]] = [[]]
    capacity = makespan  # of the last queue
    for task, duration in sorted(durations.items(), key=lambda item: -item[1]):
        if duration - capacity <= MIN_SLICE_FRACTION * duration or len(queues) == device_count:
            queues[-1].append(TimeSlice(task))
            capacity -= duration
        elif capacity <= MIN_SLICE_FRACTION * duration:
            queues.append([TimeSlice(task)])
            capacity = makespan - duration
        else:
            queues[-1].append(TimeSlice(task))
            queues.append([TimeSlice(task, duration - capacity)])
            capacity = makespan - (duration - capacity)
    return queues


def group_models(recipe: Recipe, names: Sequence[str], device_count: int) -> list[tuple[str, ...]]:
    """The groups that train together. Models with fewer folds than devices form the first; each other is alone."""
    shared = tuple(name for name in names if len(get_fold_names(recipe, name)) < device_count)
    return [*([shared] if shared else []), *((name,) for name in names if name not in shared)]


def iterate_model_groups(
    recipe: Recipe, names: Sequence[str], device_count: int, get_directory: Callable[[str], Path]
) -> Iterator[tuple[str, ...]]:
    """Yield the next group to train, dependencies first, until `get_directory(name)` is finished for all `names`.

    A model that the caller leaves unfinished is yielded again.
    """
    while pending := [name for name in names if not is_finished(get_directory(name))]:
        ready = [name for name in pending if not {*recipe.get_dependencies(name)} & {*pending}]
        yield group_models(recipe, ready, device_count)[0]
