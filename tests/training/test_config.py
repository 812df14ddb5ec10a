import json
from contextlib import nullcontext
from pathlib import Path

import pydantic
import pytest

import tunebook as tb

REQUIRED = {"model": "google/ddpm-cifar10-32", "data": "photos", "out": "runs/a"}
TOML = 'model = "google/ddpm-cifar10-32"\ndata = "photos"\nout = "runs/a"\nprompt = "Zoë’s dog"\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("suffix", ["toml", "json", "JSON"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, suffix, encoding):
    as_json = json.dumps(REQUIRED | {"prompt": "Zoë’s dog"}, ensure_ascii=False, indent=1)
    file = tmp_path / f"config.{suffix}"
    file.write_text(TOML if suffix == "toml" else as_json, encoding, newline="\r\n")
    shown = pytest.warns(tb.TunebookWarning, match="read as Windows-1252: .*Zoë’s dog")
    with shown if encoding == "cp1252" else nullcontext():
        config = tb.Config.load(file)
    assert (config.model, config.prompt) == ("google/ddpm-cifar10-32", "Zoë’s dog")
    assert (config.data, config.out) == (tmp_path / "photos", tmp_path / "runs/a")


def test_a_model_folder_is_relative_to_the_file(tmp_path):
    (tmp_path / "models/base").mkdir(parents=True)
    (tmp_path / "c.json").write_text(json.dumps(REQUIRED | {"model": "models/base"}))
    assert tb.Config.load(tmp_path / "c.json").model == str(tmp_path / "models/base")


def test_paths_do_not_follow_a_later_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = tb.Config(**REQUIRED, held_out="~/other")
    monkeypatch.chdir("/")
    assert config.out == tmp_path / "runs/a"
    assert config.held_out == Path.home().resolve() / "other"


def test_every_misspelt_key_gets_the_nearest_valid_name():
    with pytest.raises(pydantic.ValidationError) as raised:
        tb.Config(**REQUIRED, learnig_rate=1e-3, Batchsize=2)
    assert '"learnig_rate"; the nearest valid names are learning_rate' in str(raised.value)
    assert '"Batchsize"; the nearest valid names are batch_size' in str(raised.value)


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("use_dora", 'here it is adapter = "dora"'),
        ("load_in_4bit", "here it is quantize = 4"),
        ("rink", "the nearest valid names are rank"),
        ("decay", "the nearest valid names are ema_decay, weight_decay"),
        *(
            (key, "no setting has a name like it")
            for key in ("use_rslora", "xformers", "bias", "name", "logging_steps", "push_to_hub")
        ),
    ],
)
def test_an_unknown_key_gets_no_far_fetched_suggestion(key, hint):
    with pytest.raises(pydantic.ValidationError) as raised:
        tb.Config(**REQUIRED, **{key: True})
    assert raised.value.errors()[0]["msg"].endswith(f'unknown key "{key}"; {hint}')


@pytest.mark.parametrize(
    "bad",
    [
        {"steps": 0},
        {"steps": True},
        {"steps": 1.5},
        {"learning_rate": float("nan")},
        {"learning_rate": 0},
        {"seed": -1},
        {"resolution": 100_000},
        {"targets": []},
        {"backend": "jax"},
        {"device": "gpu"},
        {"out": ""},
    ],
    ids=str,
)
def test_a_bad_value_is_refused_by_name(bad):
    with pytest.raises(pydantic.ValidationError, match=next(iter(bad))):
        tb.Config(**REQUIRED | bad)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("c.toml", TOML + "stepz = 3", '"stepz"; the nearest valid names are steps'),
        ("c.toml", TOML + "steps = -3\nrank = 0", r"(?s)steps: .*\(got -3\).*rank: "),
        ("c.toml", TOML + "steps = ", "Invalid value"),
        ("c.toml", 'model = "m"', "data: Field required"),
        ("c.json", '{"steps": 1, "steps": 2}', '"steps" is given twice'),
        ("c.json", '{"learning_rate": NaN}', "learning_rate: Input should be a finite number"),
        ("c.json", "[1]", "valid dictionary"),
        ("c.json", "[" * 100_000, "nested too deeply"),
        ("c.json", " " * 2_000_000, "limit of 1,024 KiB"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(tb.TunebookError, match=cause) as raised:
        tb.Config.load(tmp_path / name)
    assert str(raised.value).startswith(str(tmp_path / name))


def test_a_switch_of_another_job_is_told_of_even_when_it_is_off(rehearse):
    with (
        pytest.warns(tb.TunebookWarning, match="gradient_checkpointing = False has no effect"),
        pytest.raises(tb.TunebookError, match="no buckets to plan"),
    ):
        tb.plan(rehearse(gradient_checkpointing=False))


def test_only_a_config_or_its_file_can_be_fitted():
    with pytest.raises(tb.TunebookError, match="or a config file, not a dict"):
        tb.fit({"model": "m"})
