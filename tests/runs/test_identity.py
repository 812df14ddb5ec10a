"""The one answer to "is this the same run?", and the roles of settings that it goes by."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

import tunebook as tb
from tunebook.runs import record as records
from tunebook.runs.identity import Part, differences
from tunebook.runs.reader import as_run, origin_of
from tunebook.training.config import Role, revise

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
STORED = sorted(path.parent for path in FIXTURES.rglob("run.json"))


def found(then, now):
    return {(difference.part, difference.name) for difference in differences(then, now)}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"seed": 7}, {(Part.SETTING, "seed")}),
        ({"rank": 64}, {(Part.SETTING, "rank")}),  # alpha only follows it
        ({"keep_checkpoints": 9}, {(Part.OPTION, "keep_checkpoints")}),
        ({"data": "/elsewhere"}, {(Part.PATH, "data")}),
        ({"timestep_power": 1}, set()),  # the default, written out
        ({"start_from": "/a.safetensors"}, {(Part.PATH, "start_from"), (Part.MODEL, "start_from")}),
    ],
)
def test_a_changed_setting_is_told_with_its_part(changes, expected):
    then = records.read(FIXTURES / "format_2/run")
    assert found(then, replace(then, user_config=revise(then.user_config, changes))) == expected


def test_a_changed_file_is_told_under_the_setting_that_gives_it():
    then = records.read(FIXTURES / "format_2/run")
    at = next(index for index in then.active if not then.examples[index].held_out)
    examples = list(then.examples)
    examples[at] = replace(examples[at], digest="another")
    (difference,) = differences(then, replace(then, examples=tuple(examples)))
    assert (difference.part, difference.name) == (Part.DATA, "data")
    assert difference.text == f"{examples[at].path}: the picture changed"


def test_runs_of_two_jobs_differ_in_that_alone():
    pictures, songs = (records.read(FIXTURES / f"format_{n}/run") for n in (2, 4))
    assert found(pictures, songs) == {(Part.JOB, "model")}


@pytest.mark.parametrize("folder", STORED, ids=lambda path: str(path.relative_to(FIXTURES)))
def test_a_stored_run_is_itself_once_it_is_written_in_todays_format(folder):
    then = records.read(folder)
    raw = records.dump(then, folder)
    assert json.loads(raw)["tunebook_format"] == records.FORMAT
    now = records.parse(raw, folder, folder)
    assert differences(then, now) == []
    assert json.loads(records.dump(now, folder)) == json.loads(raw)
    assert now.config == then.config


@pytest.mark.parametrize(
    ("name", "origin"),
    [  # as the release of format 8 computed them, and stored them in these runs' branches
        ("format_1/run", "dfa74b6beb7073f4ce285a333e7aedd5"),
        ("format_4/run", "634fbdff1b849c552236e4e5f1be717c"),
        ("format_8/layout/run", "c83fd6a9abb02b2efefa0619e8be78ea"),
        ("format_8/settings", "1134cf76ccef2ad9fc5f25d4b20a988c"),
        ("format_8/lora", "c1bcc0ae6982667ac94c02628d13b58c"),
    ],
)
def test_a_stored_run_keeps_the_origin_that_its_branches_know(name, origin):
    assert origin_of(as_run(FIXTURES / name)) == origin


def test_the_keys_that_a_branch_may_change_are_those_of_the_docstring():
    listed = tb.Run.branch.__doc__.partition("**changes:")[2].partition("`steps`")[0]
    assert set(re.findall(r"`(\w+)`", listed)) == set(tb.Config.keys_with(Role.BRANCHABLE))


@pytest.mark.parametrize("name", ["format_2/run", "format_4/run"])
def test_a_folder_runs_config_is_the_public_class_with_every_key(name):
    config = tb.Run(FIXTURES / name).config
    assert type(config) is tb.Config
    assert tb.Config(**config.model_dump()) == config
