"""Peak memory of a run on a mid-sized FLUX with random weights, as ratios. Linux only."""

from props import MID_FLUX, enlarge, pictures
from racing import afresh, forget_peak, main, resident, row

import tunebook as tb

CASES = {
    "no checkpointing": {"gradient_checkpointing": False},
    "every block checkpointed": {"gradient_checkpointing": True},
    "8 bits": {"quantize": 8, "gradient_checkpointing": True},
    "4 bits": {"quantize": 4, "gradient_checkpointing": True},
}
BUDGETS = ("3.5 GB", "4.5 GB", "6 GB")


def _config(model, out, **changes):
    values = {"data": "5 pictures", "steps": 2, "resolution": 128, "device": "cpu"}
    values |= {"precision": "float32"}
    return tb.Config(model=model, out=out, preview_every=0, evaluate_every=0, **values | changes)


def _added(model, out, changes):
    """What a run adds to a process that has already trained a tiny model, and the plan's figure."""
    tb.fit(_config(tb.sample_model("flux-dev"), f"warm {out}", **changes), progress=False)
    config, before = _config(model, out, **changes), forget_peak()
    tb.fit(config, progress=False)
    return resident() - before, max(tb.plan(config).memory.values())


def _whole(model, out, changes):
    config = tb.fit(_config(model, out, **changes), progress=False).config
    return config.micro_batch_size, config.checkpointed_blocks, resident() / config.memory_budget


def _model():
    pictures(5)
    return afresh(enlarge, "flux-dev", {"transformer": MID_FLUX})


def peaks():
    model = _model()
    weights = sum(file.stat().st_size for file in (model / "transformer").iterdir())
    row("back end", "case", f"peak ÷ weights of {weights / 1e9:.2f} GB", "peak ÷ plan")
    for backend in ("torch", "mlx"):
        for name, case in CASES.items():
            peak, planned = afresh(_added, model, f"{backend} {name}", case | {"backend": backend})
            row(backend, name, f"{peak / weights:.2f}", f"{peak / planned:.2f}")


def budgets():
    model = _model()
    row("back end", "budget", "micro-batch of 2", "checkpointed of 18", "whole peak ÷ budget")
    for backend in ("torch", "mlx"):
        for budget in BUDGETS:
            changes = {"backend": backend, "memory_budget": budget, "batch_size": 2}
            *chosen, share = afresh(_whole, model, f"{backend} {budget}", changes)
            row(backend, budget, *chosen, f"{share:.2f}")


if __name__ == "__main__":
    main(peaks, budgets)
