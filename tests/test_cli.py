import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from docs.generate_reference import REFERENCE_PATH, list_commands, render_reference
from riva_kit.cli import arguments, create_parser, kaggle, main
from riva_kit.data.dataset import RIVA
from riva_kit.data.submission import write_submission
from riva_kit.messages import format_count
from tests.support import ROOT, make_command_line, make_random_case


@pytest.mark.parametrize(
    "command",
    [
        "-m riva_kit validate p.csv",
        "-m riva_kit score p.csv t.csv --interval",
        "SUBMIT p.csv -m message --dry-run",
    ],
)
def test_light_commands_import_neither_torch_nor_the_kaggle_client(tmp_path, command):
    predictions, truth = make_random_case(0)
    write_submission(predictions, tmp_path / "p.csv")
    truth.to_csv(tmp_path / "t.csv", index=False)
    words = [str(ROOT / "submit.py") if word == "SUBMIT" else word for word in command.split()]
    process = subprocess.run([sys.executable, "-X", "importtime", *words], cwd=tmp_path, capture_output=True, text=True)
    imported_modules = set(re.findall(r"\| +(\w+)", process.stderr))
    assert process.returncode == 0
    assert "riva_kit" in imported_modules
    assert not imported_modules & {"torch", "kaggle", "kagglesdk"}


def test_a_user_error_is_one_line_on_stderr():
    process = subprocess.run([sys.executable, "-m", "riva_kit", "validate", "no.csv"], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (
        1,
        "",
        "error: no.csv is not a file. Check the path.\n",
    )


def test_only_the_dataset_module_names_a_class():
    for path in (ROOT / "riva_kit").rglob("*.*"):
        if path.suffix in (".py", ".html", ".js", ".toml") and path.name != "dataset.py":
            assert not {*re.findall(r"\w+", path.read_text())} & {*RIVA.names}, path


def test_no_code_outside_models_depends_on_a_kind():
    for path in (ROOT / "riva_kit").rglob("*.py"):
        if not path.is_relative_to(ROOT / "riva_kit/models"):
            assert not re.findall(r"riva_kit\.models\.[a-z]|\.kind\b ==", path.read_text().replace("dtype.kind", "")), (
                path
            )


@pytest.mark.parametrize(
    "parser", [*list_commands(create_parser()), kaggle.create_submit_parser()], ids=lambda p: p.prog
)
def test_every_argument_has_help_and_every_command_an_example_that_parses(parser):
    assert all(action.help for action in parser._actions)
    example = parser.format_help().partition("example:\n")[2]
    assert parser.parse_args(shlex.split(example.partition(parser.prog)[2])).command


def test_the_next_step_quotes_paths(data_copy, capsys):
    main(["check", str(data := data_copy.rename(data_copy.with_name("my $data; x")))])
    (suggested,) = re.findall("^Next: .*`(.*)`", capsys.readouterr().err, re.MULTILINE)
    assert create_parser().parse_args(shlex.split(suggested)[1:]).data == data


def test_counts_are_pluralised():
    texts = [format_count(amount, "minute") for amount in (1, 1.0001, 0.5, 7.333, 3000)]
    assert texts == ["1 minute", "1 minute", "0.5 minutes", "7.33 minutes", "3000 minutes"]


def test_a_closed_pipe_exits_without_output(small_data):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    process = subprocess.run(
        make_command_line("check", small_data), stdout=write_descriptor, stderr=subprocess.PIPE, text=True
    )
    os.close(write_descriptor)
    assert (process.returncode, process.stderr) == (141, "")


def test_help_imports_no_third_party_library():
    code = "import sys; from riva_kit.cli import create_parser; create_parser().format_help(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {*modules} & {"numpy", "pandas", "pydantic", "riva_kit.api"}


@pytest.mark.parametrize("script", ["site-packages/riva_kit/project/submit.py", "site-packages/submit.py"])
def test_the_suggested_upload_uses_the_script_and_interpreter_of_the_installation(tmp_path, monkeypatch, script):
    (script := tmp_path / script).parent.mkdir(parents=True)
    script.touch()
    monkeypatch.setattr(arguments, "__file__", str(tmp_path / "site-packages/riva_kit/cli/arguments.py"))
    monkeypatch.setenv("PATH", "")
    command = arguments.format_submit_command(Path("p.csv"), {"track": "b"})
    assert shlex.split(command) == [sys.executable, str(script), "p.csv", "--track", "b"]


def test_the_reference_is_current():
    reference = REFERENCE_PATH.read_text(encoding="utf-8")
    assert reference == render_reference(), "docs/reference.md is outdated. Run `make docs`."
    assert not re.findall(r"^- .*: *$", reference, re.MULTILINE), "Give each recipe key a Field(description=...)."
