"""A raced sweep beside the full grid and Optuna's successive halving, as whole commands. Then how
often each rule misses the best setting, replayed over parts of the fully trained grid."""

import copy
import csv
import ctypes
import itertools
import json
import os
import random
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

# Other imports are within functions, so that each timed command pays only for what it uses.

DATA = Path(__file__).resolve().parents[1] / "data"
# Both models get this grid. The race's rule was fixed before either had trained on it.
GRID = {"learning_rate": [7e-5, 2e-4, 7e-4, 2e-3, 7e-3, 2e-2], "rank": [4, 16, 64]}
SETTINGS = list(itertools.product(*GRID.values()))
EVALUATIONS, RUNGS = 9, (1, 3)  # a rung is a number of evaluations
QUIET = {"checkpoint_every": 0, "preview_every": 0}
SUB_GRIDS = 500
NOISE_TAIL = 0.02  # how often a setting as good as the best seems to be beyond noise of it

BERT, BERT_TARGETS = "distilbert/distilbert-base-uncased", ["q_lin", "v_lin"]
BERT_STEPS, BERT_BATCH = 90, 8
WRONG_LABELS = 24  # 5% of the training texts
FLUX_STEPS = 405  # its default of 400, as a multiple of 9
HELD_OUT_FOXES, NOISE_DRAWS = ("05", "06"), 20


def banking():
    """Returns the training and held-out (text, label) pairs, with wrong labels in the first."""
    train, held_out = (
        list(csv.DictReader((DATA / "banking" / name).read_text("utf-8").splitlines()))
        for name in ("train.csv", "held_out.csv")
    )
    intents = sorted({row["label"] for row in train})
    train, held_out = (
        [(row["text"], intents.index(row["label"])) for row in rows] for rows in (train, held_out)
    )
    chance = random.Random(0)
    for index in chance.sample(range(len(train)), WRONG_LABELS):
        text, label = train[index]
        train[index] = text, (label + chance.randrange(1, len(intents))) % len(intents)
    return train, held_out


