"""What `tb.train` trained is what peft, transformers and `load_into` give back, or it refuses."""

import copy
import json
from collections import OrderedDict

import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import tunebook as tb
from tests.custom.models import (
    DATA,
    INPUTS,
    assert_equal,
    mlx_loss,
    mlx_model,
    mlx_values,
    torch_loss,
    torch_model,
    torch_values,
)
from tests.helpers import ON_MLX

TOKENS = torch.randint(1, 40, (8, 5), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 40, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "pad_token_id": 0}
LANGUAGE, CLASSIFIER = (
    transformers.AutoModelForCausalLM,
    transformers.AutoModelForSequenceClassification,
)
X = torch.tensor(INPUTS)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).save_pretrained(
        folder / "llama"
    )
    tied = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(tied).save_pretrained(folder / "tied")
    transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)).save_pretrained(folder / "bert")
    return folder


@pytest.fixture
def fit(train, published, monkeypatch):
    """Trains a transformers model, in a working folder that has "llama", "tied" and "bert"."""
    monkeypatch.chdir(published)

    def run(model, name="run", **changes):
        keys = {"steps": 4, "learning_rate": 0.02, "device": "cpu"} | changes
        return train(model, list(TOKENS), towards_one, name, **keys)

    return run


def towards_one(model, batch):
    return (model(batch).logits.float() - 1).square().flatten(1).mean(1)


def logits(model, tokens=TOKENS):
    return model.eval()(tokens).logits.detach().float()


def assert_close(ours, theirs, within=1e-5):
    torch.testing.assert_close(ours, theirs, atol=within, rtol=0)


def reloaded(run, model):
    return peft.PeftModel.from_pretrained(model, run.export(run.folder.with_name("adapter"))).eval()


def in_full(run):
    return {name for name in run.adapter().weights if ".lora_" not in name}


def grown(name):
    model = LANGUAGE.from_pretrained(name)
    model.resize_token_embeddings(44, mean_resizing=False)
    return model


def with_another_head():
    model = CLASSIFIER.from_pretrained("llama")
    model.score = nn.Sequential(nn.Linear(64, 4), nn.Tanh(), nn.Linear(4, 2))
    return model


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = transformers.AutoModel.from_pretrained("bert"), nn.Linear(64, 2)

    def forward(self, tokens):
        logits = self.head(self.encoder(tokens).pooler_output)
        return transformers.modeling_outputs.SequenceClassifierOutput(logits=logits)


def both(*layers):
    return {f"{layer}.{end}" for layer in layers for end in ("weight", "bias")}


EMBEDDING = "model.embed_tokens.weight"
# How to make the model, whose new weights differ each time; the keys; what trains in full.
CASES = {
    "new head": (lambda: CLASSIFIER.from_pretrained("llama"), {}, {"score.weight"}),
    "bfloat16": (
        lambda: CLASSIFIER.from_pretrained("llama", dtype="bfloat16"),
        {},
        {"score.weight"},
    ),
    "new pooler": (
        lambda: CLASSIFIER.from_pretrained("bert"),
        {"targets": ["dense"]},
        both("classifier", "bert.pooler.dense"),
    ),
    "deep copy": (
        lambda: copy.deepcopy(CLASSIFIER.from_pretrained("bert")),
        {"targets": ["value"]},
        both("classifier"),
    ),
    "own head": (with_another_head, {}, both("score.0", "score.2")),
    "own class": (Wrapper, {"targets": ["value"]}, both("encoder.pooler.dense")),
    "added tokens": (lambda: grown("llama"), {}, set()),
    "added tokens, tied": (lambda: grown("tied"), {}, set()),
    "added tokens under LoRA": (lambda: grown("llama"), {"targets": ["lm_head"]}, set()),
    "tied and trained": (lambda: grown("tied"), {"also_train": "lm_head"}, {EMBEDDING}),
    "LoRA on a tied head": (
        lambda: LANGUAGE.from_pretrained("tied"),
        {"targets": "lm_head"},
        set(),
    ),
    "a bias under LoRA": (
        lambda: transformers.AutoModelForMaskedLM.from_pretrained("bert"),
        {"targets": ["value"], "also_train": ["value.bias"]},
        {"bert.encoder.layer.0.attention.self.value.bias"},
    ),
}


