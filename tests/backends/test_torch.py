"""Our learner against diffusers and peft, used as their own documentation uses them."""

from functools import partial

import numpy as np
import pytest
import torch
from diffusers import DDIMPipeline, DDPMPipeline, UNet2DModel
from peft import LoraConfig, PeftModel, get_peft_model

import tunebook as tb
from tests.helpers import PRETRAINED, ROOT, assert_same_bits, save_pipeline
from tunebook.training.kinds import initial_a


def stock_loss(pipeline, unet, batch):
    clean = torch.from_numpy(batch.pixels).permute(0, 3, 1, 2) / 127.5 - 1
    noise, timesteps = torch.from_numpy(batch.noise), torch.from_numpy(batch.timesteps)
    scheduler = pipeline.scheduler
    velocity = scheduler.get_velocity(clean, noise, timesteps)
    targets = {"epsilon": noise, "v_prediction": velocity, "sample": clean}
    prediction = unet(scheduler.add_noise(clean, noise, timesteps), timesteps).sample
    target = targets[scheduler.config.prediction_type]
    return torch.nn.functional.mse_loss(prediction, target, reduction="none").mean((1, 2, 3))


def assert_matches_a_plain_loop(run):
    config, metrics = run.config, run.metrics()
    pipeline = DDPMPipeline.from_pretrained(config.model)
    lora = LoraConfig(r=config.rank, lora_alpha=config.alpha, target_modules=list(config.targets))
    unet = get_peft_model(pipeline.unet, lora).eval()
    weights = {
        name.removeprefix("base_model.model.").replace(".default", ""): weight
        for name, weight in unet.named_parameters()
        if weight.requires_grad
    }
    for name, weight in weights.items():
        if "lora_A" in name:
            start = initial_a(config.seed, name.partition(".lora_A")[0], tuple(weight.shape))
            assert np.abs(start).max() == pytest.approx(weight.abs().max().item(), rel=0.3)
            weight.data = torch.from_numpy(start)
    starts = {name: weight.detach().numpy().copy() for name, weight in weights.items()}
    optimizer = torch.optim.AdamW(weights.values(), weight_decay=config.weight_decay)

    for index in range(config.steps):
        warm = min(1, (index + 1) / config.warmup_steps)  # these runs end before any decay
        optimizer.param_groups[0]["lr"] = config.learning_rate * warm
        losses = stock_loss(pipeline, unet, run.batch(index + 1))
        losses.mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), config.max_grad_norm or 1e30)
        optimizer.step()
        optimizer.zero_grad()
        assert metrics["example_loss"][index] == pytest.approx(losses.tolist(), rel=1e-3)
        assert metrics["grad_norm"][index] == pytest.approx(float(norm), rel=1e-3)

    ours = run.adapter().weights
    assert ours.keys() == weights.keys()
    error = sum(np.square(ours[k] - weights[k].detach().numpy()).sum() for k in ours)
    moved = sum(np.square(starts[k] - weights[k].detach().numpy()).sum() for k in ours)
    assert np.sqrt(error / moved) < 2e-3


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"micro_batch_size": 2},  # slices of two and one
        {"max_grad_norm": 0.01, "alpha": 5, "weight_decay": 0.5},
        {"max_grad_norm": 0, "targets": ["mid_block.resnets.0.conv1", "conv", "linear_1"]},
    ],
    ids=str,
)
def test_steps_match_a_plain_loop(configure, changes):
    assert_matches_a_plain_loop(tb.fit(configure(**changes)))


@pytest.mark.parametrize("kind", ["v_prediction", "sample"])
def test_other_objectives_match_a_plain_loop(configure, tmp_path, kind):
    model = save_pipeline(tmp_path / "model", prediction_type=kind)
    assert_matches_a_plain_loop(tb.fit(configure(model=model, steps=3)))