def classifier_parts():
    """Returns DistilBERT with a new head, and the function that makes its batches."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(BERT, num_labels=6)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)

    def collate(examples):
        texts, labels = zip(*examples, strict=True)
        tokens = tokenizer(list(texts), padding=True, return_tensors="pt")
        return tokens["input_ids"], tokens["attention_mask"], torch.tensor(labels)

    return model, collate


def classifier_loss(model, batch):
    from torch.nn.functional import cross_entropy

    tokens, mask, labels = batch
    logits = model(input_ids=tokens, attention_mask=mask).logits
    return cross_entropy(logits, labels, reduction="none"), {"accuracy": logits.argmax(1) == labels}


def train_classifier(out, learning_rate, rank):
    import tunebook as tb

    (model, collate), (train, held_out) = classifier_parts(), banking()
    tb.train(
        *(model, train, classifier_loss),
        **{"out": out, "held_out": held_out, "collate": collate, "maximize": "held_out_accuracy"},
        **{"targets": BERT_TARGETS, "rank": rank, "learning_rate": learning_rate},
        **{"steps": BERT_STEPS, "batch_size": BERT_BATCH, "progress": False},
        evaluate_every=BERT_STEPS // EVALUATIONS,
        **QUIET,
    )


def plain_classifier(learning_rate, rank):
    """Trains with torch and peft alone, and yields each evaluation's held-out accuracy."""
    import peft
    import torch

    (model, collate), (train, held_out) = classifier_parts(), banking()
    lora = peft.LoraConfig(
        task_type="SEQ_CLS", r=rank, lora_alpha=rank, target_modules=BERT_TARGETS
    )
    model = peft.get_peft_model(model, lora)
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], learning_rate)
    loader = torch.utils.data.DataLoader
    order = torch.utils.data.RandomSampler(
        train, num_samples=BERT_STEPS * BERT_BATCH, generator=torch.Generator().manual_seed(0)
    )
    for step, batch in enumerate(loader(train, BERT_BATCH, sampler=order, collate_fn=collate), 1):
        classifier_loss(model.train(), batch)[0].mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % (BERT_STEPS // EVALUATIONS) == 0:
            with torch.no_grad():
                batches = loader(held_out, BERT_BATCH, collate_fn=collate)
                right = [classifier_loss(model.eval(), each)[1]["accuracy"] for each in batches]
            yield float(torch.cat(right).float().mean())


def train_little_flux(out, learning_rate, rank):
    import tunebook as tb

    config = tb.Config(
        **{"model": DATA / "little-flux", "data": "foxes", "held_out": "held out", "out": out},
        **{"learning_rate": learning_rate, "rank": rank, "steps": FLUX_STEPS},
        evaluate_every=FLUX_STEPS // EVALUATIONS,
        **QUIET,
    )
    tb.fit(config, progress=False)


@cache
def encoded_foxes():
    """Returns the pipeline, and each picture's latent distribution and its caption's encodings."""
    import torch
    from diffusers import FluxPipeline
    from PIL import Image

    pipeline = FluxPipeline.from_pretrained(DATA / "little-flux")
    files = sorted((DATA / "mascot").glob("*.png"))
    captions = [file.with_suffix(".txt").read_text().strip() for file in files]
    with torch.no_grad():
        pixels = pipeline.image_processor.preprocess([Image.open(file) for file in files])
        text, pooled, _ = pipeline.encode_prompt(captions, max_sequence_length=32)
        return pipeline, pipeline.vae.encode(pixels).latent_dist, text, pooled


def plain_little_flux(learning_rate, rank):
    """Trains with diffusers and peft alone, on the recipe that is little-flux's default. Yields
    each evaluation's held-out loss."""
    import peft
    import torch

    pipeline, latents, text, pooled = encoded_foxes()
    recipe = json.loads((DATA / "little-flux/model_index.json").read_text())["_tunebook"][
        "defaults"
    ]
    size, vae = recipe["batch_size"], pipeline.vae.config
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=recipe["targets"])
    model = peft.get_peft_model(copy.deepcopy(pipeline.transformer), lora)
    weights = [w for w in model.parameters() if w.requires_grad]
    optimizer = torch.optim.AdamW(weights, learning_rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, FLUX_STEPS)
    places = pipeline._prepare_latent_image_ids(1, 8, 8, "cpu", torch.float32)

    def loss(foxes, levels, generator):
        clean = (latents.sample(generator)[foxes] - vae.shift_factor) * vae.scaling_factor
        clean = pipeline._pack_latents(clean, *clean.shape)
        noise = torch.randn(clean.shape, generator=generator)
        shift = np.log(pipeline.scheduler.config.shift)
        sigma = torch.sigmoid(torch.special.ndtri(levels) + shift)
        prediction = model(
            hidden_states=torch.lerp(clean, noise, sigma[:, None, None]),
            encoder_hidden_states=text[foxes],
            pooled_projections=pooled[foxes],
            timestep=sigma,
            img_ids=places,
            txt_ids=torch.zeros(text.shape[1], 3),
        ).sample
        return torch.nn.functional.mse_loss(prediction, noise - clean)

    trained, chance = len(text) - len(HELD_OUT_FOXES), torch.Generator().manual_seed(0)
    for step in range(1, FLUX_STEPS + 1):
        levels = torch.rand(size, generator=chance) ** recipe["timestep_power"]
        loss(torch.randperm(trained, generator=chance)[:size], levels, chance).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % (FLUX_STEPS // EVALUATIONS) == 0:
            fixed = torch.Generator().manual_seed(1)
            with torch.no_grad():
                losses = [
                    loss(trained + draws % len(HELD_OUT_FOXES), (draws + 0.5) / NOISE_DRAWS, fixed)
                    for draws in torch.arange(NOISE_DRAWS).split(size)
                ]
            yield float(torch.stack(losses).mean())


@dataclass(frozen=True)
class Model:
    train: Callable  # with Tunebook
    plain: Callable
    steps: int
    metric: str
    sign: int  # that makes more of the metric better


MODELS = {
    "classifier": Model(train_classifier, plain_classifier, BERT_STEPS, "held_out_accuracy", 1),
    "little_flux": Model(train_little_flux, plain_little_flux, FLUX_STEPS, "held_out_loss", -1),
}


def with_optuna(scores_of, order=None):
    """Returns the setting that Optuna picks, and how many evaluations its trials reached.

    `scores_of(*setting)` yields a trial's scores, and more is better. A trial is judged by its best
    so far, as a race is. Without an `order` of settings, GridSampler tries the whole grid."""
    import optuna

    def objective(trial):
        setting = [trial.suggest_categorical(name, values) for name, values in GRID.items()]
        for count, best in enumerate(itertools.accumulate(scores_of(*setting), max), 1):
            trial.report(best, count)
            if count in RUNGS and trial.should_prune():
                raise optuna.TrialPruned
        return best

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.RandomSampler() if order else optuna.samplers.GridSampler(GRID, 0),
        pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3),
    )
    for setting in order or ():
        study.enqueue_trial(dict(zip(GRID, setting, strict=True)))
    study.optimize(objective, len(order or SETTINGS))
    picked = tuple(study.best_params[name] for name in GRID)
    return picked, sum(trial.last_step for trial in study.trials)


