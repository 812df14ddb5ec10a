"""A wrong config or caption file is refused quickly, and never waited for."""

import os

import pytest

import tunebook as tb
from tests.helpers import at_most_calls, save_photo
from tunebook.cli import main

START = 'model = "m"\ndata = "d"\nout = "o"\n'
HOSTILE = {
    "key.toml": ("a." * 100_000 + "a = 1", "nested too deeply"),
    "quoted.toml": ("[" + '"a" . ' * 90_000 + "a]", "nested too deeply"),
    "inline.toml": ("a = {" + "'a'." * 90_000 + "a = 1}", "nested too deeply"),
    "arrays.toml": ("a = " + "[" * 90_000, "nested too deeply"),
    "tables.toml": ("".join(f"[t{n}{'.a' * 30}]\n" for n in range(9000)), "dots and brackets"),
    "deep.json": ('{"a":' * 100_000, "nested too deeply"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_config_that_would_take_long_to_parse_is_refused_quickly(tmp_path, capsys, name):
    text, cause = HOSTILE[name]
    (file := tmp_path / name).write_text(text)
    with at_most_calls(100_000), pytest.raises(tb.TunebookError, match=f"{name}: .*{cause}"):
        tb.Config.load(file)
    with at_most_calls(100_000):
        assert main(["import", str(file), str(tmp_path / "out.toml")]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("targets = [" + "1," * 30_000 + "]", "items in its lists"),
        ("rank = 0x" + "f" * 9000, "large"),
    ],
    ids=["list", "number"],
)
def test_an_outsized_value_is_refused(tmp_path, line, cause):
    (file := tmp_path / "a.toml").write_text(START + line)
    with pytest.raises(tb.TunebookError, match=cause):
        tb.Config.load(file)


def test_very_many_faults_give_a_short_message(tmp_path):
    (file := tmp_path / "a.toml").write_text(START + "".join(f"k{n}=1\n" for n in range(5000)))
    with pytest.raises(tb.TunebookError, match='unknown key "k0"') as caught:
        tb.Config.load(file)
    assert len(str(caught.value).splitlines()) == 50


@pytest.mark.parametrize("name", ["a.txt", "metadata.csv", "tunebook-marks.json"])
@pytest.mark.parametrize("make", [os.mkfifo, lambda path: os.symlink("/dev/zero", path)])
def test_a_pipe_or_a_device_in_the_data_is_refused(tmp_path, name, make):
    save_photo(tmp_path / "a.png", 0)
    make(tmp_path / name)
    (problem,) = tb.check(tmp_path).problems
    assert (problem.path, problem.blocks_training) == (name, True)
    assert "a pipe or a device" in problem.message


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_a_config_that_is_no_file_is_refused(tmp_path, make):
    make(tmp_path / "a.toml")
    with pytest.raises(tb.TunebookError, match="is a folder, a pipe or a device"):
        tb.Config.load(tmp_path / "a.toml")
