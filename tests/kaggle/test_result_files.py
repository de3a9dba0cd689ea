from types import SimpleNamespace

from riva_kit.data.submission import write_submission
from riva_kit.kaggle.account import flow
from tests.support import make_random_case


def test_a_result_without_a_report_removes_the_earlier_report(tmp_path, monkeypatch):
    monkeypatch.setattr(flow, "execute_plan", lambda *_: None)
    write_submission(make_random_case(0)[0], tmp_path / "results/submission.csv")
    (tmp_path / "report.html").write_text("<!doctype html><title>earlier · riva-kit</title>")
    history = SimpleNamespace(get_directory=lambda _: tmp_path / "results")
    flow.KaggleExecutor.run_plan(SimpleNamespace(plan=[], output=SimpleNamespace(root=tmp_path), history=history))
    assert (tmp_path / "submission.csv").is_file()
    assert not (tmp_path / "report.html").exists()
