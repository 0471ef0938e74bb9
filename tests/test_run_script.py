import importlib.util
from pathlib import Path


def test_setting_up_says_one_line_and_keeps_pip_quiet(tmp_path, monkeypatch, capsys):
    path = Path(__file__).parents[1] / "scripts" / "run.py"
    spec = importlib.util.spec_from_file_location("run", path)
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    commands = []
    monkeypatch.setattr(script, "VENV", tmp_path)
    monkeypatch.setattr(script, "create_environment", lambda: None)
    monkeypatch.setattr("subprocess.call", lambda command, **_: commands.append(command) or 0)
    script.set_up("")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Installing add_package") and "minutes" in line
    assert ["--quiet" in command for command in commands if "pip" in command] == [True]
