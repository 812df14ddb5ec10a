"""Downloads the pretrained DDPM that the tests share, file by file, before any of them starts."""

from huggingface_hub import hf_hub_download

MODEL = "google/ddpm-cifar10-32"
CONFIGS = ("model_index.json", "config.json", "scheduler_config.json")

for name in (*CONFIGS, "diffusion_pytorch_model.safetensors"):
    hf_hub_download(MODEL, name)
