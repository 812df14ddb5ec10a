"""Trains little-flux from nothing, and draws the mascot.

    python make.py WORK OUT

WORK gets the runs, so an interrupted call goes on where it was. OUT gets `little-flux`,
`mascot` and `shapes`. It takes about an hour and a half on one core.
"""

import json
import math
import random
import string
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from drawings import SHAPES, SIDE, WORDS, Scene, doodle, mascot
from PIL import Image
from torch.nn.functional import pixel_unshuffle

import tunebook as tb

VAE_STEPS = 2000
# Steps, rate, pictures and sway. A model this small cannot make the far sides of a wandering shape
# agree, so its shapes are lumpy until a last stage in which they barely move.
STAGES = {"flux": (6000, 5e-3, 16_000, 4), "steady": (1000, 3e-3, 4000, 1)}
CHANNELS, GRID, WIDTH = 8, SIDE // 8, 32  # of a latent, of its patches, and of the text encoders
SHIFT = 3.0
REACH = 2  # how many tokens away the T5 can see
ATTENTION = ("to_q", "to_k", "to_v", "to_out.0", "add_k_proj", "add_v_proj")
# What Tunebook reads in place of FLUX.1's own length of a prompt, and defaults.
OWN = {
    "max_sequence_length": 32,
    "defaults": {
        "steps": 400,
        "batch_size": 4,
        "learning_rate": 6e-3,
        "schedule": "cosine",
        "timestep_power": 0.7,
        "targets": [*ATTENTION, "proj_mlp", "proj_out", "ff.net.0.proj", "ff.net.2", "linear"],
        "gradient_checkpointing": False,
        "preview_every": 100,
        "preview_steps": 12,
    },
}
MASCOTS = [  # background, x, y, radius, glance
    ("white", 32, 35, 22, 0),
    ("blue", 30, 36, 20, 0.1),
    ("yellow", 35, 33, 19, -0.1),
    ("white", 29, 32, 18, 0.12),
    ("blue", 34, 34, 22, -0.08),
    ("purple", 33, 37, 20, 0),
]


def as_tensor(picture: Image.Image) -> torch.Tensor:
    """Returns (3, height, width) in [-1, 1]."""
    return torch.from_numpy(np.asarray(picture) / np.float32(127.5) - 1).permute(2, 0, 1)


class Muon(torch.optim.Optimizer):
    """Steps along each matrix's momentum, made orthogonal. torch's own works in bfloat16, which
    doubles a step's time on most CPUs, and takes no convolution or bias."""

    def __init__(self, parameters: Any, lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for weight in (each for each in group["params"] if each.grad is not None):
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            update = weight.grad.lerp(momentum.lerp_(weight.grad, 0.1), 0.9)
            matrix = update.reshape(len(weight), -1) / (update.norm() + 1e-12)
            is_tall = matrix.shape[0] > matrix.shape[1]
            matrix = matrix.T if is_tall else matrix
            for _ in range(5):  # of Newton and Schulz's iteration, with Muon's coefficients
                gram = matrix @ matrix.T
                matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
            size = 0.2 * math.sqrt(matrix.shape[1])  # so that a rate means what it does to AdamW
            weight -= group["lr"] * size * (matrix.T if is_tall else matrix).reshape(weight.shape)


class Doodles:
    """New pictures without end. `tb.train` seeds `random` before it reads each one."""

    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int) -> torch.Tensor:
        return as_tensor(doodle())


def train_vae(work: Path) -> Any:
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKL(
        block_out_channels=(16, 16, 32),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        layers_per_block=1,
        latent_channels=CHANNELS,
        norm_num_groups=1,
        sample_size=SIDE,
        mid_block_add_attention=False,
        use_quant_conv=False,
        use_post_quant_conv=False,
    ).to(memory_format=torch.channels_last)
    torch.nn.init.constant_(vae.encoder.conv_out.bias[CHANNELS:], -6)  # or noise drowns the latent

    def loss(vae: Any, pictures: torch.Tensor) -> torch.Tensor:
        posterior = vae.encode(pictures).latent_dist
        error = vae.decode(posterior.sample()).sample - pictures
        divergence = posterior.kl() / posterior.mean[0].numel()
        return (error.square() + 1e-3).sqrt().mean((1, 2, 3)) + 2e-3 * divergence

    settings = {"steps": VAE_STEPS, "batch_size": 4, "learning_rate": 5e-3, "warmup_steps": 50}
    settings |= {"schedule": "cosine", "optimizer": Muon, "checkpoint_every": 250}
    tb.train(vae, Doodles(), loss, out=work / "vae", **settings)
    return vae.requires_grad_(False)