def assert_stock_peft_gives_our_outputs(run, step, out):
    """With the export of one step, stock code must find the next step's losses, and our samples."""
    config = run.config
    pipeline = DDPMPipeline.from_pretrained(config.model)
    batch = run.batch(step + 1)
    with torch.no_grad():
        assert stock_loss(pipeline, pipeline.unet, batch).tolist() != pytest.approx(batch.losses)
        unet = PeftModel.from_pretrained(pipeline.unet, run.export(out, step=step))
        assert stock_loss(pipeline, unet, batch).tolist() == pytest.approx(batch.losses, rel=1e-4)

    stock = DDIMPipeline(unet.merge_and_unload(), pipeline.scheduler)(
        config.preview_count,
        [torch.Generator().manual_seed(config.seed + i) for i in range(config.preview_count)],
        eta=1,
        num_inference_steps=config.preview_steps,
        use_clipped_model_output=True,
        output_type="np",
    )
    assert np.abs(stock.images * 255 - run.samples(step)).max() < 1


@pytest.mark.filterwarnings("error:.*(missing adapter keys|[Uu]nexpected keyword)")
def test_stock_peft_loads_the_export_and_gives_our_outputs(configure, tmp_path):
    run = tb.fit(configure(alpha=5, checkpoint_every=3, seed=7, preview_count=4))
    assert_stock_peft_gives_our_outputs(run, 3, tmp_path / "export")


@pytest.mark.slow
def test_both_hold_on_the_pretrained_model(tmp_path):
    quick = {"steps": 4, "checkpoint_every": 3, "preview_every": 3, "preview_steps": 3}
    quick |= {"optimizer": "adamw", "precision": "float32"}  # as the plain loop has them
    data, out = ROOT / "data/corgi", tmp_path / "run"
    run = tb.fit(tb.Config(model=PRETRAINED, data=data, out=out, device="cpu", **quick))
    assert_matches_a_plain_loop(run)
    assert_stock_peft_gives_our_outputs(run, 3, tmp_path / "export")


def test_bfloat16_is_near_float32_keeps_float32_weights_and_resumes_exactly(configure, stopped_at):
    full = tb.fit(configure("full")).metrics()["loss"]
    half = tb.fit(configure("half", precision="bfloat16"))
    assert half.metrics()["loss"] == pytest.approx(full, rel=0.03)
    assert not np.array_equal(half.metrics()["loss"], full)
    assert {weight.dtype.name for weight in half.adapter().weights.values()} == {"float32"}
    assert_same_bits(tb.resume(stopped_at(configure(precision="bfloat16"), 3)), half)


def test_training_neither_uses_nor_disturbs_the_users_torch_state(configure):
    torch.manual_seed(1)
    first = tb.fit(configure("first"))
    before = torch.manual_seed(2).get_state()
    with torch.no_grad():
        second = tb.fit(configure("second"))
    assert torch.equal(torch.get_rng_state(), before)
    assert_same_bits(second, first)


def test_a_target_that_matches_no_layer_gets_the_nearest_names(configure):
    with pytest.raises(tb.TunebookError, match=r'"to_qq" matches no layer; .* are to_q\b'):
        tb.fit(configure(targets=["to_k", "to_qq"]))
    assert tb.fit(configure(targets=["to_k", "to_q"])).status.state == "finished"


def test_a_device_that_is_absent_is_named(configure):
    with pytest.raises(tb.TunebookError, match=r'"cuda:99" is not available; torch finds .*cpu'):
        tb.fit(configure(device="cuda:99"))


def test_the_best_device_here_resumes_exactly(configure, stopped_at):
    straight = tb.fit(configure("straight", device="auto"))
    assert_same_bits(tb.resume(stopped_at(configure(device="auto"), 3)), straight)


@pytest.mark.parametrize(
    ("changes", "most"),
    [({}, 15), ({"micro_batch_size": 2}, 2), ({"gradient_checkpointing": True}, 3)],
    ids=str,
)
def test_an_evaluation_takes_more_at_a_time_only_where_memory_is_free(configure, changes, most):
    sizes, configure = [], partial(configure, evaluation_draws=20)

    def note(module, inputs):
        if isinstance(module, UNet2DModel):
            sizes.append(len(inputs[0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        run = tb.fit(configure(steps=1, preview_every=0, **changes), progress=False)
    singly = tb.fit(configure("singly", steps=1, micro_batch_size=1), progress=False)
    assert max(sizes) == most
    assert run.fixed_loss() == pytest.approx(singly.fixed_loss(), rel=1e-4)
