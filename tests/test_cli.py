import json
import os
import subprocess

import pytest

import tunebook as tb
from tests.helpers import TUNEBOOK, assert_same_bits, save_config
from tunebook.cli import main


def test_train_carries_on_and_resume_extends(configure, stopped_at, tmp_path, capsys):
    run = stopped_at(configure(steps=3), 1)
    assert main(["train", str(save_config(configure(steps=3), tmp_path / "c.json"))]) == 0
    assert "finished at step 3; fixed-noise loss" in capsys.readouterr().out
    assert main(["resume", str(run.checkpoints()[2]), "--steps", "6"]) == 0
    assert "warning: " in capsys.readouterr().err
    assert_same_bits(run, tb.fit(configure("straight")))


def test_resume_with_changed_data_needs_the_flag(configure, stopped_at, photos, capsys):
    folder = str(stopped_at(configure(), 1).folder)
    (photos / "3.txt").write_text("new")
    assert main(["resume", folder]) == 1
    assert "3.png: the caption changed" in capsys.readouterr().err
    assert main(["resume", folder, "--accept-changed-data"]) == 0


def test_check_prints_json_and_fails_on_problems(photos, capsys):
    assert main(["check", str(photos), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    first = {"path": "0.png", "caption": "caption 0", "width": 40, "height": 30}
    assert (printed["items"][0], printed["problems"]) == (first, [])
    (photos / "empty.jpg").touch()
    assert main(["check", str(photos), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["problems"][0]["path"] == "empty.jpg"
    assert main(["check", str(photos)]) == 1
    assert "empty.jpg: is empty" in capsys.readouterr().out


def test_check_survives_a_terminal_that_cannot_show_a_name(photos):
    (photos / "café.txt").touch()
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([*TUNEBOOK, "check", photos], env=ascii_only, capture_output=True)
    assert rb"caf\xe9.txt: is a caption with no picture" in done.stdout


@pytest.mark.parametrize("command", ["train", "resume"])
def test_a_missing_file_is_one_line(command, tmp_path, capsys):
    assert main([command, str(tmp_path / "nope")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"error: {tmp_path / 'nope'}: ")


def test_an_unknown_flag_is_refused(photos):
    with pytest.raises(SystemExit, match="2"):
        main(["check", str(photos), "--jsn"])


def test_a_quantised_run_is_finished_at_full_precision(tune, stopped_at, capsys):
    run = stopped_at(tune("sd15", quantize=4), 2)
    assert main(["resume", str(run.folder), "--quantize", "none", "--backend", "torch"]) == 0
    assert "quantize was 4 and is None" in capsys.readouterr().err
    assert main(["resume", str(run.folder), "--quantize", "8", "--steps", "5"]) == 0
    assert (run.config.quantize, run.status.step) == (8, 5)


def test_export_takes_any_checkpoint_of_a_run(configure, tmp_path, capsys):
    run, out = tb.fit(configure(steps=4)), tmp_path / "out"
    for given, step in (("2", 2), ("best", run.best_step())):
        assert main(["export", str(run.folder), str(out), "--step", given]) == 0
        assert tb.diff(out, run.checkpoints()[step]).total.distance == 0
    assert main(["export", str(run.folder), str(out), "--step", "3"]) == 1
    assert "no checkpoint at step 3; the nearest are 2, 4" in capsys.readouterr().err
    assert main(["export", str(out), str(tmp_path / "other"), "--step", "2"]) == 1
    assert "not a run folder" in capsys.readouterr().err


def test_control_characters_in_names_never_reach_the_terminal(configure, photos, tmp_path, capsys):
    run = tb.fit(configure("r\x1b[2J", steps=1))
    (photos / "x\x1b[2J\x9b\ny.png").touch()
    assert main(["check", str(photos)]) == main(["resume", str(run.folder), "--steps", "2"]) == 1
    assert main(["export", str(run.folder), str(tmp_path / "o\x1b")]) == 0
    printed = "".join(capsys.readouterr()) + repr(run)
    assert "x\\x1b[2J\\x9b\\ny.png: is empty" in printed
    assert not {"\x1b", "\x9b"} & set(printed)