@pytest.mark.filterwarnings("ignore:Model has `tie_word")
@pytest.mark.parametrize("case", CASES)
def test_peft_and_load_into_give_the_trained_logits_on_a_new_model(fit, case):
    make, keys, expected = CASES[case]
    before = torch_values(model := make())
    run = fit(model, **{"targets": ["v_proj"]} | keys)
    assert in_full(run) == expected
    assert all(not np.array_equal(run.adapter().weights[k], before[k]) for k in expected)
    tokens = TOKENS + 4 if "added" in case else TOKENS
    within = 0.02 if case == "bfloat16" else 1e-5
    assert_close(logits(reloaded(run, make()), tokens), logits(model, tokens), within)
    assert_close(logits(run.load_into(make()), tokens), logits(model, tokens), 0)
    if "tied" in case:  # transformers' own loader unties a weight that it loads
        (plain := make()).load_adapter(str(run.folder.with_name("adapter")))
        assert_close(logits(plain, tokens), logits(model, tokens))


def grown_bert():
    model = CLASSIFIER.from_pretrained("bert")
    model.resize_token_embeddings(44, mean_resizing=False)
    return model


@pytest.mark.filterwarnings("ignore:Model has `tie_word")
@pytest.mark.parametrize(
    "options",
    [
        {"task_type": "SEQ_CLS"},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"trainable_token_indices": [40, 41]},
    ],
    ids=["new pooler", "untied by peft", "kept tied", "some tokens"],
)
def test_a_model_that_peft_wrapped_gives_back_its_added_tokens_and_new_layers(fit, options):
    make = grown_bert if "task_type" in options else lambda: grown("tied")

    def wrapped():
        config = peft.LoraConfig(target_modules=r".*\.(value|v_proj)", **copy.deepcopy(options))
        return peft.get_peft_model(make(), config)

    run = fit(model := wrapped())
    for again in (reloaded(run, make()), run.load_into(wrapped())):
        assert_close(logits(again, TOKENS + 4), logits(model, TOKENS + 4))


