"""Two workers on two nodes against one process. Starting workers takes most of the time, so one Ray
Train job trains every case."""

import json
import sys
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from ray import cloudpickle, train
from ray.train.torch import TorchTrainer

import tunebook as tb
from tests.custom.models import DATA, torch_loss, torch_model
from tests.helpers import curve, distance, save_photo
from tunebook.config import choose_job
from tunebook.data.samples import sample_pixels
from tunebook.launch import ray
from tunebook.launch.claim import claim

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def train_all(given):
    """Beside each run, leaves what this worker encoded and how much of the model it held."""
    from torch.distributed.tensor import DTensor

    from tunebook.backends.torch.learner import TorchLearner
    from tunebook.runs import arrays

    seen, write, step = {}, arrays.write, TorchLearner.begin_step

    def spy_on_cache(path, content):
        seen["encoded"] += [path.name] * (path.parent.name in ("latents", "texts"))
        write(path, content)

    def spy_on_model(self, *rest):
        outcome = step(self, *rest)
        weights = self._model.named_parameters()
        frozen = [v for k, v in weights if not v.requires_grad and "text_encoder" not in k]
        held = sum((w.to_local() if isinstance(w, DTensor) else w).numel() for w in frozen)
        seen["held"] = held / max(sum(weight.numel() for weight in frozen), 1)
        return outcome

    arrays.write, TorchLearner.begin_step = spy_on_cache, spy_on_model
    for orders in given["all"]:
        seen["encoded"] = []
        ray.work_on_ray({"assignment": orders})
        failure = orders.job_folder / ray.FAILURE
        assert not failure.exists(), f"{orders.folder.name}: {failure.read_text()}"
        (orders.job_folder / f"{train.get_context().get_world_rank()}.json").write_text(
            json.dumps(seen)
        )


def test_two_workers_train_as_one_does(cluster, configure, tune, film, pairs, rehearse, tmp_path):
    shown = {"steps": 3, "evaluate_every": 3, "preview_every": 3}
    save_photo(masks := tmp_path / "masks/0.png", 1)
    prior = {"class_prompt": "a dog", "class_images": 3, "flip": True, "masks": masks.parent}
    dora = {"adapter": "dora", "text_encoder_learning_rate": 5e-3}
    cases = {
        "ddpm": configure("ddpm", batch_size=3),
        "sd15": tune("sd15", "sd15", batch_size=3, **prior, **shown),
        "sdxl": tune("sdxl", "sdxl", batch_size=1, steps=3, **dora),  # one worker has no example
        "flux": tune("flux-dev", "flux", batch_size=5, micro_batch_size=2, **shown),
        "flux2": tune(
            "flux2-klein", "flux2", gradient_checkpointing=False, steps=3, adapter="lokr"
        ),
        "z-image": tune("z-image", "z-image", batch_size=3, steps=2, trigger="a", class_word="b"),
        "qwen-edit": pairs("qwen-image-edit", "qwen-edit", batch_size=3, steps=2),
        "ltx": film("ltx-video", "ltx", batch_size=3, **shown),
        "wan": film("wan", "wan", precision="bfloat16", steps=2),
        "experts": film("wan22-i2v", "experts", timestep_power=0.5, steps=6),
    }
    cases["midi"] = rehearse("midi", micro_batch_size=3, learning_rate=1e-3)
    shared = {
        (name, shard): tb.Config(
            **dict(config) | {"out": tmp_path / f"{name}-{shard}", "workers": 2, "shard": shard}
        )
        for name, config in cases.items()
        for shard in (False, True)[: 1 + (name not in ("midi", "experts"))]
    }
    with ExitStack() as locks:
        orders = {}
        for case, config in shared.items():
            locks.enter_context(claim(*choose_job(config), None).lock)
            (post := config.out / ".post").mkdir()
            orders[case] = ray.Assignment(config.out, post, post / "cache", "cpu", [])
        TorchTrainer(
            train_all,
            train_loop_config={"all": list(orders.values())},
            scaling_config=train.ScalingConfig(num_workers=2),
            run_config=train.RunConfig(storage_path=str(tmp_path / "ray")),
        ).fit()

    alone = {name: tb.fit(config, progress=False) for name, config in cases.items()}
    assert all(weight.any() for weight in learnt(alone["experts"]).values())  # both had a turn
    for (name, shard), config in shared.items():
        print(name, shard)
        assert_alike(tb.Run(config.out), alone[name], 1e-2 if name == "wan" else 1e-4)
        post = orders[name, shard].job_folder
        first, second = (json.loads((post / f"{rank}.json").read_text()) for rank in (0, 1))
        if name != "midi":
            assert first["held"] + second["held"] == pytest.approx(1 if shard else 2, abs=0.01)
            assert first["held"] == pytest.approx(second["held"], abs=0.05)
        if name != "ddpm":
            everything = [path.name for path in post.glob("cache/[lt]*/*")]
            assert sorted(first["encoded"] + second["encoded"]) == sorted(everything)
            assert min(len(first["encoded"]), len(second["encoded"])) > len(everything) / 3


