import pytest

import tunebook as tb


def chosen(tune, targets, **changes):
    adapter = tb.fit(tune("flux-schnell", targets=targets, steps=1, **changes)).adapter()
    return {layer: (adapter.rank(layer), alpha) for layer, alpha in adapter.alphas.items()}


def test_targets_choose_blocks_and_layers_each_with_its_rank_and_alpha(tune):
    targets = [
        {"blocks": "single_transformer_blocks.0-1", "layers": "proj_out", "rank": 8},
        {"blocks": ["single_transformer_blocks.1"], "layers": ["proj_out"], "alpha": 1},
        {"blocks": "transformer_blocks", "layers": "attn.to_q", "rank": 3, "alpha": 5},
        "proj_out",
    ]
    assert chosen(tune, targets, rank=2, alpha=1) == {
        "proj_out": (2, 1),
        "single_transformer_blocks.0.proj_out": (8, 4),
        "single_transformer_blocks.1.proj_out": (2, 1),
        "transformer_blocks.0.attn.to_q": (3, 5),
        "transformer_blocks.1.attn.to_q": (3, 5),
    }


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ({"blocks": "transformer_blocks.1-2", "layers": "to_q"}, "has transformer_blocks.0-1"),
        ({"blocks": "transformer_blocks.1-0", "layers": "to_q"}, "does not exist"),
        ({"blocks": "transfomer_blocks", "layers": "to_q"}, "nearest .* transformer_blocks"),
        ({"blocks": "transformer_blocks", "layers": "proj_mlp"}, '"proj_mlp" matches no layer'),
    ],
)
def test_a_block_or_layer_that_is_not_there_is_named(tune, target, cause):
    with pytest.raises(tb.TunebookError, match=cause):
        chosen(tune, target)


def test_a_misspelt_key_in_a_table_gets_one_message(tmp_path):
    file = tmp_path / "c.toml"
    file.write_text('model="m"\ndata="d"\nout="o"\n[[targets]]\nlayers="to_q"\nrnak=4')
    with pytest.raises(tb.TunebookError, match=r'toml: targets\.0: unknown key "rnak"; [^\n]*$'):
        tb.Config.load(file)
