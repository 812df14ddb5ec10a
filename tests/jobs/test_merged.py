"""The export with format "merged", as a colleague loads it."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import tunebook as tb
from tests.custom.models import DATA, torch_loss, torch_model
from tests.helpers import ON_MLX, snapshot
from tests.jobs.conftest import SMOL
from tests.jobs.conversations import TALKS, talk
from tunebook import backends
from tunebook.cli import main
from tunebook.runs import atomic

pytestmark = pytest.mark.slow  # they need SmolLM2's tokenizer
IDS = [list(range(100, 124))]
QUIET = {"evaluate_every": 0, "preview_every": 0, "progress": False, "length": False}


def logits(model):
    if isinstance(model, torch.nn.Module):
        return model.eval()(torch.tensor(IDS)).logits.detach().float().numpy()
    import mlx.core as mx

    return np.array(model(mx.array(IDS)).astype(mx.float32))


def gap(one, other):
    return np.abs(one - other).max() / np.abs(other).max()


@pytest.fixture
def train(tmp_path, tokenizer):
    def run(model, data=None, **changes):
        how = {"targets": "all-linear", "steps": 2, "batch_size": 2, "learning_rate": 0.02}
        data = tb.chat.read(TALKS[:2], tokenizer) if data is None else data
        return tb.train(model, data, tb.chat.loss, out=tmp_path / "run", **how | QUIET | changes)

    return run


@pytest.mark.parametrize("changes", [{}, {"adapter": "dora"}, {"targets": None}], ids=str)
def test_it_gives_the_trained_outputs_and_has_no_path(train, small_llama, tmp_path, changes):
    model = AutoModelForCausalLM.from_pretrained(small_llama)
    before = logits(model)
    out = train(model, **changes).export(tmp_path / "out", "merged")
    loaded, notes = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(notes.values())
    assert gap(logits(loaded), logits(model)) < 1e-5 < 0.1 < gap(before, logits(model))
    for path, content in snapshot(out).items():
        assert os.fsencode(small_llama.parent) not in content, path
        assert path.stat().st_mode == (out / "README.md").stat().st_mode


def test_it_has_the_tokens_and_the_template_that_the_user_added(train, small_llama, tmp_path):
    model, own = (
        each.from_pretrained(small_llama) for each in (AutoModelForCausalLM, AutoTokenizer)
    )
    own.add_tokens(["<ahoy>"])
    own.chat_template = own.chat_template.replace("SmolLM", "Keeper")
    model.resize_token_embeddings(len(own), mean_resizing=False)
    model.generation_config.temperature = 0.3  # which transformers refuses to save
    model.generation_config.eos_token_id = 0  # as a base model's, which is not the template's
    run = train(model, tb.chat.read([talk("Hi", "<ahoy>")] * 2, own))
    out = tmp_path / "out"
    assert main(["export", str(run.folder), str(out), "--format", "merged"]) == 0
    loaded, theirs = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    assert (theirs.chat_template, theirs.encode("<ahoy>")) == (own.chat_template, [len(own) - 1])
    assert gap(logits(loaded), logits(model)) < 1e-5
    assert loaded.generation_config.temperature == 0.3
    assert loaded.generation_config.eos_token_id == [0, own.convert_tokens_to_ids("<|im_end|>")]


@pytest.mark.parametrize(("rate", "dtype"), [(0.02, torch.bfloat16), (1e-5, torch.float32)])
def test_16_bits_are_kept_unless_they_lose_the_update(train, small_llama, tmp_path, rate, dtype):
    model = AutoModelForCausalLM.from_pretrained(small_llama, dtype="bfloat16")
    out = train(model, learning_rate=rate).export(tmp_path / "out", "merged")
    loaded = AutoModelForCausalLM.from_pretrained(out)
    assert loaded.dtype == dtype
    assert gap(logits(loaded.float()), logits(model.float())) < (0.02 if rate > 1e-3 else 1e-5)


def test_a_run_on_4_bits_is_merged_into_the_unquantised_base(train, small_llama, tmp_path, capsys):
    four = transformers.BitsAndBytesConfig(load_in_4bit=True)
    run = train(AutoModelForCausalLM.from_pretrained(small_llama, quantization_config=four))
    loaded = AutoModelForCausalLM.from_pretrained(run.export(tmp_path / "out", "merged"))
    assert "merged into the unquantised" in capsys.readouterr().err
    base = AutoModelForCausalLM.from_pretrained(small_llama)
    assert gap(logits(loaded), logits(run.load_into(base, accept_changed_weights=True))) < 1e-5


def test_a_moved_base_is_asked_for_and_another_is_refused(train, small_llama, tmp_path, capsys):
    base = shutil.copytree(small_llama, tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(base)
    run = train(model, list(tb.chat.read(TALKS[:2], base)))  # a list brings no tokenizer
    with pytest.raises(tb.TunebookError, match="is the base of this run"):
        run.export(base, "merged")
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(tb.TunebookError, match=r"base model, and has gone.* as `base`"):
        run.export(tmp_path / "out", "merged")
    out = run.export(tmp_path / "out", "merged", base=moved)
    assert "was given no `tokenizer`, so the export has that of" in capsys.readouterr().err
    assert AutoTokenizer.from_pretrained(out).chat_template
    with pytest.raises(tb.TunebookError, match="was trained beside other values"):
        run.export(tmp_path / "twice", "merged", base=out)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["moved", "out", "run"]


def test_it_replaces_only_an_earlier_export(train, small_llama, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(small_llama)
    run = train(model, checkpoint_every=1)
    out = run.export(tmp_path / "out", "merged", step=1)
    (out / "mine.gguf").write_text("mine")
    assert gap(logits(AutoModelForCausalLM.from_pretrained(out)), logits(model)) > 0.01
    run.export(out, "merged")
    assert gap(logits(AutoModelForCausalLM.from_pretrained(out)), logits(model)) < 1e-5
    assert (out / "mine.gguf").read_text() == "mine"
    with pytest.raises(tb.TunebookError, match="holds a merged model"):
        run.export(out)
    for taken in (run.export(tmp_path / "adapter"), run.folder):
        before = snapshot(taken)
        with pytest.raises(tb.TunebookError, match="not a merged export"):
            run.export(taken, "merged")
        assert snapshot(taken) == before
    (out / "README.md").write_text((out / "README.md").read_text() + "Use it kindly.")
    before = snapshot(out)
    with pytest.raises(tb.TunebookError, match=r"README\.md: has been edited"):
        run.export(out, "merged", step=1)
    assert snapshot(out) == before


def test_the_picker_exports_it_and_asks_before_it_replaces_one(
    handle, train, small_llama, tmp_path
):
    model = AutoModelForCausalLM.from_pretrained(small_llama)
    panel = handle(tb.explore.checkpoints(train(model, checkpoint_every=1)))
    panel["Checkpoint"], panel["Format"], panel["Export to"] = "step 1", "merged", tmp_path / "out"
    panel.press("Export")
    panel.says("This is the model of step 1")
    panel["Checkpoint"] = "step 2"
    panel.press("Export")
    panel.says("Replace it with step 2?")
    assert gap(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out")), logits(model)) > 0.01
    panel.press("Replace")
    panel.says("This is the model of step 2")
    assert gap(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out")), logits(model)) < 1e-5


def test_other_models_are_told_what_to_do(configure, tmp_path):
    own = tb.train(torch_model(), DATA, torch_loss, out=tmp_path / "own", steps=1)
    with pytest.raises(tb.TunebookError, match=r"run\.load_into\(model\)"):
        own.export(tmp_path / "out", "merged")
    with pytest.raises(tb.TunebookError, match='choose "diffusers" or "comfyui"'):
        tb.fit(configure(steps=1)).export(tmp_path / "out", "merged")


@pytest.mark.parametrize("bits", [pytest.param(bits, marks=ON_MLX) for bits in (None, 4)])
def test_mlx_trains_as_torch_does_and_both_load_its_export(train, small_llama, tmp_path, bits):
    backends.load("mlx")  # which must come first, to give MLX a fast BLAS
    import mlx_lm

    base = small_llama
    if bits:
        mlx_lm.convert(str(small_llama), base := str(tmp_path / "base"), True, q_bits=bits)
    model, wrapped = mlx_lm.load(str(base))
    data = tb.chat.read(TALKS[:2], wrapped)
    asked = tb.chat.answers(wrapped, ["Hi"], max_new_tokens=3)
    run = train(model, data)
    out = run.export(tmp_path / "out", "merged")
    on_torch = AutoModelForCausalLM.from_pretrained(out)
    assert gap(logits(mlx_lm.load(str(out))[0]), logits(model)) < 1e-4
    assert gap(logits(on_torch), logits(model)) < 1e-4
    assert asked(model) == asked(on_torch)
    assert "quantization" not in json.loads((out / "config.json").read_text())
    if not bits:
        twin = AutoModelForCausalLM.from_pretrained(base)
        how = {"targets": "all-linear", "steps": 2, "batch_size": 2, "learning_rate": 0.02}
        other = tb.train(twin, data, tb.chat.loss, out=tmp_path / "torch", **how, **QUIET)
        assert run.metrics()["loss"] == pytest.approx(other.metrics()["loss"], rel=1e-3)
        from_torch = mlx_lm.load(str(other.export(tmp_path / "from-torch", "merged")))[0]
        assert gap(logits(from_torch), logits(twin)) < 1e-4


@pytest.mark.xdist_group("mlx")
@pytest.mark.parametrize("name", ["Llama", "Gemma3"])
def test_mlx_lm_reads_the_positions_of_a_torch_export(train, tokenizer, tmp_path, name):
    backends.load("mlx")
    import mlx_lm

    rope = {"rope_type": "linear", "factor": 8.0, "rope_theta": 50.0}
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
    if name == "Gemma3":
        local = {"rope_type": "default", "rope_theta": 20.0}
        rope = {"full_attention": rope, "sliding_attention": local}
        shape |= {"sliding_window_pattern": 2, "query_pre_attn_scalar": 16}
    model_class = getattr(transformers, f"{name}ForCausalLM")
    model = model_class(
        model_class.config_class(**shape, vocab_size=len(tokenizer), rope_parameters=rope)
    )
    out = train(model, targets=None, steps=1).export(tmp_path / "out", "merged")
    assert gap(logits(AutoModelForCausalLM.from_pretrained(out)), logits(model)) < 1e-5
    assert gap(logits(mlx_lm.load(str(out))[0]), logits(model)) < 1e-3


@pytest.mark.parametrize("framework", ["torch", pytest.param("mlx", marks=ON_MLX)])
def test_weights_that_trained_in_float32_are_not_rounded(
    train, small_llama, tokenizer, tmp_path, framework
):
    base = tmp_path / "base"
    AutoModelForCausalLM.from_pretrained(small_llama, dtype="bfloat16").save_pretrained(base)
    tokenizer.save_pretrained(base)
    if framework == "torch":
        model = AutoModelForCausalLM.from_pretrained(base)
        model.model.layers[0].mlp.float().register_forward_pre_hook(lambda _, x: x[0].float())
        model.model.layers[0].mlp.register_forward_hook(lambda *call: call[-1].bfloat16())
    else:
        backends.load("mlx")
        import mlx.core as mx
        import mlx_lm

        model = mlx_lm.load(str(base))[0]
        model.set_dtype(mx.float32)
    run = train(model, tb.chat.read(TALKS[:2], base), targets=None, learning_rate=1e-5)
    loaded = AutoModelForCausalLM.from_pretrained(run.export(tmp_path / "out", "merged"))
    name = "model.layers.0.mlp.up_proj.weight"
    assert np.array_equal(loaded.get_parameter(name).detach().float(), run.adapter().weights[name])


def test_a_config_that_cannot_be_stored_or_a_part_of_a_model_trains(small_llama, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(small_llama)
    model.config.class_weights = torch.ones(2)
    losses = {
        model.model.layers[0].mlp: lambda part, batch: part(batch).mean(1),
        model: lambda whole, batch: whole(inputs_embeds=batch[:, None]).logits.mean((1, 2)),
    }
    for number, (trained, loss) in enumerate(losses.items()):
        run = tb.train(
            trained, torch.ones(2, 64), loss, out=tmp_path / str(number), steps=1, **QUIET
        )
        with pytest.raises(tb.TunebookError, match="holds no config"):
            run.export(tmp_path / "out", "merged")


def test_no_service_is_asked_to_convert_a_pickled_base(monkeypatch):
    seen = []

    def note(*_, **__):
        seen.append(os.environ.get("DISABLE_SAFETENSORS_CONVERSION"))
        raise OSError("no safetensors")

    monkeypatch.setattr(transformers.AutoModelForSequenceClassification, "from_pretrained", note)
    data = tb.classifier.read([{"text": each, "label": each} for each in "ab"], SMOL)
    with pytest.raises(OSError, match="no safetensors"):
        tb.classifier.model(SMOL, data)
    assert (seen, os.environ.get("DISABLE_SAFETENSORS_CONVERSION")) == (["1"], None)


def test_each_checkpoint_has_the_latest_template_of_its_own_data(
    train, small_llama, tokenizer, tmp_path
):
    model, first = AutoModelForCausalLM.from_pretrained(small_llama), tokenizer.chat_template

    def exported(step):
        out = tb.Run(tmp_path / "run").export(tmp_path / "out", "merged", step)
        return (out / "chat_template.jinja").read_text()

    train(model)
    stale = tb.chat.read(TALKS[:2], tokenizer)
    tokenizer.chat_template = noted = first + "{# which changes no token #}"
    with pytest.raises(tb.TunebookError, match="has changed since the data was read"):
        train(model, stale)
    assert (train(model).status.step, exported(2)) == (2, noted)
    tokenizer.chat_template = other = first.replace("SmolLM", "Keeper")
    train(model, steps=3, accept_changed_data=True)
    assert (exported(2), exported(3)) == (noted, other)


def test_an_export_waits_for_another_and_clears_what_a_killed_one_left(
    train, small_llama, tmp_path
):
    run, out = train(AutoModelForCausalLM.from_pretrained(small_llama)), tmp_path / "out"
    (out / ".model.partial").mkdir(parents=True)
    with ThreadPoolExecutor() as pool, atomic.locked(out):
        waiting = pool.submit(run.export, out, "merged")
        assert not wait([waiting], timeout=3).done  # by itself, it takes a tenth of that
        assert not (out / "config.json").exists()
    assert [path.name for path in waiting.result().glob(".*")] == []