def test_a_base_that_peft_changed_by_chance_is_not_exported(fit, tmp_path):
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights="pissa_niter_1")
    run = fit(peft.get_peft_model(LANGUAGE.from_pretrained("llama"), config), steps=1)
    with pytest.raises(tb.TunebookError, match=r"pissa_niter_1.*peft cannot repeat"):
        run.export(tmp_path / "out")


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_auto_peft_model_loads_an_export(fit, tmp_path, is_wrapped):
    model = LANGUAGE.from_pretrained("llama")
    if is_wrapped:
        run = fit(model := peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"])))
    else:
        run = fit(model, targets=["v_proj"])
    out = run.export(tmp_path / "out")
    for loader in (peft.AutoPeftModel, peft.AutoPeftModelForCausalLM):
        assert_close(logits(loader.from_pretrained(out)), logits(model))


@pytest.mark.parametrize(("loader", "task"), [(LANGUAGE, "CAUSAL_LM"), (CLASSIFIER, "SEQ_CLS")])
def test_all_linear_and_the_head_are_the_weights_that_peft_trains(fit, tmp_path, loader, task):
    config = peft.LoraConfig(target_modules="all-linear", task_type=task)
    theirs = peft.get_peft_model(loader.from_pretrained("llama"), config)
    run = fit(model := loader.from_pretrained("llama"), targets="all-linear")
    saved = peft.get_peft_model_state_dict(theirs)
    assert {f"base_model.model.{name}" for name in run.adapter().weights} == saved.keys()
    out = run.export(tmp_path / "out")
    again = peft.PeftModel.from_pretrained(loader.from_pretrained("llama"), out, is_trainable=True)
    assert again.get_nb_trainable_parameters() == theirs.get_nb_trainable_parameters()
    (plain := loader.from_pretrained("llama")).load_adapter(str(out))
    assert_close(logits(plain), logits(model))


def test_a_trained_head_resumes_replays_branches_and_starts_afresh(fit, tmp_path):
    def make(seed=0):
        torch.manual_seed(seed)
        return CLASSIFIER.from_pretrained("bert")

    keys = {"targets": ["value"], "ema_decay": 0.5}
    expected = fit(model := make(), "straight", **keys).adapter().weights
    assert_equal(fit(model, "second", **keys).adapter().weights, expected)
    for name, later in {"copied": copy.deepcopy(make()), "loaded": make(seed=1)}.items():
        run = fit(make(), name, steps=2, **keys)
        later = run.load_into(later) if name == "loaded" else later
        assert_equal(fit(later, name, **keys).adapter().weights, expected)
    run, trained = tb.Run(tmp_path / "straight"), logits(model)
    for step in (2, 4):
        assert run.at(step).losses == pytest.approx(run.batch(step).losses)
        assert_equal(run.branch(step - 1, tmp_path / f"branch{step}").adapter().weights, expected)
    assert_close(logits(model), trained, 0)
    with pytest.raises(tb.TunebookError, match="also_train cannot change"):
        run.branch(2, tmp_path / "other", also_train=["LayerNorm"])
    with pytest.raises(tb.TunebookError, match="also_train was None"):
        fit(model, "straight", also_train=["LayerNorm"], **keys)


def test_also_train_is_a_plain_loop_on_peft(train):
    keys = {"targets": ["0"], "also_train": ["4"], "checkpoint_every": 1}
    run = train(optimizer=torch.optim.SGD, learning_rate=0.2, **keys)
    first = run.export(run.folder.with_name("first"), step=1)
    theirs = peft.PeftModel.from_pretrained(torch_model(), first, is_trainable=True).train()
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.2)
    for step in range(2, 9):
        batch = torch.utils.data.default_collate([DATA[i] for i in run.batch(step).indices])
        torch_loss(theirs, batch)[0].mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    # With BatchNorm's statistics, which evaluation uses.
    assert_close(reloaded(run, torch_model())(X), theirs.eval()(X))


@pytest.mark.parametrize("framework", [pytest.param("mlx", marks=ON_MLX)])
def test_also_train_on_mlx_trains_resumes_and_loads(train, framework):
    keys = {"loss": mlx_loss, "targets": "all-linear", "also_train": ["layers.4", "layers.1"]}
    run = train(model := mlx_model(), **keys)
    assert in_full(run) == both("layers.1", "layers.4")
    assert list(run.adapter().alphas) == ["layers.0"]
    before, after = mlx_values(mlx_model()), mlx_values(model)
    assert all(not np.array_equal(before[name], after[name]) for name in in_full(run))
    assert_equal(mlx_values(run.load_into(mlx_model())), after)
    train(again := mlx_model(), name="resumed", steps=3, **keys)
    train(again, name="resumed", **keys)
    assert_equal(mlx_values(again), after)

    from mlx import optimizers

    parts = [optimizers.SGD(0.1), optimizers.SGD(0.01)]
    groups = optimizers.MultiOptimizer(parts, [lambda name, _: name.startswith("layers.4")])
    with pytest.raises(tb.TunebookError, match=r"a group for layers\.4"):
        train(mlx_model(), loss=mlx_loss, name="groups", targets="layers.0", optimizer=groups)
    with pytest.raises(tb.TunebookError, match=r"reads the weight of layers\.4"):
        train(
            mlx_model(),
            loss=lambda m, batch: (m.layers[0](batch[0]) @ m.layers[4].weight.T).sum(1),
            name="bypassed",
            targets="all-linear",
        )


