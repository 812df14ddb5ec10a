"""Two workers on two nodes against one process. Starting workers takes most of the time, so one Ray
Train job trains every case."""

import json
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from ray import cloudpickle, train
from ray.train.torch import TorchTrainer

import tunebook as tb
from tests.helpers import curve, distance, save_photo
from tunebook.launch import member
from tunebook.launch.claim import claim

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def train_all(given):
    """Beside each run, leaves what this worker encoded and how much of the model it held."""
    from torch.distributed.tensor import DTensor

    from tunebook.backends.torch.learner import TorchLearner
    from tunebook.store import arrays

    seen, write, step = {}, arrays.write, TorchLearner.step

    def spy_on_cache(path, content):
        seen["encoded"] += [path.name] * (path.parent.name in ("latents", "texts"))
        write(path, content)

    def spy_on_model(self, *rest):
        outcome = step(self, *rest)
        frozen = [weight for weight in self._model.parameters() if not weight.requires_grad]
        held = sum((w.to_local() if isinstance(w, DTensor) else w).numel() for w in frozen)
        seen["held"] = held / max(sum(weight.numel() for weight in frozen), 1)
        return outcome

    arrays.write, TorchLearner.step = spy_on_cache, spy_on_model
    for orders in given["all"]:
        seen["encoded"] = []
        member.work({"orders": orders})
        failure = orders.post / member.FAILURE
        assert not failure.exists(), f"{orders.folder.name}: {failure.read_text()}"
        (orders.post / f"{train.get_context().get_world_rank()}.json").write_text(json.dumps(seen))


def test_two_workers_train_as_one_does(cluster, configure, tune, film, rehearse, photos, tmp_path):
    shown = {"steps": 3, "evaluate_every": 3, "preview_every": 3}
    save_photo(masks := tmp_path / "masks/0.png", 1)
    prior = {"class_prompt": "a dog", "class_images": 3, "flip": True, "masks": masks.parent}
    cases = {
        "ddpm": configure("ddpm", batch_size=3),
        "sd15": tune("sd15", "sd15", batch_size=3, **prior, **shown),
        "sdxl": tune("sdxl", "sdxl", batch_size=1, steps=3),  # so one worker has no example
        "flux": tune("flux-dev", "flux", batch_size=5, micro_batch_size=2, **shown),
        "flux2": tune("flux2-klein", "flux2", gradient_checkpointing=False, steps=3),
        "ltx": film("ltx-video", "ltx", batch_size=3, **shown),
        "wan": film("wan", "wan", precision="bfloat16", steps=2),
        "midi": rehearse("midi", micro_batch_size=3, learning_rate=1e-3),
    }
    shared = {
        (name, shard): tb.Config(
            **dict(config) | {"out": tmp_path / f"{name}-{shard}", "workers": 2, "shard": shard}
        )
        for name, config in cases.items()
        for shard in (False, True)[: 1 + (name != "midi")]
    }
    with ExitStack() as locks:
        orders = {}
        for case, config in shared.items():
            locks.enter_context(claim(config))
            (post := config.out / ".post").mkdir()
            orders[case] = member.Orders(config.out, post, post / "cache", "cpu", [])
        TorchTrainer(
            train_all,
            train_loop_config={"all": list(orders.values())},
            scaling_config=train.ScalingConfig(num_workers=2),
            run_config=train.RunConfig(storage_path=str(tmp_path / "ray")),
        ).fit()

    alone = {name: tb.fit(config, progress=False) for name, config in cases.items()}
    for (name, shard), config in shared.items():
        print(name, shard)
        assert_alike(tb.Run(config.out), alone[name], 1e-2 if name == "wan" else 1e-4)
        post = orders[name, shard].post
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
            is_measured = "loss" in key or key == "grad_norm"
            assert line[key] == (
                pytest.approx(expected[key], rel=rounding) if is_measured else expected[key]
            )
    # At the first step the weights are the same, so the losses differ only if the noise does.
    first = (run.metrics()["example_loss"][0] for run in (ours, alone))
    assert next(first) == pytest.approx(next(first), rel=rounding / 10)
    assert distance(learnt(ours), learnt(alone)) < 10 * rounding
    assert ours.sample_steps() == alone.sample_steps()
    for step in alone.sample_steps()[: 1 if alone.config.bars else None]:  # rounding flips a token
        assert np.abs(ours._stills(step).astype(int) - alone._stills(step)).mean() < 0.5


def learnt(run):
    """LoRA's B begins at zero. Of a whole model, the change since its first checkpoint."""
    first, last = run.adapter(min(run.checkpoints())).weights, run.adapter().weights
    of_b = {name: weight for name, weight in last.items() if "lora_B" in name}
    return of_b or {name: weight - first[name] for name, weight in last.items()}
