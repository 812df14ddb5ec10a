"""NVIDIA's Sana, as a family for Tunebook. Install this folder, or paste this file into a cell."""

from functools import partial

from tunebook import families

TOKENS = 300


@families.register("SanaPipeline", overflows_float16=True)
def load(source):
    sizes, vae = families.config(source, "transformer"), families.config(source, "vae")
    scale = 2 ** (len(vae["encoder_block_out_channels"]) - 1)
    return families.TextToImage(
        name="sana",
        source=source,
        defaults={
            "targets": ["to_q", "to_k", "to_v", "to_out.0"],
            "preview_steps": 20,
            "preview_guidance": 4.5,
        },
        latents=families.Latents(sizes["in_channels"], scale, sizes["sample_size"] * scale),
        patch=sizes["patch_size"],
        objective=families.Flow(families.config(source, "scheduler")),
        text_encoder=families.TextEncoderSpec(
            encode, {"text": (TOKENS, sizes["caption_channels"]), "text_mask": (TOKENS,)}
        ),
        predict=partial(predict, sizes["timestep_scale"]),
    )


def encode(pipeline, text):
    """Encodes the caption alone, as the stock pipeline does with complex_human_instruction=None."""
    states, mask, *_ = pipeline.encode_prompt(
        text, do_classifier_free_guidance=False, max_sequence_length=TOKENS
    )
    return {"text": states, "text_mask": mask}


def predict(timestep_scale, transformer, batch):
    return transformer(
        batch["noised"],
        encoder_hidden_states=batch["text"],
        encoder_attention_mask=batch["text_mask"],
        timestep=batch["timestep"] * timestep_scale,
    ).sample.float()
