"""A file that a command writes never takes the place of one that it reads."""

import json
import subprocess
import sys

import pytest

from overspill import cli
from overspill.cli import output


@pytest.fixture
def refused(tmp_path, monkeypatch, capsys):
    def run(*arguments):
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        monkeypatch.setattr(sys, "argv", ["overspill", *arguments])
        with pytest.raises(SystemExit) as end:
            cli.main()
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
        return end.value.code == 2 and "which the command names too" in capsys.readouterr().err

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("warnings.showwarning", None)
    monkeypatch.setattr("overspill.sharing.launcher.launch", None)
    monkeypatch.setattr("overspill.sharing.child.Child", None)
    (tmp_path / "in.py").write_text("mine")
    (tmp_path / "link").symlink_to("in.py")
    return run


@pytest.mark.parametrize("option", ["--stats", "--trace"])
def test_a_file_that_the_command_names_is_refused(refused, option):
    for words in (["link"], ["--config=in.py"], ["-fin.py"], ["cat <'in.py'"], ["-m", "in"]):
        assert refused("run", option, "./in.py", "--", "program", *words)
    assert refused("run", option, "new", "--", "program", "new")


def test_a_file_of_the_model_is_refused(refused):
    assert refused("generate", ".", "Hello", "--trace", "in.py")


def test_a_file_that_the_program_uses_unannounced_is_spared(tmp_path):
    (tmp_path / "job").write_text("cat in.json; echo made > out.json")
    (tmp_path / "in.json").write_text("mine")
    run = [sys.executable, "-m", "overspill", "run", "--no-daemon", "--stats", "in.json"]
    options = {"cwd": tmp_path, "capture_output": True, "text": True}
    done = subprocess.run([*run, "--trace", "out.json", "sh", "job"], **options)
    assert "the stats are in in.1.json" in done.stderr
    assert "the trace in out.1.json" in done.stderr
    assert json.loads((tmp_path / "in.1.json").read_text())["exit_code"] == 0
    with (tmp_path / "in.json").open() as file:
        assert subprocess.run([*run, "cat"], stdin=file, **options).returncode == 2
    assert [(tmp_path / name).read_text() for name in ("in.json", "out.json")] == ["mine", "made\n"]


def test_a_file_that_cannot_be_watched_is_spared(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "_watch", lambda _: None)
    (tmp_path / "a").write_text("mine")
    with output.Output(tmp_path / "a", "the stats") as stats:
        stats.spare([], "--stats")
        with stats.writing() as file:
            file.write("new")
    assert [(tmp_path / name).read_text() for name in ("a", "a.1")] == ["mine", "new"]
