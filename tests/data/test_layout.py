"""Datasets as other trainers' users lay them out: kohya's folders, class pictures and pairs."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest

import tunebook as tb
from tests.helpers import PRETRAINED, ROOT, assert_same_bits, save_photo
from tunebook.cli import main


def folder_of(folder, *names):
    for seed, name in enumerate(names):
        save_photo(folder / name, seed)
    return folder


@pytest.fixture
def kohya(tmp_path):
    names = ("img/3_sks dog/a.png", "img/3_sks dog/b.png", "img/1_sks dog head/c.png")
    folder = folder_of(tmp_path / "kohya", *names, "reg/1_dog/x.png", "model/sample/s.png")
    save_photo(folder / "reg/1_dog/y.png", 9, size=(30, 56))
    (folder / "img/3_sks dog/b.txt").write_text("sks dog on grass")
    return folder


def batches(run):
    return [run.batch(step) for step in range(1, run.status.step + 1)]


def test_the_check_says_what_it_understood_of_kohyas_folders(kohya, capsys):
    report = tb.check(kohya)
    assert report.problems == []
    assert [(i.path, i.caption, i.repeats, i.is_class) for i in report.items] == [
        ("img/1_sks dog head/c.png", "sks dog head", 1, False),
        ("img/3_sks dog/a.png", "sks dog", 3, False),
        ("img/3_sks dog/b.png", "sks dog on grass", 3, False),
        ("reg/1_dog/x.png", "dog", 1, True),
        ("reg/1_dog/y.png", "dog", 1, True),
    ]
    for said in (repr(report), report._repr_html_().replace("&quot;", '"')):
        assert 'img/3_sks dog: 2 files, 3 repeats, "sks dog" where there is no caption' in said
        assert "reg/1_dog: 2 class pictures" in said
        assert "model: holds kohya's own output" in said.replace("&#x27;", "'")
    assert main(["check", str(kohya), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["items"][1]["repeats"] == 3
    assert "../reg: is not used unless it is given as class_data" in tb.check(kohya / "img").notes


def test_an_epoch_has_the_repeats_and_each_example_a_class_picture(configure, kohya, stopped_at):
    options = {"data": kohya, "batch_size": 1, "steps": 7, "prior_weight": 0.5}
    run = tb.fit(configure("straight", **options))
    own, partners = zip(*(batch.paths for batch in batches(run)), strict=True)
    assert Counter(path[-5:] for path in own) == {"a.png": 3, "b.png": 3, "c.png": 1}
    assert set(partners) == {"reg/1_dog/x.png", "reg/1_dog/y.png"}
    assert {batch.captions[1] for batch in batches(run)} == {"dog"}
    assert {rank.path for rank in run.ranking()} == set(own)
    assert run.config.class_data == kohya / "reg"
    assert run.adapter().trigger == "sks dog"
    assert "reg/1_dog: 2 class pictures" in repr(tb.plan(run.config))
    assert_same_bits(tb.resume(stopped_at(configure(**options), 3)), run)


def test_the_loss_is_the_subjects_and_the_weighted_class_pictures(configure, kohya, model):
    """A plain pass over the batch that the run shows gives the step's gradient norm."""
    import diffusers
    import peft
    import torch

    run = tb.fit(configure(data=kohya, batch_size=2, steps=1, prior_weight=0.25, warmup_steps=0))
    unet = diffusers.UNet2DModel.from_pretrained(model, subfolder="unet")
    stock = peft.PeftModel.from_pretrained(
        unet, tb.save_adapter(tb.scale(run, 0), kohya.parent / "start", "peft"), is_trainable=True
    ).eval()
    batch = run.batch(1)
    answer = stock(torch.tensor(batch.noised), torch.tensor(batch.timesteps)).sample
    losses = (answer - torch.tensor(batch.noise)).square().mean((1, 2, 3))
    (losses[:2].mean() + 0.25 * losses[2:].mean()).backward()
    norm = sum(w.grad.square().sum() for w in stock.parameters() if w.grad is not None) ** 0.5
    assert batch.losses == pytest.approx(losses.detach().numpy(), rel=1e-4)
    assert run.metrics()["grad_norm"][0] == pytest.approx(float(norm), rel=1e-3)


def test_the_config_counts_before_a_folders_name(configure, kohya, capsys):
    run = tb.fit(configure(data=kohya, batch_size=1, steps=3, repeats={"img": 1}, prompt="rex"))
    for said in (capsys.readouterr().err, repr(tb.plan(run.config))):
        assert "img/3_sks dog: 2 files" not in said
        assert "model: holds kohya's own output" in said
    seen = {batch.paths[0][-5:]: batch.captions[0] for batch in batches(run)}
    assert seen == {"a.png": "rex", "b.png": "sks dog on grass", "c.png": "rex"}


