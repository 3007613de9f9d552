"""A file that a command writes never takes the place of one that it reads."""

import json
import subprocess
import sys

import pytest

from overspill import cli
from overspill.diagnostics.trace.file import read


@pytest.fixture
def refused(tmp_path, monkeypatch, capsys):
    def run(*arguments, reason="which the command names too"):
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        monkeypatch.setattr(sys, "argv", ["overspill", *arguments])
        with pytest.raises(SystemExit) as end:
            cli.main()
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
        return end.value.code == 2 and reason in capsys.readouterr().err

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("warnings.showwarning", None)
    monkeypatch.setattr("overspill.launcher.run.launch", None)
    monkeypatch.setattr("overspill.launcher.child.ChildProcess", None)
    (tmp_path / "in.py").write_text("mine")
    (tmp_path / "link").symlink_to("in.py")
    return run


@pytest.mark.parametrize("option", ["--stats", "--trace"])
def test_a_file_that_the_command_names_is_refused(refused, option):
    for words in (["link"], ["--config=in.py"], ["-fin.py"], ["cat <'in.py'"]):
        assert refused("run", option, "./in.py", "--", "program", *words)
    assert refused("run", option, "new", "--", "program", "new")


@pytest.mark.parametrize("option", ["--stats", "--trace"])
def test_a_file_that_is_not_earlier_output_is_refused(refused, option, tmp_path):
    other = {"reason": f"Give {option} another name, or remove the file"}
    assert refused("run", option, "link", "--", "python", "-m", "in", **other)
    for text in ('MARK = "overspill_trace"', json.dumps({"command": ["train"]}, indent=2)):
        (tmp_path / "in.py").write_text(text)
        assert refused("run", option, "in.py", "--", "program", **other)


def test_a_file_of_the_model_is_refused(refused):
    assert refused("generate", ".", "Hello", "--trace", "in.py", reason="remove the file")


def test_earlier_output_is_replaced_unless_the_program_writes_or_is_given_it(tmp_path):
    def run(*arguments, **options):
        command = [sys.executable, "-m", "overspill", "run", "--no-daemon", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)

    both, stats = ["--stats", "s.json", "--trace", "t.json"], tmp_path / "s.json"
    stats.touch()
    for program in ("true", "false"):
        run(*both, program)
        assert json.loads(stats.read_text())["command"] == [program]
        assert read(tmp_path / "t.json").command == [program]
    assert "remove the file" in run("--stats", "t.json", "true").stderr
    with stats.open() as file:
        assert run(*both, "cat", stdin=file).returncode == 2
    (tmp_path / "job").write_text("echo made > s.json; echo moved > new; mv new t.json")
    done = run(*both, "sh", "job")
    assert "the stats are in s.1.json" in done.stderr
    assert "the trace in t.1.json" in done.stderr
    assert json.loads((tmp_path / "s.1.json").read_text())["exit_code"] == 0
    assert [stats.read_text(), (tmp_path / "t.json").read_text()] == ["made\n", "moved\n"]
