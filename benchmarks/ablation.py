"""The ablation table of docs/benchmarks.md, from the saved predictions of a finished run of `best`.

python benchmarks/ablation.py RUN
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pandas as pd

from riva_kit.data.boxes import concat_boxes
from riva_kit.data.tables import read_cells, read_predictions
from riva_kit.ensemble.calibration import Calibration, create_initial_calibration
from riva_kit.ensemble.members import Members, load_member_scores
from riva_kit.evaluation.bootstrap import bootstrap_map, compute_interval
from riva_kit.evaluation.metric import score
from riva_kit.recipes.schema import ENSEMBLE
from riva_kit.runs.fusion import create_point_fusion, get_members
from riva_kit.runs.store.partitions import VAL
from riva_kit.runs.store.run import Run

FREQUENT_CLASSES = ("NILM", "ASCUS", "LSIL")


def build_scored_rows(run: Run, members: Members, calibration: Calibration) -> pd.DataFrame:
    """For the fields behind the run's printed score."""
    fusion = replace(create_point_fusion(run.read_recipe(), run.read_dataset(), calibration), members=members)
    groups, saved = run.read_held_out().groups, load_member_scores(run.member_scores_file)
    fields = (
        pair for group in ([VAL] if VAL in groups else groups) for pair in zip(groups[group], saved[group], strict=True)
    )
    return concat_boxes(fusion.build_rows(name, scores) for name, scores in fields)


def iterate_ablations(run: Run) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each row adds to the one before. All but the last have the fusion's starting weights."""
    all_members, class_count = get_members(run.read_recipe()), len(run.read_dataset().classes)

    def build_unfitted_rows(members: Members) -> pd.DataFrame:
        return build_scored_rows(run, members, create_initial_calibration(members, class_count))

    members = Members(all_members.detectors, {}, {})
    yield "The centre detector, with context", build_unfitted_rows(members)
    for name in sorted(all_members.classifiers, key=all_members.rescorers.__contains__):
        members = replace(members, classifiers=members.classifiers | {name: all_members.classifiers[name]})
        yield f"+ `{name}`'s classes", build_unfitted_rows(members)
    yield "+ the rescored presence", build_unfitted_rows(all_members)
    yield "+ fitted weights (all of `best`)", read_predictions(run.get_predictions_file(ENSEMBLE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=lambda text: Run(Path(text)))
    run = parser.parse_args().run
    rows, truth = dict(iterate_ablations(run)), read_cells(run.truth_file)
    samples = bootstrap_map(run.read_dataset(), truth, *rows.values())
    print(f"| | mAP50-95 | Gain on the row above, 95% | {' | '.join(FREQUENT_CLASSES)} |\n{'|---' * 6}|")
    for index, (name, boxes) in enumerate(rows.items()):
        result = score(boxes, truth)
        gain = "{:+.3f} to {:+.3f}".format(*compute_interval(samples[index] - samples[index - 1])) if index else ""
        class_columns = " | ".join(f"{result.per_class[name]:.3f}" for name in FREQUENT_CLASSES)
        print(f"| {name} | {result.map50_95:.3f} | {gain} | {class_columns} |")


if __name__ == "__main__":
    main()
