"""Another trainer's LoKr, whose scale follows other rules than ours, as Config values."""

from typing import Any

from tunebook.importers.translation import IDLE, OFF, UNSUPPORTED, Translation
from tunebook.training.kinds import factorize
from tunebook.values import MAX_RANK

# The longer side of each layer that the other trainers adapt, as they hold it.
_SIDES = {
    "unet": (320, 640, 768, 1024, 1280, 2048, 2560, 3072, 5120, 10240),
    "flux": (3072, 9216, 12288, 15360, 18432, 21504),
}
_WHOLE = "no factor is decomposed at this rank, which gives a scale of 1"


def translate(
    draft: Translation, family: str, factor_key: str, full_key: str, full_by_default: bool = False
) -> None:
    """Sets the factor, and corrects the ranks and alphas that were set as if for a LoRA.

    LyCORIS and its copies keep a layer's second factor whole once the rank is half its side, and
    then ignore alpha and use a scale of 1. So a huge rank is the usual way to ask for full rank.
    """
    draft.mark(IDLE, OFF, factor_key, full_key)
    if draft.number(factor_key) > 0:
        draft.put("lokr_factor", draft.count(factor_key), factor_key)
    sides = [
        max(factorize(side, draft.values.get("lokr_factor")))
        for side in _SIDES.get(family, _SIDES["flux"])
    ]
    targets = draft.values.get("targets", [])
    tables: list[dict[str, Any]] = [t for t in targets if isinstance(t, dict) and "rank" in t]
    ranks = [table["rank"] for table in (draft.values, *tables)]
    is_full = draft.flag(full_key, full_by_default)
    if is_full or 2 * min(ranks) >= max(sides):
        keys = [full_key] if is_full else draft.sources["rank"]
        for ours in ("rank", "alpha"):
            draft.retract(ours, IDLE, "no factor is decomposed, which gives a scale of 1")
            for table in tables:
                del table[ours]
        draft.put("lokr_full_rank", True, *keys, why="" if is_full else _WHOLE)
        return
    for table in (draft.values, *tables):
        rank, alpha = table["rank"], table["alpha"]
        keys = draft.sources["alpha"] if table is draft.values else _conv_alphas(draft)
        if 2 * rank >= max(sides):
            table["rank"] = table["alpha"] = min(rank, MAX_RANK)
            if table is draft.values:
                draft.put("rank", table["rank"], *draft.sources["rank"], why=_WHOLE)
                draft.put("alpha", table["alpha"], *keys, why=_WHOLE)
        elif 2 * rank >= min(sides) and alpha != rank:
            meaning = "narrow layers have a scale of 1 there, whereas here all have alpha / rank"
            draft.mark(UNSUPPORTED, meaning, *keys)
            if not keys:
                draft.notes.append(meaning)


def _conv_alphas(draft: Translation) -> list[str]:
    return [key for key in draft.sources["targets"] if key.endswith("conv_alpha")]