def assert_alike(ours, alone, rounding):
    assert ours.status.state == "finished"
    for line, expected in zip(curve(ours), curve(alone), strict=True):
        for key in expected.keys() - {"row", "offset"}:  # MIDI is packed a slice at a time
            is_measured = "loss" in key or key in ("grad_norm", "metrics")
            assert line[key] == (
                pytest.approx(expected[key], rel=rounding) if is_measured else expected[key]
            )
    # At the first step the weights are the same, so the losses differ only if the noise does.
    first = (run.metrics()["example_loss"][0] for run in (ours, alone))
    assert next(first) == pytest.approx(next(first), rel=rounding / 10)
    assert distance(learnt(ours), learnt(alone)) < 10 * rounding
    assert ours.sample_steps() == alone.sample_steps()
    for step in alone.sample_steps()[: 1 if alone.config.bars else None]:  # rounding flips a token
        assert (
            np.abs(sample_pixels(ours, step).astype(int) - sample_pixels(alone, step)).mean() < 0.5
        )


def learnt(run):
    """LoRA's B and LoKr's w2_b begin at zero. Of a whole model, the change since its first
    checkpoint."""
    first, last = run.adapter(min(run.checkpoints())).weights, run.adapter().weights
    of_b = {name: weight for name, weight in last.items() if "lora_B" in name or "w2_b" in name}
    return of_b or {name: weight - first[name] for name, weight in last.items()}


def test_a_model_of_ones_own_trains_on_two_workers_as_in_two_slices(cluster, tmp_path):
    """Each slice has the same dropout and the same BatchNorm wherever it is computed. The last
    layer is used only by slices that have example 0, so often by one worker alone."""

    def make():
        return torch.nn.ModuleList([torch_model(dropout=0.3), torch.nn.Linear(3, 1)])

    def loss(model, batch):
        losses, metrics = torch_loss(model[0], batch[:2])
        return losses + (model[1].bias.square() * (batch[2] == 0) if 0 in batch[2] else 0), metrics

    data = [(*example, index) for index, example in enumerate(DATA)]
    options = {"batch_size": 6, "held_out": data[:5], "progress": False}
    options |= {"show": lambda example: example[2], "sample": lambda model: "drawn"}
    options |= {"evaluate": lambda model: {"level": 1}, "maximize": "level", "patience": 3}
    options |= {"steps": 20, "checkpoint_every": 2}
    on_ray = {"workers": 2, "ray_address": cluster.address}
    with pytest.warns(tb.TunebookWarning, match="Ended early at step 8"):
        shared = tb.train(model := make(), data, loss, out=tmp_path / "two", **options, **on_ray)
    alone = tb.train(make(), data, loss, out=tmp_path / "one", micro_batch_size=3, **options)
    for key in ("example_loss", "accuracy", "grad_norm"):
        assert shared.metrics()[key] == pytest.approx(alone.metrics()[key], rel=1e-5)
    trained = {name: weight.detach().numpy() for name, weight in model.named_parameters()}
    assert distance(trained, alone.adapter().weights) < 1e-6
    assert shared.batch(8).shown == [[str(index)] for index in alone.batch(8).indices]
    assert shared.samples() == ["drawn"]
    assert (shared.status.state, shared.status.step, shared.best_step()) == ("finished", 8, 2)
    assert [m.index for m in shared.mistakes(8)] == [m.index for m in alone.mistakes(8)]
    held_out = loss(model.eval(), torch.utils.data.default_collate(data[:3]))[0].tolist()
    held_out += loss(model, torch.utils.data.default_collate(data[3:5]))[0].tolist()
    assert shared.held_out_loss()[8] == pytest.approx(np.mean(held_out), rel=1e-5)