class Captioned:
    """Scenes as latents, each with a new wording of its caption whenever it is read."""

    def __init__(self, vae: Any, count: int, sway: float, kept: Path) -> None:
        random.seed(0)
        self.scenes = [Scene.random() for _ in range(count)]
        if not kept.exists():
            groups = (self.scenes[start : start + 16] for start in range(0, count, 16))
            pictures = (
                [as_tensor(scene.canvas(sway).picture()) for scene in each] for each in groups
            )
            means = [vae.encode(torch.stack(each)).latent_dist.mean for each in pictures]
            np.save(kept, torch.cat(means).contiguous())
        latents = torch.from_numpy(np.load(kept))
        if vae.config.shift_factor is None:  # the first stage's pictures set these
            scale = 1 / latents.std().item()
            vae.register_to_config(shift_factor=latents.mean().item(), scaling_factor=scale)
        shift, scale = vae.config.shift_factor, vae.config.scaling_factor
        self.tokens = pixel_unshuffle((latents - shift) * scale, 2).flatten(2).transpose(1, 2)

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, str]:
        return self.tokens[index], self.scenes[index].caption()


def make_clip() -> tuple[Any, Any]:
    """Returns a tokenizer that knows the captions' words and any letter, and its encoder."""
    letters = string.ascii_lowercase + string.digits + ".,"
    pieces, merges = [*letters, *(f"{letter}</w>" for letter in letters)], []
    for word in sorted(WORDS, key=len, reverse=True):  # each is joined up from its end
        ending = f"{word[-1]}</w>"
        for letter in reversed(word[:-1]):
            merges.append((letter, ending))
            ending = letter + ending
            pieces.append(ending)
    pieces = [*dict.fromkeys(pieces), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer(
        vocab={piece: number for number, piece in enumerate(pieces)},
        merges=list(dict.fromkeys(merges)),
        model_max_length=77,
    )
    config = transformers.CLIPTextConfig(
        vocab_size=len(pieces),
        hidden_size=2 * WIDTH,
        intermediate_size=4 * WIDTH,
        num_attention_heads=4,
        num_hidden_layers=2,
        bos_token_id=len(pieces) - 2,
        eos_token_id=len(pieces) - 1,
    )
    encoder = transformers.CLIPTextModel(config)
    for table in encoder.modules():
        if isinstance(table, torch.nn.Embedding):
            torch.nn.init.normal_(table.weight, std=0.3)
    return tokenizer, encoder


def make_t5() -> tuple[Any, Any]:
    """Returns the same for T5. FLUX does not mask padding, so this T5 sees only a token's near
    neighbours: a word is then encoded alike however much padding follows."""
    words = [(f"▁{form}", -1.0) for word in WORDS for form in (word, word.capitalize())]
    letters = [(chr(code), -5.0) for code in (0x2581, *range(33, 127))]
    vocabulary = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *words, *letters]
    config = transformers.T5Config(
        vocab_size=len(vocabulary),
        d_model=WIDTH,
        d_kv=8,
        d_ff=2 * WIDTH,
        num_layers=1,
        num_heads=4,
        dropout_rate=0.0,
    )
    encoder = transformers.T5EncoderModel(config)
    table = encoder.encoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight
    distances = torch.arange(len(table)) % (len(table) // 2)
    table.requires_grad_(False).normal_()[distances > REACH] = -1e4
    return transformers.T5Tokenizer(vocab=vocabulary, extra_ids=0, model_max_length=512), encoder


def make_transformer() -> Any:
    model = diffusers.FluxTransformer2DModel(
        in_channels=4 * CHANNELS,
        num_layers=1,
        num_single_layers=4,
        attention_head_dim=32,
        num_attention_heads=3,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=2 * WIDTH,
        axes_dims_rope=(4, 14, 14),
    )
    for name, weight in model.named_parameters():
        if name.endswith("bias") or ".linear." in name or name.startswith("proj_out"):
            torch.nn.init.zeros_(weight)  # each block begins as the identity, as DiT's do
        elif weight.ndim == 1:
            torch.nn.init.constant_(weight, 1.5)  # the norms of q and k, which bound the logits
    return model


def train_flux(work: Path, vae: Any) -> Any:
    torch.manual_seed(0)
    (clip_tokenizer, clip), (t5_tokenizer, t5) = make_clip(), make_t5()
    parts = torch.nn.ModuleDict({"clip": clip, "t5": t5, "transformer": make_transformer()})
    places = torch.cartesian_prod(torch.zeros(1), *[torch.arange(float(GRID))] * 2)

    def loss(parts: Any, batch: Any) -> torch.Tensor:
        clean, captions = batch[0], list(batch[1])
        padded = {"padding": True, "return_tensors": "pt"}
        pooled = parts.clip(clip_tokenizer(captions, **padded).input_ids).pooler_output
        words = t5_tokenizer(captions, **padded).input_ids
        text = parts.t5(torch.nn.functional.pad(words, (0, REACH + 1)))[0]
        # Far from the words, all padding is alike. So adding log n to the logit of the last token
        # stands for n of them, and the model learns to draw the same with any amount.
        count, length = text.shape[:2]
        bias = torch.zeros(count, 1, 1, length + GRID**2)
        bias[:, 0, 0, length - 1] = torch.rand(count) * math.log(2000)
        level, noise = torch.rand(count), torch.randn_like(clean)
        sigma = SHIFT * level / (1 + (SHIFT - 1) * level)
        velocity = parts.transformer(
            hidden_states=torch.lerp(clean, noise, sigma[:, None, None]),
            encoder_hidden_states=text,
            pooled_projections=pooled,
            timestep=sigma,
            img_ids=places,
            txt_ids=torch.zeros(length, 3),
            joint_attention_kwargs={"attention_mask": bias},
        ).sample
        return (velocity - (noise - clean)).square().mean((1, 2))

    settings = {"batch_size": 24, "schedule": "cosine", "warmup_steps": 50}
    settings |= {"optimizer": Muon, "checkpoint_every": 250}
    for name, (steps, rate, count, sway) in STAGES.items():
        data = Captioned(vae, count, sway, work / f"{name}.npy")
        tb.train(parts, data, loss, out=work / name, steps=steps, learning_rate=rate, **settings)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=SHIFT)
    return diffusers.FluxPipeline(
        scheduler, vae, clip, clip_tokenizer, t5, t5_tokenizer, parts.transformer
    )


def save(pipeline: Any, out: Path) -> None:
    pipeline.save_pretrained(out / "little-flux")
    index = out / "little-flux/model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"_tunebook": OWN}, indent=2))


def draw_datasets(out: Path) -> None:
    """Writes the mascot, and plain shapes for prior preservation."""

    def write(name: str, picture: Image.Image, caption: str) -> None:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(out / f"{name}.png")
        (out / f"{name}.txt").write_text(caption + "\n")

    for number, (background, *pose) in enumerate(MASCOTS, 1):
        caption = f"a sks fox on a {background} background"
        write(f"mascot/{number:02}", mascot(background, *pose), caption)
    random.seed(1)
    for number in range(40):
        scene = replace(Scene.random(), shape=[*SHAPES][number % len(SHAPES)], is_smiling=False)
        caption = f"a {scene.colour} {scene.shape} on a {scene.background} background"
        write(
            f"shapes/{number + 1:02}", scene.canvas(1).picture(), caption.replace("a or", "an or")
        )


if __name__ == "__main__":
    work, out = map(Path, sys.argv[1:])
    save(train_flux(work, train_vae(work)), out)
    draw_datasets(out)