def named_model():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh())
    return nn.Sequential(OrderedDict(body=body, head=nn.Linear(8, 3)))


def compiled(where):
    model = named_model()
    if where == "whole":
        return torch.compile(model, backend="eager")
    setattr(model, where, torch.compile(getattr(model, where), backend="eager"))
    return model


@pytest.mark.usefixtures("untraced")
@pytest.mark.parametrize("where", ["whole", "body"])
@pytest.mark.parametrize("keys", [{}, {"targets": ["body.0"], "also_train": ["head"]}])
def test_a_compiled_model_is_the_plain_one(train, where, keys):
    plain = train(expected := named_model(), name="plain", **keys)
    run = train(model := compiled(where), **keys)
    assert any("_orig_mod" in name for name in model.state_dict())
    assert tb.diff(run, plain).total.distance == 0
    others = [run.load_into(named_model()), plain.load_into(compiled(where))]
    for other in others + ([reloaded(run, named_model())] if keys else []):
        assert_close(other.eval()(X), expected.eval()(X))


@pytest.mark.usefixtures("untraced")
def test_lora_on_a_layer_that_was_compiled_by_itself_is_refused(train):
    with pytest.raises(tb.TunebookError, match="head was compiled by itself"):
        train(compiled("head"), targets=["head"])


def test_a_model_with_lora_loads_its_own_state_and_a_plain_models(train):
    run = train(model := named_model(), targets=["body.0"], also_train=["head"], learning_rate=0.05)
    trained, saved = model.eval()(X), copy.deepcopy(model.state_dict())
    (plain := named_model()).load_state_dict(saved)
    assert_close(plain.eval()(X), trained)
    model.load_state_dict(saved)
    assert_close(model(X), trained, 0)
    assert_close(run.load_into(model)(X), trained, 0)  # so the base is still the run's
    run.load_into(model, 2).load_state_dict(saved)
    assert_close(model(X), trained)
    # What was loaded is now the model, head and all, and a new run begins from it.
    assert_equal(
        train(model.train(), name="next").adapter().weights,
        train(plain.train(), name="plain").adapter().weights,
    )


def test_a_merge_into_16_bit_weights_is_refused_if_the_update_would_round_away(fit, tmp_path):
    fit(
        model := LANGUAGE.from_pretrained("llama", dtype="bfloat16"),
        targets="v_proj",
        learning_rate=1e-5,
    )
    with pytest.raises(tb.TunebookError, match=r"would round away.*model\.float"):
        model.save_pretrained(tmp_path / "narrow")
    model.float().save_pretrained(tmp_path / "wide")
    assert_close(logits(LANGUAGE.from_pretrained(tmp_path / "wide")), logits(model))


def test_a_merge_into_a_tied_weight_is_refused(fit, tmp_path):
    fit(model := LANGUAGE.from_pretrained("tied"), targets="lm_head")
    with pytest.raises(tb.TunebookError, match=f"tied to {EMBEDDING}"):
        model.save_pretrained(tmp_path / "merged")


