"""Captions that are lists of tags, with the tags shuffled or some of them dropped."""

from functools import lru_cache

from tunebook.training.streams import Purpose, position_of, stream


@lru_cache(maxsize=1 << 16)
def variants(
    text: str, seed: int, shuffle: bool, dropout: float, keep: int, count: int
) -> tuple[str, ...]:
    """Returns the text as it was written, and then others. They are few and fixed, as crops are, so
    that each is encoded once and no text encoder stays in memory. The first `keep` tags stay."""
    tags = [tag.strip() for tag in text.split(",") if tag.strip()]
    kept, free = tags[:keep], tags[keep:]
    if len(tags) < 2 or not free:  # a caption with no commas is no list
        return (text,)
    chance, found = stream(seed, Purpose.TAGS, position_of(text)), [text]
    for _ in range(count - 1):
        order = chance.permutation(len(free)) if shuffle else range(len(free))
        found.append(", ".join(kept + [free[i] for i in order if chance.rand() >= dropout]))
    return tuple(found)