@pytest.mark.parametrize(
    "folders",
    [
        ["2024_holiday"],
        ["01_intro", "07_end"],
        ["12_25_2023"],
        ["1_front", "2_side", "3_back"],
        ["100_PANA", "101_FUJI"],
    ],
)
def test_other_numbers_are_no_repeats(tmp_path, folders):
    report = tb.check(folder_of(tmp_path, *(f"{name}/a.png" for name in folders)))
    assert {(item.repeats, item.caption) for item in report.items} == {(1, None)}
    assert report.problems == []


@pytest.mark.parametrize(
    ("names", "roles"),
    [
        (["dog/img/5_sks/a", "dog/reg/1_dog/b", "dog/model/sample/c"], [5, "class"]),
        (["class_images/1_dog/a", "img/1000_sks/b"], ["class", 1000]),
        (["1_sks/a", "2_sks/b", "3_sks/c"], [1, 2, 3]),
        (["img/05_sks/a", "reg/b"], [5, "class"]),
    ],
)
def test_kohyas_folders_are_known_at_any_depth_and_by_their_company(
    configure, tmp_path, names, roles
):
    folder = folder_of(tmp_path / "data", *(f"{name}.png" for name in names))
    report = tb.check(folder)
    assert ["class" if item.is_class else item.repeats for item in report.items] == roles
    config = tb.fit(configure(data=folder, steps=1)).config
    assert tb.fit(config).status.step == 1


def test_kohyas_output_has_no_problems_and_may_be_held_out(configure, kohya):
    (kohya / "model/sample/empty.png").touch(), (kohya / "model/prompt.txt").write_text("sks")
    assert tb.check(kohya).problems == []
    save_photo(kohya / "output/a.png", 77)
    assert tb.fit(configure(data=kohya, held_out=kohya / "output", steps=1)).held_out_loss()


def test_a_run_on_img_alone_says_that_reg_is_not_used(configure, kohya, capsys):
    tb.fit(configure(data=kohya / "img", steps=1))
    assert "../reg: is not used unless it is given as class_data" in capsys.readouterr().err


def test_a_run_cannot_gain_or_lose_its_class_pictures(configure, kohya):
    plain = tb.fit(configure("plain", steps=1))
    with pytest.raises(tb.TunebookError, match="began without class pictures"):
        tb.resume(plain, steps=2, class_data=kohya / "reg", accept_changed_data=True)
    run = tb.fit(configure(data=kohya, steps=1))
    shutil.rmtree(kohya / "reg")
    with pytest.raises(tb.TunebookError, match="began with class pictures"):
        tb.resume(run, steps=2, accept_changed_data=True)


def test_the_export_names_the_label_that_is_seen_most(configure, tmp_path):
    folder = folder_of(tmp_path / "data", "10_sks dog/a.png", "1_dog/b.png", "1_dog/c.png")
    assert tb.fit(configure(data=folder, steps=1)).adapter().trigger == "sks dog"


@pytest.mark.parametrize("place", ["photos/others", "others"])
def test_class_data_is_trained_in_each_bucket_and_nothing_is_drawn(tune, tmp_path, place):
    folder = folder_of(tmp_path / place, *(f"{n}.png" for n in "pqrstuv"))
    for name in "pqrst":  # which have the bytes of the subject's
        (folder / f"{name}.png").unlink()
    (folder / "u.txt").write_text("a [trigger] poodle")
    options = {"class_data": folder, "class_prompt": "a dog", "trigger": "sks", "steps": 10}
    run = tb.fit(tune("sd15", **options))
    assert len({batch.pixels.shape for batch in batches(run)}) == 2
    pairs = {
        (p[-5:], c) for b in batches(run) for p, c in zip(b.paths[2:], b.captions[2:], strict=True)
    }
    assert pairs == {("u.png", "a poodle"), ("v.png", "a dog")}
    assert not list((run.folder / "inputs").glob("class_*"))
    assert "u.png" in run.report(tmp_path / "report.html").read_text()

    save_photo(folder / "v.png", 99)
    with pytest.raises(tb.TunebookError, match=r"v.png \(class picture\): the picture changed"):
        tb.resume(run, steps=11)


def test_a_run_and_its_class_pictures_move_together(configure, tmp_path, stopped_at):
    save_photo(tmp_path / "others/a.png", 50)
    straight = tb.fit(configure("straight", class_data=tmp_path / "others"))
    stopped_at(configure(class_data=tmp_path / "others"), 3)
    for name in ("run", "photos", "others"):
        shutil.move(tmp_path / name, tmp_path / "moved" / name)
    assert_same_bits(tb.resume(tmp_path / "moved/run"), straight)


def test_class_pictures_that_cannot_be_used_get_a_message(configure, film, kohya, tmp_path):
    with pytest.raises(tb.TunebookError, match="holds the data too"):
        tb.fit(configure(class_data=tmp_path))
    with pytest.raises(tb.TunebookError, match="which a video model is not trained on"):
        tb.fit(film("wan", class_data=kohya / "reg"))
    save_photo(tmp_path / "others/a.png", 50)
    with pytest.raises(tb.TunebookWarning, match="reg: is left out, since class_data takes its"):
        tb.fit(configure(data=kohya, class_data=tmp_path / "others"))