@pytest.mark.parametrize("was_evaluated", [False, True])
def test_a_4_bit_model_learns_on_a_cpu_that_repacks_it(fit, tmp_path, was_evaluated):
    from bitsandbytes import functional
    from bitsandbytes import nn as quantised

    def make():
        torch.manual_seed(0)
        config = transformers.BitsAndBytesConfig(load_in_4bit=True)
        return CLASSIFIER.from_pretrained("llama", quantization_config=config, device_map="cpu")

    model = make()
    for layer in (each for each in model.modules() if isinstance(each, quantised.Linear4bit)):
        layer.support_avx512bf16_for_cpu = True
        if was_evaluated:  # which is all that its first pass does before the kernel
            pack = functional._convert_weight_packed_for_cpu
            layer.weight.data, _ = pack(layer.weight.data, layer.weight.quant_state)
    run = fit(model, targets="v_proj")
    assert all(weight.any() for weight in run.adapter().weights.values())
    theirs = reloaded(run, make())
    for layer in (each for each in theirs.modules() if isinstance(each, quantised.Linear4bit)):
        layer.support_avx512bf16_for_cpu = False
    # Repacking rounds the scales to bfloat16 for good.
    assert_close(logits(theirs), logits(model), 0.02 if was_evaluated else 1e-5)
    with pytest.raises(tb.TunebookError, match=r"quantised.*run\.export"):
        model.save_pretrained(tmp_path / "merged")
    with pytest.raises(tb.TunebookError, match=r"q_proj\.weight is quantised"):
        fit(model, "other", targets="v_proj", also_train="q_proj")


def test_a_new_layer_that_was_made_4_bit_is_refused_with_what_mends_it(fit):
    def make(**options):
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
        return CLASSIFIER.from_pretrained("bert", quantization_config=config, device_map="cpu")

    with pytest.raises(tb.TunebookError, match=r"pooler\.dense is a 4-bit.*llm_int8_skip_modules"):
        fit(make(), targets="value")
    run = fit(make(llm_int8_skip_modules=["bert.pooler.dense", "classifier"]), targets="value")
    assert in_full(run) == both("bert.pooler.dense", "classifier")


def test_a_table_that_transformers_computes_is_no_new_weight(train, tmp_path):
    sizes = {"vocab_size": 40, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
    sizes |= {"encoder_ffn_dim": 4, "decoder_ffn_dim": 4, "max_position_embeddings": 8}
    config = transformers.MarianConfig(**sizes, pad_token_id=0, decoder_start_token_id=0)
    transformers.MarianMTModel(config).save_pretrained(tmp_path / "base")
    model = transformers.MarianMTModel.from_pretrained(tmp_path / "base")

    def loss(model, batch):
        return model(batch, decoder_input_ids=batch).logits.square().mean((1, 2))

    assert not in_full(train(model, list(TOKENS), loss, targets="v_proj", steps=1))


def test_load_into_refuses_other_frozen_weights_and_changes_nothing(train):
    run, other = train(targets="4"), torch_model(seed=1)
    with pytest.raises(tb.TunebookError, match=r"beside other values of 0\.weight"):
        run.load_into(other)
    assert_equal(torch_values(other), torch_values(torch_model(seed=1)))
    run.load_into(other, accept_changed_weights=True)
    assert not torch.equal(other.state_dict()["4.weight"], torch_model(seed=1)[4].weight)


class Odd(nn.Module):
    def __init__(self, oddity):
        super().__init__()
        self.oddity, self.first, self.second = oddity, nn.Linear(6, 3), nn.Linear(3, 3)
        self.again = self.second if oddity == "twice" else None
        self.register_buffer("mean", torch.zeros(3), persistent=False)

    def forward(self, inputs):
        hidden = self.first(inputs)
        if self.oddity == "bypassed":
            return hidden @ self.second.weight.T
        if self.oddity == "unsaved" and self.training:
            self.mean += hidden.detach().mean(0)
        return (
            hidden if self.oddity == "unused" else (self.again or self.second)(hidden - self.mean)
        )


def test_a_layer_that_lora_cannot_reach_is_named(train):
    with pytest.raises(tb.TunebookError, match="reads the weight of second"):
        train(Odd("bypassed"), targets="all-linear")
    with pytest.warns(tb.TunebookWarning, match="learnt nothing, such as second"):
        train(Odd("unused"), targets="all-linear")


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_lora_that_a_reentrant_checkpoint_cuts_off_is_refused_though_the_head_would_learn(train):
    def loss(model, batch, is_reentrant=True):
        hidden = checkpoint(model.first, batch[0], use_reentrant=is_reentrant)
        return model.second(hidden).square().mean(1)

    keys = {"targets": "first", "also_train": "second", "steps": 1}
    with pytest.raises(tb.TunebookError, match=r"first would get no gradient.*use_reentrant=False"):
        train(Odd(""), loss=loss, **keys)
    mended = train(Odd(""), loss=lambda *given: loss(*given, False), name="mended", **keys)
    beyond = train(Odd(""), loss=loss, name="beyond", targets="second", steps=1)
    assert all(each.any() for run in (mended, beyond) for each in run.adapter().weights.values())


@pytest.mark.parametrize(("oddity", "cause"), [("twice", "two names"), ("unsaved", "buffer mean")])
def test_an_export_that_peft_would_load_wrongly_is_refused(train, tmp_path, oddity, cause):
    run = train(Odd(oddity), targets="second")
    with pytest.raises(tb.TunebookError, match=cause):
        run.export(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def head_group(model):
    groups = [{"params": model[0].parameters()}, {"params": model[4].parameters(), "lr": 0.01}]
    return torch.optim.AdamW(groups)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"also_train": ["4"]}, "adds to the LoRA layers in `targets`"),
        ({"targets": "0", "also_train": ["wieght"]}, "matches no layer or weight.*are weight"),
        ({"targets": "4", "also_train": ["4"]}, "none is left for LoRA"),
        ({"targets": "0", "optimizer": head_group}, r'group for 4.*also_train=\["4"\]'),
    ],
)
def test_a_setting_that_could_not_take_effect_is_refused(train, keys, message):
    with pytest.raises(tb.TunebookError, match=message):
        train(**keys)


