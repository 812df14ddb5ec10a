import json

import pytest
import torch
import transformers

from tests.widgets.conftest import handle  # noqa: F401

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def published_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture
def tokenizer(published_tokenizer):
    """SmolLM2's, whose template a test may replace."""
    template = published_tokenizer.chat_template
    yield published_tokenizer
    published_tokenizer.chat_template = template


@pytest.fixture(scope="session")
def small_llama(tmp_path_factory, published_tokenizer):
    """The folder of a random model with SmolLM2's tokenizer, and a config in the published form."""
    folder = tmp_path_factory.mktemp("models") / "small-llama"
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    shape |= {"num_attention_heads": 2, "vocab_size": len(published_tokenizer)}
    shape |= {"tie_word_embeddings": True, "initializer_range": 0.1, "rope_theta": 50.0}
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape)).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    (folder / "config.json").write_text(json.dumps(config))
    published_tokenizer.save_pretrained(folder)
    return folder
