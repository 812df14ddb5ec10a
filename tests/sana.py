"""A small Sana with random weights, for the example of a family from outside the package."""

import diffusers
import torch
import transformers

from tests.helpers import ROOT

EXAMPLE = ROOT / "examples/sana"
SOURCE = (EXAMPLE / "tunebook_sana.py").read_text()
STOCK_OPTIONS = {"use_resolution_binning": False, "complex_human_instruction": None}


def save_sana(folder):
    torch.manual_seed(0)
    words = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *map(chr, (0x2581, *range(33, 127)))]
    tokenizer = transformers.GemmaTokenizer({word: at for at, word in enumerate(words)}, [])
    text = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 8, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": len(words)}
    levels = {"block_types": "ResBlock", "block_out_channels": (8, 8, 8)}
    levels |= {"layers_per_block": (1, 1, 1), "qkv_multiscales": ((), (), ())}
    coders = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in levels.items()}
    heads = {"num_attention_heads": 2, "attention_head_dim": 16, "cross_attention_dim": 32}
    heads |= {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16}
    sizes = {"in_channels": 4, "out_channels": 4, "num_layers": 2, "caption_channels": 8}
    diffusers.SanaPipeline(
        tokenizer,
        transformers.Gemma2Model(transformers.Gemma2Config(**text)),
        diffusers.AutoencoderDC(latent_channels=4, scaling_factor=0.41, **coders),
        diffusers.SanaTransformer2DModel(**sizes, **heads, sample_size=8, interpolation_scale=1),
        diffusers.DPMSolverMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
    ).save_pretrained(folder)
    return folder