def test_the_adapter_tools_keep_a_trained_head_or_refuse(train, tmp_path):
    keys = {"targets": ["0"], "also_train": ["4"], "optimizer": head_group}
    run = train(model := torch_model(), **keys)
    out = run.export(tmp_path / "out")
    assert json.loads((out / "adapter_config.json").read_text())["modules_to_save"] == ["4"]

    changes = {each.name: each for each in tb.diff(run.checkpoints()[2], out).layers}
    early, first = run.load_into(torch_model(), 2)[4].weight, torch_model()[4].weight
    assert changes["4.weight"].distance == pytest.approx((model[4].weight - early).norm().item())
    assert changes["4.weight"].norm_b == pytest.approx((model[4].weight - first).norm().item())
    assert tb.diff(run, out).total.distance == 0
    assert tb.views.plot_spectrum(run, layer="4.weight").axes[0].lines

    for name, source in {"a": run, "b": out, "c": run.checkpoints()[8]}.items():
        small, error = tb.resize(source, 6)  # which is the layer's full rank
        again = peft.PeftModel.from_pretrained(
            torch_model(), tb.save_adapter(small, tmp_path / name)
        )
        assert error < 1e-6
        assert_close(again.eval()(X), model.eval()(X))
    for refused in (
        lambda: tb.merge([run, out]),
        lambda: tb.scale(run, 0.5),
        lambda: run.export(tmp_path / "file", "comfyui"),
    ):
        with pytest.raises(tb.TunebookError, match=r"holds 4\.bias besides its LoRA"):
            refused()
    for name in ("mine.safetensors", "mine.pt"):
        with pytest.raises(tb.TunebookError, match="folder"):
            run.export(tmp_path / name)
        assert not (tmp_path / name).exists()


def test_a_config_takes_all_linear_as_peft_does(configure):
    import diffusers

    run = tb.fit(configure(targets="all-linear", steps=1, preview_every=0, evaluate_every=0))
    config = peft.LoraConfig(target_modules="all-linear")
    unet = diffusers.DDPMPipeline.from_pretrained(run.config.model).unet
    assert run.adapter().alphas.keys() == {*peft.get_peft_model(unet, config).targeted_module_names}
