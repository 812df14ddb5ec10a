"""Downloads the pretrained models that the tests share, file by file, before any test starts."""

from huggingface_hub import hf_hub_download

PICTURE_READER = ("config.json", "preprocessor_config.json", "model.safetensors")
FILES = {
    "google/ddpm-cifar10-32": (
        *("model_index.json", "config.json", "scheduler_config.json"),
        "diffusion_pytorch_model.safetensors",
    ),
    "distilbert/distilbert-base-uncased": (
        *("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"),
    ),
    "facebook/dinov2-small": PICTURE_READER,
    "google/siglip-base-patch16-224": (*PICTURE_READER, "spiece.model", "tokenizer_config.json"),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (
        *("config.json", "generation_config.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json"),
    ),
    "HuggingFaceTB/SmolVLM-256M-Instruct": (
        *(*PICTURE_READER, "processor_config.json", "generation_config.json"),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.json"),
    ),
}

for model, names in FILES.items():
    for name in names:
        hf_hub_download(model, name)
