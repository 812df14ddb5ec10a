"""An export gives peft the trained outputs, whatever was done to the base beforehand."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn

import tunebook as tb
from tests.custom.models import mlx_loss
from tests.helpers import ON_MLX

TOKENS = torch.randint(3, 40, (4, 5), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "pad_token_id": 0}
LANGUAGE = transformers.AutoModelForCausalLM
CLASSIFIER = transformers.AutoModelForSequenceClassification


def publish(model_type, loader=LANGUAGE, shard="1GB", **changes):
    """Saves a random model as "base" in the working folder, which `fit` sets."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | changes)
    loader.from_config(config).save_pretrained("base", max_shard_size=shard)


@pytest.fixture
def fit(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def loss(model, batch):
        return (forward(model, batch) - 1).square().flatten(1).mean(1)

    def run(model, name="run", **changes):
        keys = {"steps": 2, "learning_rate": 0.05, "evaluate_every": 0, "device": "cpu"}
        return train(model, list(TOKENS), loss, name, **keys | changes)

    return run


def forward(model, tokens):
    output = model(tokens)
    return getattr(output, "logits", output).float()


@torch.no_grad()
def assert_same_outputs(loaded, trained):
    outputs = [forward(model.eval(), TOKENS) for model in (loaded, trained)]
    torch.testing.assert_close(*outputs, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "published_as"),
    [("roberta", transformers.AutoModel), ("distilbert", CLASSIFIER)],
    ids=["a head of several layers", "a head that the files have"],
)
def test_pefts_task_class_loads_a_classifier(fit, model_type, published_as):
    publish(model_type, published_as, hidden_dim=16)
    out = fit(model := CLASSIFIER.from_pretrained("base"), targets="all-linear").export("out")
    assert_same_outputs(peft.AutoPeftModelForSequenceClassification.from_pretrained(out), model)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.embedding, self.encoder = nn.Embedding(40, 8), nn.TransformerEncoder(layer, 2)

    def forward(self, tokens):
        padding = (torch.arange(5) > 3).expand(len(tokens), -1)
        return self.encoder(self.embedding(tokens), src_key_padding_mask=padding)[:, :4]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_lora_in_torchs_encoder_survives_its_fast_path(fit):
    run = fit(model := Encoder(), targets="all-linear", evaluate_every=2)
    assert_same_outputs(peft.PeftModel.from_pretrained(Encoder(), run.export("out")), model)
    assert_same_outputs(run.load_into(Encoder()), model)
    with pytest.raises(tb.TunebookError, match=r"fast path.*16-bit"):
        fit(Encoder().bfloat16(), "narrow", targets="linear1").export("narrow-out")
    with pytest.raises(tb.TunebookError, match=r"fast path.*set_fastpath_enabled"):
        fit(peft.get_peft_model(Encoder(), peft.LoraConfig(target_modules=["linear1"])), "pefts")


def edited(name):
    model = LANGUAGE.from_pretrained("base")
    model.get_parameter(name).data[..., 1, :4] += 1
    return model


@pytest.mark.parametrize(
    ("model_type", "name", "changes"),
    [
        ("llama", "model.layers.0.self_attn.v_proj.weight", {"shard": "4KB"}),
        ("llama", "lm_head.weight", {"tie_word_embeddings": True}),
        ("mixtral", "model.layers.0.mlp.experts.down_proj", {"num_key_value_heads": 2}),
    ],
    ids=["under LoRA, in shards", "tied", "fused as it is loaded"],
)
def test_an_export_holds_what_differs_from_the_published_files(fit, model_type, name, changes):
    publish(model_type, **changes)
    run = fit(model := edited(name), targets="v_proj")
    assert_same_outputs(peft.AutoPeftModelForCausalLM.from_pretrained(run.export("out")), model)
    assert_same_outputs(run.load_into(LANGUAGE.from_pretrained("base")), model)
    widened = LANGUAGE.from_pretrained("base", dtype="bfloat16").float()
    assert not fit(widened, "unchanged", targets="v_proj", steps=1).adapter().buffers