@pytest.mark.parametrize(
    ("names", "said"),
    [
        (["01_in.png", "01_out.png"], "goes with 01_out.png"),
        (["a-before.jpg", "a-after.jpg", "b-before.jpg", "b-after.jpg"], "has 2 such pairs"),
        (["01.png", "control/01.png"], "goes with control/01.png"),
        (["target/01.jpg", "control1/01.png"], "goes with target/01.jpg"),
        (["images/01.png", "conditioning_images/01.png"], "goes with images/01.png"),
        (["01.png", "01-masklabel.png"], "give a folder of masks as `masks`"),
        (["01.png", "01_target.png"], "goes with 01_target.png"),
        (["original/01.png", "edited/01.png"], "goes with original/01.png"),
        (["01.png", "01_depth.png"], "goes with 01_depth.png"),
        (["img/1.png", "control/1_0.png"], "goes with img/1.png"),
        ([f"{n}_{side}.png" for n in "123" for side in "RT"], "has 3 such pairs"),
        ([f"train{side}/{n}.png" for n in "123" for side in "AB"], "has 3 such pairs"),
    ],
)
def test_pairs_are_not_trained_as_unrelated_pictures(tmp_path, configure, names, said):
    (problem,) = tb.check(folder := folder_of(tmp_path / "data", *names)).problems
    assert (said in problem.message, problem.blocks_training) == (True, True)
    with pytest.raises(tb.TunebookError, match=said):
        tb.fit(configure(data=folder))


@pytest.mark.parametrize(
    ("names", "blocks"),
    [(["5_sks/a.png", "reg_dog/1_dog/b.png"], False), (["a.png", "reg/b.png"], True)],
)
def test_what_may_be_class_pictures_is_a_problem(tmp_path, names, blocks):
    (problem,) = tb.check(folder_of(tmp_path / "data", *names)).problems
    assert ("give it as class_data" in problem.message, problem.blocks_training) == (True, blocks)


@pytest.mark.parametrize("kept", ["1_dog/a.png", "5_dog/a.png", "a.png"])
@pytest.mark.parametrize("zero", ["0_old", "0_2023", "0_old/5_cat", "5_dog/0_rejects"])
def test_a_folder_of_0_repeats_is_left_out(tmp_path, kept, zero):
    report = tb.check(folder_of(tmp_path, kept, f"{zero}/b.png"))
    assert [item.path for item in report.items] == [kept]
    assert any("has 0 repeats, and is left out" in note for note in report.notes)


def test_a_folder_of_0_repeats_is_not_trained_but_may_be_held_out(configure, tmp_path):
    folder = folder_of(tmp_path / "data", "0_old/a.png", "0_test/b.png", "1_dog/c.png")
    run = tb.fit(configure(data=folder, held_out=folder / "0_test", steps=2))
    assert {path for batch in batches(run) for path in batch.paths} == {"1_dog/c.png"}
    assert run.held_out_loss()
    shutil.rmtree(folder / "1_dog")
    with pytest.raises(tb.TunebookError, match="0 repeats, so nothing is left"):
        tb.fit(configure("none", data=folder))


def test_names_that_only_look_like_pairs_are_no_problem(tmp_path):
    names = ["dog in snow.png", "inside.png", "outside.png", "a/01.png", "b/01.png", "1_start.png"]
    assert tb.check(folder_of(tmp_path, *names)).problems == []


def test_another_trainers_dataset_config_is_mentioned_and_ours_is_not(photos):
    (photos / "dataset.toml").write_text("[general]\nresolution = 512")
    (photos / "mine.toml").write_text("[[directory]]\nnum_repeats = 5")
    (photos / "run.toml").write_text('data = "."')
    assert [problem.path for problem in tb.check(photos).problems] == ["dataset.toml", "mine.toml"]


@pytest.mark.slow
def test_real_photos_train_the_pretrained_model_with_their_repeats(tmp_path):
    photos = sorted((ROOT / "data/corgi").glob("*.jpg"))
    others = sorted((ROOT / "tests/fixtures/grown_corgi").glob("*.*"))[:2]
    layout = {"img/3_sks dog": photos[:2], "img/1_sks dog": photos[2:4], "reg/1_dog": others}
    for name, files in layout.items():
        (tmp_path / "data" / name).mkdir(parents=True)
        for file in files:
            shutil.copy(file, tmp_path / "data" / name)
    quick = {"steps": 4, "batch_size": 2, "preview_every": 0, "evaluate_every": 0}
    run = tb.fit(tb.Config(model=PRETRAINED, data=tmp_path / "data", out=tmp_path / "run", **quick))
    seen = Counter(path.rpartition("/")[2] for batch in batches(run) for path in batch.paths[:2])
    assert [seen[photo.name] for photo in photos[:4]] == [3, 3, 1, 1]
    assert np.isfinite(run.metrics()["example_loss"]).all()