def contend(name, way):
    """This is the command that is timed. A sweep leaves its runs in a folder named for the way."""
    model = MODELS[name]
    if way == "optuna":
        found = with_optuna(lambda *setting: (model.sign * v for v in model.plain(*setting)))
        Path("optuna.json").write_text(json.dumps(found))
    else:
        import tunebook as tb

        tb.sweep(model.train, out=way, race=way == "race", **GRID).wait(progress=False)


def wall_and_cpu_seconds(*arguments):
    """Times a command, with the processes that it detaches. Linux only."""
    from racing import timed

    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER makes those our children
    before = os.times()
    seconds, _ = timed(*arguments)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    after = os.times()
    user = after.children_user - before.children_user
    return seconds, user + after.children_system - before.children_system


def read_runs(folder):
    from tunebook.runs.reader import RunReader

    runs = (RunReader(path) for path in Path(folder).glob("learning_rate=*"))
    return {(run.config.learning_rate, run.config.rank): run for run in runs}


def best_so_far(model, run):
    """Returns a run's best result after each evaluation, signed so that more is better."""
    from tunebook.runs import held_out
    from tunebook.runs.significance import Result

    # A sign does not change the size of the noise, so the terms stay as they are.
    steps, values = run.log.evaluations()[model.metric]
    results = [
        Result(model.sign * value, held_out.terms(run.folder, int(step), model.metric))
        for step, value in zip(steps, values, strict=True)
        if step
    ]
    return list(itertools.accumulate(results, lambda a, b: b if b.value > a.value else a))


def shortfall(curves, picked):
    """Returns how far a setting ends behind the best of these, and the margin of noise there."""
    from tunebook.runs.significance import lead

    best = max((curve[-1] for curve in curves.values()), key=lambda result: result.value)
    found = lead({0: best}, {0: curves[picked][-1]})
    # Equal accuracies can differ in their last bits.
    return round(found.size, 7), found.margin(NOISE_TAIL)


def replay_rounds(curves, choose):
    """Returns the setting that wins, and how many evaluations all reached. At each rung,
    `choose(field, results, is_first_round)` gives the places of those that go on."""
    field, spent = list(curves), 0
    for before, rung in itertools.pairwise((0, *RUNGS)):
        spent += len(field) * (rung - before)
        results = [{0: curves[setting][rung - 1]} for setting in field]
        field = [field[at] for at in sorted(choose(field, results, rung == RUNGS[0]))]
    spent += len(field) * (EVALUATIONS - RUNGS[-1])
    return max(field, key=lambda setting: curves[setting][-1].value), spent


@cache
def first_losses(folder):
    """Returns each setting's held-out loss at the first rung, by which a race may decide there."""
    from tunebook.runs import held_out
    from tunebook.runs.significance import Result

    found = {}
    for setting, run in read_runs(folder).items():
        step, loss = list(run.held_out_loss().items())[RUNGS[0]]
        found[setting] = {0: Result(loss, held_out.terms(run.folder, step, "held_out_loss"))}
    return found


def replay_race(curves):
    from tunebook.race import survivors

    losses = first_losses(Path("grid").resolve())

    def choose(field, results, is_first_round):
        return survivors(results, True, is_first_round, [losses[setting] for setting in field])

    return replay_rounds(curves, choose)


