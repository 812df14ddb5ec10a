"""`tunebook import`. The expected values are the other trainers' defaults and their arithmetic."""

import json
import re

import pytest
import tomlkit

import tunebook as tb
from tests.helpers import at_most_calls, save_photo
from tunebook.cli import main
from tunebook.importers.translation import foreign_trainer

KOHYA = {
    "pretrained_model_name_or_path": "someone/model",
    "train_data_dir": "img",
    "output_dir": "output",
    "output_name": "dog",
    "network_module": "networks.lora",
    "resolution": "512,512",
}
GUI = {key: value for key, value in KOHYA.items() if key not in ("network_module", "resolution")}
GUI |= {"LoRA_type": "Standard", "max_resolution": "768,768", "epoch": 4, "max_train_steps": 0}
YAML = """
job: extension
config:
  name: dog
  process:
    - type: sd_trainer
      training_folder: output
      trigger_word: sks
      network: {type: lora, linear: 8, linear_alpha: 2}
      datasets:
        - {folder_path: img, resolution: [512, 768], caption_dropout_rate: 0.05}
      train:
        steps: 600
        lr: 1e-4
        # more
      model: {name_or_path: someone/model, arch: flux, quantize: true}
      sample: {prompts: ["[trigger] as [name]"]}
"""
MFLUX = {
    **{"model": "flux2-klein-base-4b", "data": "img", "seed": 3, "steps": 20},
    "training_loop": {"num_epochs": 7, "batch_size": 2, "timestep_low": 5},
    "optimizer": {"name": "Adam", "learning_rate": 2e-4, "gradient_accumulation_steps": 2},
    "checkpoint": {"output_path": "output", "save_frequency": 30},
    "lora_layers": {
        "targets": [
            {
                "module_path": "transformer_blocks.{block}.attn.to_out",
                "blocks": {"start": 1, "end": 4},
                "rank": 8,
            }
        ]
    },
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Three pictures that kohya sees ten times each, and two class pictures."""
    for index, folder in enumerate(["img/10_sks dog"] * 3 + ["reg/1_dog"] * 2):
        save_photo(tmp_path / folder / f"{index}.png", index)
    monkeypatch.chdir(tmp_path)


def write(path, content):
    dump = json.dumps if path.suffix == ".json" else tomlkit.dumps
    path.parent.mkdir(exist_ok=True)
    path.write_text(content if isinstance(content, str) else dump(content))
    return str(path)


@pytest.fixture
def imported(tmp_path, capsys):
    """Returns the new config, and the report's sections with each one's text on a line."""

    def run(content, name="theirs.toml"):
        out = tmp_path / "new/ours.toml"
        assert main(["import", write(tmp_path / name, content), str(out)]) == 0
        parts = (" ".join(part.split()) for part in capsys.readouterr().out.split("\n\n"))
        return tb.Config.load(out), dict(part.split(": ", 1) for part in parts)

    return run


@pytest.fixture
def refused(tmp_path, capsys):
    def run(content, name="theirs.toml", out="ours.toml"):
        assert main(["import", write(tmp_path / name, content), str(tmp_path / out)]) == 1
        return capsys.readouterr().err

    return run


def test_kohyas_defaults_are_written_out(imported, tmp_path):
    config, report = imported(KOHYA)
    assert (config.rank, config.alpha, config.steps, config.learning_rate) == (4, 1, 1600, 2e-6)
    assert (config.precision, config.resolution) == ("float32", (512, 512))
    assert (config.data, config.out) == (tmp_path / "img", tmp_path / "output/dog")
    assert {"ff.net.2", "proj_in"} < set(config.targets)
    assert "network_alpha is not set" in report["Notes"]
    assert config.text_encoder_learning_rate == 2e-6
    assert "the text encoder trains by default there" in report["Notes"]


def test_every_key_is_reported_and_counted(imported):
    values = KOHYA | {"lowram": True, "color_aug": False, "brand_new": False}
    _, report = imported({"first": values, "second": {"seed": 5}})
    text = " ".join(" ".join(each) for each in report.items())
    assert all(re.search(rf"\b{key}[,:]", text) for key in (*values, "seed"))
    assert "brand_new: not known" in report["Unsupported"]
    assert "color_aug" in report["No effect"]
    assert "10 keys" in text
    assert text.endswith("3 carried over, 4 translated, 2 unsupported, 1 with no effect")


def test_accumulation_multiplies_the_batch_and_epochs_count_repeats(imported):
    config, _ = imported(
        KOHYA
        | {"train_batch_size": 2, "gradient_accumulation_steps": 3, "max_train_epochs": 8}
        | {"max_train_steps": 99, "save_every_n_epochs": 2, "lr_warmup_steps": 0.25}
        | {"lr_scheduler": "cosine_with_restarts", "lr_scheduler_num_cycles": 3}
    )
    assert (config.batch_size, config.micro_batch_size) == (6, 2)
    assert (config.epochs, config.steps) == (8, None)
    # 30 examples make 5 steps an epoch, and 40 in all.
    assert (config.checkpoint_every, config.warmup_steps) == (10, 10)
    assert (config.schedule, config.restarts) == ("cosine", 2)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_class_pictures_leave_the_number_of_steps_as_in_kohya(imported, size):
    changes = {"reg_data_dir": "reg", "max_train_epochs": 2, "train_batch_size": size}
    config, _ = imported(KOHYA | changes)
    assert config.epochs * 30 / config.batch_size == 2 * (30 + 30) / size


def test_a_dataset_config_is_followed_and_works_alone(imported, tmp_path):
    save_photo(tmp_path / "img/far/0.png", 9)
    subsets = [{"image_dir": "img/10_sks dog", "num_repeats": 3}, {"image_dir": ".\\img\\far"}]
    subsets += [{"image_dir": "reg/1_dog", "is_reg": True, "class_tokens": "dog"}]
    datasets = [{"resolution": side, "subsets": subsets} for side in (512, 768)]
    values = {"general": {"shuffle_caption": True, "keep_tokens": 1}, "datasets": datasets}
    alone, report = imported(values, "set.toml")
    followed, _ = imported(KOHYA | {"dataset_config": "set.toml", "keep_tokens": 5})
    for config in (alone, followed):
        assert (config.data, config.class_data) == (tmp_path / "img", tmp_path / "reg/1_dog")
        assert [(s.folder, s.repeats) for s in config.subsets[:2]] == [
            ("10_sks dog", 3),
            ("far", 1),
        ]
        assert (config.resolutions, config.keep_tags) == ((512, 768), 1)
    assert (alone.learning_rate, alone.rank) == (None, None)
    assert "model" in report["Fill in before training"]


ADAFACTOR = {"optimizer_type": "Adafactor", "learning_rate": 0.01}
FIXED_RATE = ["relative_step=False", "scale_parameter=False"]
FLUX = {"network_module": "networks.lora_flux"}
SD2 = {"pretrained_model_name_or_path": "v2.safetensors", "v2": True}
TAGS = {"shuffle_caption": True}
GPUS = {"multi_gpu": True, "num_processes": 2, "lr_scheduler": "cosine"}


@pytest.mark.parametrize(
    ("changes", "key", "value"),
    [
        (ADAFACTOR | {"optimizer_args": FIXED_RATE}, "learning_rate", 0.01),
        (ADAFACTOR | {"optimizer_args": FIXED_RATE[:1]}, "learning_rate", 0.01),
        ({"optimizer_type": "Adam", "optimizer_args": ["weight_decay=0.1"]}, "weight_decay", 0),
        ({"noise_offset": 0.05}, "noise_offset", 0.05),
        ({"noise_offset": 0.05, "noise_offset_random_strength": True}, "noise_offset", 0),
        (FLUX | {"noise_offset": 0.05}, "noise_offset", 0),
        (FLUX | {"blocks_to_swap": 8}, "offloaded_blocks", 8),
        ({"blocks_to_swap": 8}, "offloaded_blocks", None),
        (SD2, "v_prediction", False),
        (SD2, "pipeline", "stabilityai/stable-diffusion-2-1-base"),
        (SD2 | {"v_parameterization": True}, "pipeline", "stabilityai/stable-diffusion-2-1"),
        (
            {"pretrained_model_name_or_path": "C:/a.ckpt", "v_parameterization": 1},
            "v_prediction",
            1,
        ),
        (TAGS, "shuffle_tags", True),
        (TAGS | {"keep_tokens_separator": "|||"}, "shuffle_tags", False),
        (GPUS | {"lr_warmup_steps": 100}, "warmup_steps", 50),
        ({"reg_data_dir": "reg/1_dog", "train_batch_size": 2}, "batch_size", 2),  # it finds none
    ],
)
def test_a_kohya_setting_is_carried_only_where_it_means_the_same(imported, changes, key, value):
    assert getattr(imported(KOHYA | changes)[0], key) == value


@pytest.mark.parametrize(
    ("old", "new", "key", "value"),
    [
        ("trigger_word: sks", "", "caption_dropout", 0.05),
        ("", "", "caption_dropout", 0),  # a dropped caption keeps the trigger there
        ("img,", "img, shuffle_tokens: true, keep_tokens: 1,", "keep_tags", 0),
        ("img,", "img, batch_size: 3,", "batch_size", 3),
        ("# more", "optimizer: adafactor", "max_grad_norm", 0),
        ("# more", "optimizer: adamw8", "weight_decay", 0),
        (
            "someone/model, arch: flux",
            "z.safetensors, arch: 'zimage:turbo'",
            "pipeline",
            "Tongyi-MAI/Z-Image-Turbo",
        ),
    ],
)
def test_an_ai_toolkit_setting_is_carried_only_where_it_means_the_same(
    imported, old, new, key, value
):
    assert getattr(imported(YAML.replace(old, new), "theirs.yaml")[0], key) == value


def test_inverted_masks_and_a_contrary_scheduler_must_be_filled_in(imported, tmp_path):
    inverted = YAML.replace("img,", "reg/1_dog, mask_path: img, invert_mask: true,")
    config, report = imported(inverted, "theirs.yaml")
    assert (config.masks.name, "invert_mask" in report["Fill in before training"]) == ("FILL-IN", 1)
    (tmp_path / "sd").mkdir()
    write(tmp_path / "sd/scheduler/scheduler_config.json", {"prediction_type": "v_prediction"})
    config, report = imported(KOHYA | {"pretrained_model_name_or_path": "./sd"})
    assert config.model.endswith("FILL-IN")
    assert "contradicts v_parameterization" in report["Fill in before training"]


def test_one_process_of_ai_toolkit_is_imported_alone(imported):
    process = {"type": "sd_trainer", "datasets": [{"folder_path": "img", "resolution": [1024]}]}
    assert imported(process, "process.json")[0].resolution == 1024


def test_paths_are_found_from_above_the_config_and_stay_relative(imported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "reg")
    config, _ = imported(KOHYA, "configs/theirs.toml")
    assert (config.data, config.out) == (tmp_path / "img", tmp_path / "output/dog")
    assert 'data = "../img"' in (tmp_path / "new/ours.toml").read_text()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"optimizer_type": "Prodigy", "learning_rate": 1}, ("prodigy", 1, 0)),
        ({"optimizer_type": "DAdaptAdam", "learning_rate": 1}, ("prodigy", None, 0.01)),
        ({"optimizer_type": "torch.optim.Muon", "learning_rate": 0.02}, ("muon", None, 0.01)),
        ({"optimizer_type": "Lion", "learning_rate": 1e-5}, ("adamw", None, 0.01)),
        ({"optimizer_type": "Adafactor", "learning_rate": 1}, ("adafactor", None, 0)),
        ({"optimizer_args": ["weight_decay=0.1"], "unet_lr": 3e-4}, ("adamw", 3e-4, 0.1)),
    ],
)
def test_a_rate_is_kept_only_for_the_optimizer_that_it_was_meant_for(imported, changes, expected):
    config, _ = imported(KOHYA | changes)
    assert (config.optimizer, config.learning_rate, config.weight_decay) == expected


def lycoris(*arguments, **changes):
    return {"network_module": "lycoris.kohya", "network_args": list(arguments), **changes}


def settings(config, expected):
    return {key: getattr(config, key) for key in expected}


TEXT = "text_encoder_learning_rate"
PRODIGY = {"optimizer_type": "Prodigy", "learning_rate": 1}
PRODIGYS_OWN = {"use_bias_correction": False, "safeguard_warmup": False}
FULL_RANK = {"adapter": "lokr", "lokr_full_rank": True, "rank": None, "alpha": None}
CACHED = {"cache_text_encoder_outputs": True}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (lycoris("dora_wd=True"), {"adapter": "dora"}),
        (lycoris("dora_wd=True", "bypass_mode=True"), {"adapter": None}),
        (lycoris("rs_lora=True", network_dim=16, network_alpha=2), {"alpha": 8}),
        (lycoris("algo=lokr", "factor=6", network_dim=100000), FULL_RANK | {"lokr_factor": 6}),
        (lycoris("algo=lokr", "factor=-1", "full_matrix=True"), FULL_RANK | {"lokr_factor": None}),
        (lycoris("algo=lokr", network_dim=64), FULL_RANK),  # 10,240 is 80 times 128
        (lycoris("algo=lokr", "factor=4"), {"rank": 4, "alpha": 1, "lokr_full_rank": None}),
        (lycoris("algo=lokr", "conv_dim=4", network_dim=9999), {"rank": 1024, "alpha": 1024}),
        ({"network_module": "networks.lokr", "network_dim": 10000}, FULL_RANK),
        ({"network_dropout": 0.1}, {"lora_dropout": 0.1}),
        (lycoris(network_dropout=0.1), {"lora_dropout": None}),
        (lycoris("dropout=0.2", "bypass_mode=True"), {"lora_dropout": 0.2}),
        ({"learning_rate": 1e-3, "unet_lr": 1e-4}, {TEXT: 1e-3, "learning_rate": 1e-4}),
        ({"text_encoder_lr": 0}, {TEXT: None}),
        ({"text_encoder_lr": 1e-5, "network_train_unet_only": True}, {TEXT: None}),
        (CACHED, {TEXT: None}),
        (FLUX | CACHED | {"text_encoder_lr": [1e-5, 1e-6]}, {TEXT: 1e-5}),
        ({"clip_skip": 2}, {"clip_skip": 2}),
        ({"clip_skip": 1}, {"clip_skip": None}),
        ({"clip_skip": 3, "pretrained_model_name_or_path": "a/ponyXL"}, {"clip_skip": None}),
        (FLUX | {"clip_skip": 2}, {"clip_skip": None}),
        (FLUX | {"timestep_sampling": "flux_shift", "discrete_flow_shift": 3}, {"guidance": 3.5}),
        (
            {"enable_bucket": True, "resolution": 1024, "bucket_reso_steps": 64},
            {"resolution": 1024},
        ),
        (PRODIGY, {"optimizer_args": PRODIGYS_OWN, TEXT: 1}),
        (
            PRODIGY | {"optimizer_args": ["d0=1e-5", "decouple=False", "weight_decay=0.1"]},
            {"optimizer_args": PRODIGYS_OWN | {"d0": 1e-5, "decouple": False}, "weight_decay": 0.1},
        ),
        (
            ADAFACTOR | {"optimizer_args": [*FIXED_RATE, "warmup_init=True", "eps=(1e-30,0.01)"]},
            {
                "learning_rate": None,
                "optimizer_args": {"scale_parameter": False, "relative_step": True}
                | {"warmup_init": True, "eps": [1e-30, 0.01]},
            },
        ),
        (
            {"sample_every_n_steps": 5, "sample_prompts": "a --n blur --s 9\nb --s 9 --n blur"},
            {"preview_prompts": ("a", "b"), "negative_prompt": "blur", "preview_steps": 9},
        ),
    ],
)
def test_kohyas_adapter_and_optimizer_are_as_it_would_train_them(imported, changes, expected):
    config, report = imported(KOHYA | changes)
    assert settings(config, expected) == expected
    assert "Unsupported" not in report


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        (lycoris("algo=loha"), "network_args.algo"),
        (lycoris("algo=lokr", "dora_wd=True"), "network_args.dora_wd"),
        (lycoris("dora_wd=True", "wd_on_output=False"), "network_args.wd_on_output"),
        (lycoris("algo=lokr", network_dim=16, network_alpha=8), "network_alpha"),
        (lycoris("preset=attn-only"), "network_args.preset"),
        ({"network_args": ["rank_dropout=0.1"]}, "network_args.rank_dropout"),
        (FLUX | {"network_args": ["train_t5xxl=True"]}, "network_args.train_t5xxl"),
        ({"unet_lr": 0, "text_encoder_lr": 5e-5}, "unet_lr"),
        (PRODIGY | {"text_encoder_lr": 0.5}, "text_encoder_lr"),
        ({"optimizer_type": "Lion", "text_encoder_lr": 1e-5}, "text_encoder_lr"),
        ({"optimizer_args": ["amsgrad=True"]}, "optimizer_args.amsgrad"),
        ({"enable_bucket": True, "bucket_reso_steps": 64}, "bucket_reso_steps"),
        ({"sample_every_n_steps": 5, "sample_prompts": "a --n blur\nb"}, "sample_prompts --n"),
    ],
)
def test_what_would_train_in_another_way_is_said_to_be_unsupported(imported, changes, key):
    assert f"{key}:" in imported(KOHYA | changes)[1]["Unsupported"]


@pytest.mark.parametrize(
    ("changes", "has", "lacks"),
    [
        (lycoris(), "conv_in", "unused"),
        (lycoris(pretrained_model_name_or_path="a/sdxl"), "conv1", "conv_in"),
        (lycoris("conv_dim=0"), "time_emb_proj", "conv1"),
        (lycoris("preset=attn-mlp"), "proj_in", "time_emb_proj"),
    ],
)
def test_lycoris_trains_the_layers_of_its_preset(imported, changes, has, lacks):
    targets = imported(KOHYA | changes)[0].targets
    layers = {name for target in targets for name in getattr(target, "layers", [target])}
    assert layers & {has, lacks} == {has}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"unet_lr": 1e-4, "text_encoder_lr": 0}, {TEXT: None}),
        ({"unet_lr": 0, "text_encoder_lr": 0, "learning_rate": 1e-3}, {TEXT: 1e-3}),
        ({"unet_lr": 1e-4, "text_encoder_lr": "5e-5"}, {TEXT: 5e-5}),
        ({"sdxl": True, "clip_skip": "2"}, {"clip_skip": None}),
        ({"dora_wd": True}, {"adapter": None}),
        ({"LoRA_type": "LyCORIS/LoCon", "dora_wd": True}, {"adapter": "dora"}),
        (
            {"LoRA_type": "LyCORIS/LoKr", "network_dim": 100000, "factor": 6, "use_cp": True},
            FULL_RANK | {"lokr_factor": 6},
        ),
    ],
)
def test_the_gui_passes_on_only_the_settings_of_the_chosen_adapter(imported, changes, expected):
    config, report = imported(GUI | changes, "theirs.json")
    assert settings(config, expected) == expected
    assert "Unsupported" not in report


PRESERVED = """diff_output_preservation: true
        diff_output_preservation_class: dog
        diff_output_preservation_multiplier: 0.5"""


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("", "", {"optimizer_args": {"eps": 1e-6}, TEXT: None}),
        ("type: lora", "type: dora, dropout: 0.1", {"adapter": "dora", "lora_dropout": 0.1}),
        ("type: lora", "type: lokr, lokr_factor: 8", FULL_RANK | {"lokr_factor": 8}),
        (
            "type: lora",
            "type: lokr, lokr_full_rank: false, dropout: 0.1",
            {"lokr_full_rank": None, "rank": 8, "alpha": 8, "lora_dropout": None},
        ),
        ("type: lora", "type: lora, lokr_full_rank: true", {"lokr_full_rank": None}),
        (
            "# more",
            "train_text_encoder: true\n        text_encoder_lr: 1\n        unet_lr: 1",
            {TEXT: 1e-4, "learning_rate": 1e-4},
        ),
        ("# more", PRESERVED, {"class_word": "dog", "prior_weight": 0.5}),
        ("sample: {", "sample: {neg: blur, ", {"negative_prompt": None}),
        (
            "flux, quantize: true}\n      sample: {",
            "sdxl}\n      sample: {neg: blur, ",
            {"negative_prompt": "blur"},
        ),
    ],
)
def test_ai_toolkits_adapter_is_as_it_would_train_it(imported, old, new, expected):
    config, report = imported(YAML.replace("0.05", "0").replace(old, new), "theirs.yaml")
    assert settings(config, expected) == expected
    assert "Unsupported" not in report


@pytest.mark.parametrize(
    "keys", ["control_path: [b, a]", "control_path: c, control_path_3: a, control_path_1: b"]
)
def test_several_controls_keep_their_order_if_the_model_takes_them(imported, tmp_path, keys):
    job = YAML.replace("img,", f"img, {keys},")
    job = job.replace("sample: {", "sample: {samples: [{prompt: a, ctrl_img: x, ctrl_img_2: z}], ")
    config, report = imported(job.replace("flux", "qwen_image_edit_plus"), "theirs.yaml")
    assert config.controls == (tmp_path / "b", tmp_path / "a")
    assert config.preview_control == (tmp_path / "x", tmp_path / "z")
    assert f"{tmp_path / 'b'} was not found" in report["Fill in before training"]
    config, report = imported(job.replace("flux", "flux_kontext"), "theirs.yaml")
    assert config.controls == tmp_path / "b"
    assert "takes one control" in report["Unsupported"]


def test_preservation_without_a_trigger_is_said_to_be_unsupported(imported):
    job = YAML.replace("# more", PRESERVED).replace("trigger_word: sks", "")
    config, report = imported(job, "theirs.yaml")
    assert config.class_word is None
    assert "diff_output_preservation_class" in report["Unsupported"]


def test_a_value_beyond_our_limits_is_left_out_and_said_to_be(imported):
    config, report = imported(KOHYA | {"network_dim": 2048, "network_alpha": 2048})
    assert (config.rank, config.alpha) == (None, None)
    assert "network_dim: rank is left at its default" in report["Unsupported"]


def test_the_guis_json_is_read_as_the_gui_runs_it(imported):
    config, report = imported(
        GUI
        | {"train_batch_size": "2", "lr_warmup": 10, "lr_scheduler": "cosine", "seed": ""}
        | {"optimizer": "AdamW8bit", "optimizer_args": '"betas=0.9,0.99" weight_decay=0.1'}
        | {"noise_offset": 0.1, "noise_offset_type": "Multires", "conv_dim": 4}
        | {"additional_parameters": "--max_grad_norm=0 --network_train_unet_only"},
        "theirs.json",
    )
    assert (config.epochs, config.warmup_steps, config.resolution) == (4, 6, (768, 768))
    assert (config.optimizer, config.betas, config.max_grad_norm) == ("adamw8bit", (0.9, 0.99), 0)
    assert config.noise_offset == 0
    assert "epoch: epochs = 4" in report["Carried over"]
    assert "conv_dim" in report["No effect"]


def test_secrets_are_neither_printed_nor_written(imported, refused, tmp_path):
    secrets = {"huggingface_token": "SECRET", "wandb_api_key": "SECRET", "new_token": "SECRET"}
    secrets["additional_parameters"] = "--wandb_api_key SECRET --other=SECRET"
    secrets["pretrained_model_name_or_path"] = "https://example.com/a.safetensors?token=SECRET"
    _, report = imported(GUI | secrets, "theirs.json")
    assert "SECRET" not in str(report) + (tmp_path / "new/ours.toml").read_text()
    assert "SECRET" not in refused('job: x\ntoken: "SECRET" y', "theirs.yaml")


def test_ai_toolkits_yaml(imported):
    config, _ = imported(YAML, "theirs.yaml")
    assert (config.learning_rate, config.steps, config.quantize) == (1e-4, 600, 8)
    assert (config.rank, config.alpha) == (8, 8)  # it ignores alpha for FLUX
    assert (config.trigger, config.preview_prompts) == ("sks", ("[trigger] as dog",))
    assert (config.resolutions, config.checkpoint_every) == ((512, 768), 1000)
    assert imported(YAML.replace("flux", "sdxl"), "theirs.yaml")[0].alpha == 2


@pytest.mark.parametrize(
    ("key", "steps"), [("gradient_accumulation", 600), ("gradient_accumulation_steps", 150)]
)
def test_ai_toolkits_two_kinds_of_accumulation_count_steps_differently(imported, key, steps):
    config, _ = imported(YAML.replace("# more", f"{key}: 4"), "theirs.yaml")
    assert (config.batch_size, config.micro_batch_size, config.steps) == (4, 1, steps)


def test_a_family_that_is_not_trained_must_be_filled_in(imported):
    _, report = imported(YAML.replace("flux", "lumina2"), "theirs.yaml")
    assert "does not train lumina2" in report["Fill in before training"]


def test_mfluxs_train_json(imported, tmp_path):
    (tmp_path / "img/preview_1.txt").write_text("a dog\n")
    values = MFLUX | {"monitoring": {"generate_image_frequency": 10}}
    config, report = imported(values, "train.json")
    assert config.model == "black-forest-labs/FLUX.2-klein-base-4B"
    assert (config.epochs, config.batch_size, config.checkpoint_every) == (7, 4, 15)
    assert (config.weight_decay, config.max_grad_norm, config.preview_prompts) == (0, 0, ("a dog",))
    [target] = config.targets
    assert (target.blocks, target.layers) == (("transformer_blocks.1-3",), ("attn.to_out.0",))
    assert (target.rank, target.alpha) == (8, 8)
    assert "timestep_low" in report["Unsupported"]


def test_mfluxs_older_form_gives_the_config_that_loading_it_does(imported, tmp_path):
    blocks = {"block_range": {"indices": [0]}, "layer_types": ["attn.to_q"], "lora_rank": 4}
    values = {
        **{"model": "dev", "seed": 1, "steps": 4, "guidance": 3, "width": 64, "height": 32},
        "training_loop": {"num_epochs": 3, "batch_size": 1},
        "optimizer": {"name": "AdamW", "learning_rate": 1e-4},
        "save": {"output_path": "output", "checkpoint_frequency": 2},
        "lora_layers": {"transformer_blocks": blocks},
        "examples": {"path": "img", "images": [{"image": "10_sks dog/0.png", "prompt": "a dog"}]},
    }
    assert imported(values, "train.json")[0] == tb.Config.load(tmp_path / "train.json")
    assert foreign_trainer(values) is None


def test_only_an_unedited_file_of_its_own_is_overwritten(imported, refused, tmp_path):
    imported(KOHYA)
    assert imported(KOHYA | {"seed": 7})[0].seed == 7
    out = tmp_path / "new/ours.toml"
    out.write_text(edited := out.read_text().replace("seed = 7", "seed = 8"))
    assert "choose another name" in refused(KOHYA, out="new/ours.toml")
    assert "choose another name" in refused(KOHYA, out="theirs.toml")
    assert out.read_text() == edited


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.toml", KOHYA | {"network_dim": "many"}, "network_dim: should be a number"),
        ("a.toml", KOHYA | {"resolution": [1, 2, 3]}, "resolution: should be a side"),
        ("a.toml", KOHYA | {"dataset_config": "img/10_sks dog/0.png"}, "0.png"),
        ("a.toml", {"model": "m", "data": "d", "out": "o"}, "is not a training config"),
        ("a.toml", "#" * (2 << 20), "larger than the limit"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.yaml", YAML.replace("sd_trainer", "generate"), "not one that trains"),
        ("a.yaml", YAML.replace("# more", "lr: 1"), '"lr" is given twice'),
        ("a.yaml", "job: !!python/name:os.getcwd ''", "is not valid YAML"),
        ("a.yaml", "job: &a [*a]", "aliases"),
        ("a.yaml", "job: [" + "a," * 50_000 + "]", "64 KiB for YAML"),
        ("a.json", GUI | {"additional_parameters": "a" * 900_000}, "longer than the limit"),
        ("a.toml", {"datasets": [{"image_directory": "img"}]}, "is not a training config"),
        ("a.toml", KOHYA | {"dit": "wan.safetensors"}, "is not a training config"),
        ("a.json", {"train_data_dir": "img", "num_train_epochs": 3}, "is not a training config"),
        ("a.toml", {"train_data_dir": "img", "these": 1, "those": 2}, "most of its keys"),
        ("a.toml", KOHYA | {"dataset_class": "mine.Data"}, "its code chooses the data"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_names_the_file_and_the_cause(refused, tmp_path, name, content, cause):
    error = refused(content, name)
    assert name in error
    assert cause in error
    assert not (tmp_path / "ours.toml").exists()


def test_an_alias_bomb_is_refused_quickly(refused):
    lines = [f"k{n}: &k{n} {{<<: [{', '.join([f'*k{n - 1}'] * 9)}]}}" for n in range(1, 30)]
    with at_most_calls(2_000_000):
        assert "aliases" in refused("\n".join(["k0: &k0 {a: b}", *lines]), "a.yaml")


def test_a_config_is_told_by_its_keys():
    found = map(foreign_trainer, (KOHYA, GUI, MFLUX, {"job": "extension", "config": {}}))
    assert list(found) == ["kohya sd-scripts", "kohya_ss", "mflux", "ai-toolkit"]
    assert foreign_trainer({"model": "m", "data": "d", "out": "o", "network_dim": 4}) is None


@pytest.mark.parametrize(
    ("family", "changes", "layer"),
    [
        ("sd15", {"network_args": ["conv_dim=2"], "reg_data_dir": "reg"}, "resnets.0.conv1"),
        ("flux-dev", {"network_module": "networks.lora_flux"}, "0.norm1_context.linear"),
    ],
)
def test_an_imported_kohya_config_trains(imported, stand_in, pytestconfig, family, changes, layer):
    model = {"pretrained_model_name_or_path": str(stand_in(family))}
    config, _ = imported(KOHYA | model | changes | {"resolution": 32, "max_train_steps": 2})
    own = {"device": pytestconfig.getoption("device"), "backend": "torch", "evaluate_every": 0}
    run = tb.fit(config.model_copy(update=own))
    alphas = run.adapter().alphas
    assert run.status.step == 2
    assert set(alphas.values()) == {1}
    assert any(name.endswith(layer) for name in alphas)


@pytest.mark.parametrize(
    ("name", "text"), [("a.yaml", "job: train"), ("a.toml", "network_dim = 4")]
)
def test_training_from_their_file_points_to_the_importer(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(tb.TunebookError, match=f"`tunebook import {name} OUT.toml`"):
        tb.Config.load(tmp_path / name)


def test_what_blocks_is_listed_apart_from_what_only_warns(imported, tmp_path):
    (tmp_path / "img/10_sks dog/tunebook-marks.json").write_text("{")
    (tmp_path / "img/10_sks dog/0.txt").write_text("a café", "cp1252")
    _, report = imported(KOHYA)
    for name, section in {"marks.json": "These block training", "0.txt": "Notes"}.items():
        assert [heading for heading, text in report.items() if name in text] == [section]