def test_a_base_that_differs_too_much_to_hold_is_not_named(fit, monkeypatch):
    monkeypatch.setattr("tunebook.backends.torch.huggingface._MOST_HELD", 0)
    publish("llama")
    base = edited("model.layers.0.mlp.up_proj.weight")
    out = fit(model := copy.deepcopy(base), targets="v_proj").export("out")
    with pytest.raises(OSError, match="base with changed weights"):
        peft.AutoPeftModelForCausalLM.from_pretrained(out)
    assert_same_outputs(peft.PeftModel.from_pretrained(base, out), model)


def test_load_into_refuses_a_base_that_differs_in_one_value(fit):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(4096, 4), nn.Linear(4, 2))

    run, other = fit(make(), targets="1"), make()
    run.load_into(make().double())
    other[0].weight.data[0, 1] += 1
    with pytest.raises(tb.TunebookError, match=r"other values of 0\.weight"):
        run.load_into(other)


@pytest.mark.parametrize("framework", [pytest.param("mlx", marks=ON_MLX)])
def test_load_into_refuses_an_mlx_base_that_differs_in_one_value(train, framework):
    import mlx.core as mx
    import mlx.nn

    def make():
        mx.random.seed(0)
        return mlx.nn.Sequential(mlx.nn.Linear(6, 2048), mlx.nn.Linear(2048, 3))

    run, other = train(make(), loss=mlx_loss, targets="layers.1", steps=1), make()
    run.load_into(make())
    other.layers[0].weight[0, 1] += 1
    with pytest.raises(tb.TunebookError, match=r"other values of layers\.0\.weight"):
        run.load_into(other)


def with_added_adapter(**options):
    model = CLASSIFIER.from_pretrained("base")
    model.add_adapter(peft.LoraConfig(target_modules=["value"], **options))
    return model


def with_unfrozen_head():
    model = with_added_adapter()
    model.classifier.requires_grad_(True)
    return model


def with_all_biases():
    config = peft.LoraConfig(target_modules=["value"], bias="all", task_type="SEQ_CLS")
    return peft.get_peft_model(CLASSIFIER.from_pretrained("base"), config)


@pytest.mark.parametrize(
    "make", [lambda: with_added_adapter(task_type="SEQ_CLS"), with_unfrozen_head, with_all_biases]
)
def test_pefts_own_layers_export_with_a_new_pooler_and_refuse_targets(fit, make):
    publish("bert", transformers.AutoModelForMaskedLM)
    run = fit(model := make())
    out = run.export("out")
    assert_same_outputs(peft.AutoPeftModelForSequenceClassification.from_pretrained(out), model)
    assert_same_outputs(run.load_into(make()), model)
    with pytest.raises(tb.TunebookError, match=r"already has an adapter.*merge_and_unload"):
        fit(model, "second", targets="query")


def test_a_new_layer_that_stays_frozen_is_loaded_without_lora_too(fit):
    def make():
        model = CLASSIFIER.from_pretrained("base")
        model.bert.requires_grad_(False)
        return model

    publish("bert", transformers.AutoModelForMaskedLM)
    assert_same_outputs(fit(model := make()).load_into(make()), model)


@pytest.mark.filterwarnings("ignore:Model has `tie_word")
def test_lora_that_peft_tied_to_an_embedding_is_exported(fit):
    publish("llama", tie_word_embeddings=True)
    config = peft.LoraConfig(target_modules=["embed_tokens"], ensure_weight_tying=True)
    out = fit(model := peft.get_peft_model(LANGUAGE.from_pretrained("base"), config)).export("out")
    assert_same_outputs(peft.AutoPeftModelForCausalLM.from_pretrained(out), model)


def test_mamba_exports_all_linear_and_refuses_the_layer_that_peft_rejects(fit):
    publish("mamba", state_size=4)
    out = fit(model := LANGUAGE.from_pretrained("base"), targets="all-linear").export("out")
    assert_same_outputs(peft.AutoPeftModelForCausalLM.from_pretrained(out), model)
    with pytest.raises(tb.TunebookError, match=r"no LoRA on .*out_proj"):
        fit(model, "other", targets="out_proj", steps=1).export("other-out")