def replay_halving(curves):
    def best_third(_, results, __):
        order = sorted(range(len(results)), key=lambda at: -results[at][0].value)
        return order[: max(len(order) // 3, 1)]

    return replay_rounds(curves, best_third)


def replay_optuna(curves):
    return with_optuna(lambda *setting: (result.value for result in curves[setting]), list(curves))


def report_times(model, curves, times):
    from racing import row

    full, raced = read_runs("grid"), read_runs("race")
    reached = {setting: run.log.last_step() for setting, run in raced.items()}
    finished = [setting for setting in SETTINGS if reached[setting] == model.steps]
    winner = max(finished, key=lambda setting: best_so_far(model, raced[setting])[-1].value)
    best = max(SETTINGS, key=lambda setting: curves[setting][-1].value)
    optunas, evaluations = json.loads(Path("optuna.json").read_text())
    picks = {
        "grid": (best, model.steps * len(SETTINGS)),
        "race": (winner, sum(reached.values())),
        "optuna": (tuple(optunas), evaluations * model.steps // EVALUATIONS),
    }
    row("way", "seconds, and of CPU", "times sooner", "steps", "pick", model.metric, "behind")
    for way, (picked, steps) in picks.items():
        behind, margin = shortfall(curves, picked)
        row(
            *(way, "{:.0f}, {:.0f}".format(*times[way])),
            "{:.2f}, {:.2f}".format(*np.divide(times["grid"], times[way])),
            *(steps, picked, f"{model.sign * curves[picked][-1].value:.4f}"),
            f"{behind:.4f}, {'beyond' if behind > margin else 'within'} noise of {margin:.4f}",
        )

    def last_bits(run):
        state = run.checkpoint(model.steps).state
        return {name: array.tobytes() for name, array in state.weights.items()}

    equal = sum(last_bits(raced[setting]) == last_bits(full[setting]) for setting in finished)
    print(f"{equal} of the race's {len(finished)} finished runs have the full grid's bits")
    replayed = replay_race(curves)
    assert replayed == (winner, picks["race"][1] * EVALUATIONS // model.steps), replayed


def report_misses(curves):
    from racing import row

    chance = random.Random(0)  # it also shuffles each, which is the order of Optuna's trials
    sub_grids = [chance.sample(SETTINGS, chance.randint(9, 15)) for _ in range(SUB_GRIDS)]
    row("rule", "picks a worse setting", "one beyond noise", "share of steps")
    for name, rule in {
        "race": replay_race,
        "halving": replay_halving,
        "optuna": replay_optuna,
    }.items():
        outcomes = []
        for settings in sub_grids:
            part = {setting: curves[setting] for setting in settings}
            picked, spent = rule(part)
            behind, margin = shortfall(part, picked)
            outcomes.append((behind > 0, behind > margin, spent / (EVALUATIONS * len(part))))
        row(name, *(f"{share:.1%}" for share in np.mean(outcomes, axis=0)))


def measure(name):
    times = {}
    for way in ("race", "grid", "optuna"):
        os.environ["TUNEBOOK_CACHE"] = str(Path(f"cache of {way}").resolve())
        times[way] = wall_and_cpu_seconds(__file__, "--contend", name, way)
        print(way, "took {:.0f} s, and {:.0f} s of CPU".format(*times[way]), flush=True)
    model, full = MODELS[name], read_runs("grid")
    curves = {setting: best_so_far(model, full[setting]) for setting in SETTINGS}
    report_times(model, curves, times)
    report_misses(curves)


def classifier():
    from huggingface_hub import snapshot_download

    # The timed commands are offline.
    snapshot_download(BERT, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    measure("classifier")


def little_flux():
    shutil.copytree(DATA / "mascot", "foxes")
    Path("held out").mkdir()
    for file in list(Path("foxes").iterdir()):
        if file.stem in HELD_OUT_FOXES:
            file.rename("held out" / Path(file.name))
    measure("little_flux")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--contend"]:
        contend(*sys.argv[2:])
    else:
        from racing import main

        os.environ["OMP_NUM_THREADS"] = "1"
        main(classifier, little_flux)
