"""`tb.caption`: captions from a vision-language model, each saved as soon as it is written."""

import re
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal

from PIL import Image

from tunebook import hub
from tunebook.data import edits, folders, history, similarity
from tunebook.data import words as triggers
from tunebook.data.captions import clean, refuse_hiding
from tunebook.data.data_file import DataFile
from tunebook.data.folders import listed_problems
from tunebook.data.history import Change
from tunebook.data.scan import VIDEO, Dataset, decode, scan
from tunebook.diffusion.embeddings import name_of
from tunebook.errors import TunebookError, counted, require, tell, warn
from tunebook.launch.sampling_process import call, unload
from tunebook.training.task import Track

INSTRUCTION = "Write a one-sentence caption for this picture."
ON_A_CPU, ON_A_GPU = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM-Instruct"
_GPU_BYTES = 7e9  # that must be free for the larger one
_FRAMES = "These are frames of one video, in order. "
_MOMENTS, _SIDE, _MOST_TOKENS = (0.15, 0.5, 0.85), 768, 160
_REST = 20  # times as long as a slow save took
# Which captions are written again: those that a model wrote by another method, or a person's too.
Replaced = Literal["none", "the model's", "all"]
_FILES = ("*.json", "*.jinja", "model*.safetensors", "*.model", "merges.txt")
_NEEDED = [["config.json"], ["*processor_config.json"], ["tokenizer*.json"], ["model*.safetensors"]]
# A caption should say what a prompt would, and these words are in no prompt.
_PREAMBLE = re.compile(
    r"^(in )?(this|the) (image|picture|photo|video),? "
    r"((we|i|you) can see|shows|depicts|features|there (is|are))\s+",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Method:
    """How captions are made. What is None is the default, on whatever machine."""

    trigger: str | None = None
    instruction: str | None = None
    model: str | None = None


def caption(
    folder: Path,
    method: Method,
    replaced: Replaced,
    track: Track,
    *,
    by_hand: bool = False,
    keep_edits: bool = False,
) -> dict[str, str]:
    """Captions the files that have no caption, and returns the new ones. `by_hand` says that a
    button asks for this, and not code, which may be run again at any time."""
    listing = scan(folder, VIDEO)
    # Captions may be among what cannot be read.
    if blocking := [problem for problem in listing.problems if problem.blocks_training]:
        raise TunebookError(listed_problems("mend these before captioning:", blocking))
    roles = listing.with_roles
    names = [name for name in listing.included if name in roles]
    wanted = {name for name in names if _is_wanted(listing, name, method, replaced)}
    if not by_hand and replaced != "all":
        history.upgrade(folder)
        wanted -= _edited(listing, wanted, keep_edits)
    if not wanted:
        is_whole = listing.captions.keys() >= set(names)
        state = "every file has its caption" if is_whole else "the captions stay as you left them"
        cure = "" if replaced == "all" else "; `overwrite` replaces them"
        tell(f"{folder}: {state}{cure}")
        return {}
    refuse_hiding(folder, wanted - listing.captions.keys())
    require("torch", "Captioning", "torch", "transformers")
    edits.refuse_read_only(folder)
    findings = decode(listing, wanted)
    if findings.problems:
        warn(listed_problems("captioning goes on despite these problems:", findings.problems))

    model, instruction = _locate(method.model), method.instruction or INSTRUCTION
    with ExitStack() as cleanup:
        cleanup.callback(unload)  # training needs the memory
        apply = cleanup.enter_context(edits.editing(folder, history.MODEL_CAPTIONS, by_hand))
        cleanup.callback((saver := _Saver(listing, method, apply)).save)
        for file in track(list(findings.included.values()), "Captioning"):
            # A kohya folder's name stood in for the caption, and must not be lost.
            role = roles[file.path]
            trigger = (None if role.is_class else method.trigger) or role.label
            if text := _text(model, file, instruction, trigger):
                saver.add(file, text)
            else:
                warn(f"{file.file}: the model wrote nothing; try another instruction")
    if listing.captions:
        old = len(saver.saved.keys() & listing.captions.keys())
        new, kept = len(saver.saved) - old, len(names) - len(wanted)
        tell(f"{folder}: {counted(new, 'caption')} written, {old:,} replaced and {kept:,} kept")
    return saver.saved


class _Saver:
    """Saves each caption at once, unless a large metadata file makes saving slow."""

    def __init__(
        self, listing: Dataset, method: Method, apply: Callable[[Sequence[Change]], None]
    ) -> None:
        self._listing, self._method, self._apply = listing, method, apply
        self.saved: dict[str, str] = {}
        self._waiting: list[tuple[str, str, list[Change]]] = []
        self._places, self._due = set[object](), 0.0

    def add(self, file: DataFile, text: str) -> None:
        changes = history.caption_changes(self._listing, {file.path: text})
        if self._places & (places := {(change.file, change.key) for change in changes}):
            return  # it shares its caption with a file of the same name
        self._places |= places
        earlier = self._listing.marks.model_written.get(file.path)
        signed = folders.signature(text, *vars(self._method).values())
        # The mark comes first, or after a kill the caption would pass for a person's.
        mark = history.mark_change(file.file, "model_written", earlier, signed)
        self._waiting.append((file.path, text, [mark, *changes]))
        if time.monotonic() >= self._due:
            self.save()

    def save(self) -> None:
        began, groups, self._waiting = time.monotonic(), [self._waiting], []
        while groups:
            some = groups.pop()
            try:
                self._apply([change for *_, changes in some for change in changes])
                self.saved |= {name: text for name, text, _ in some}
            except edits.ChangedError as error:
                groups += [[entry] for entry in some[::-1]] if some[1:] else []
                if not some[1:]:
                    warn(str(error))
        took = time.monotonic() - began
        self._due = began + _REST * took if took > 0.2 else 0


def _is_wanted(listing: Dataset, name: str, method: Method, replaced: Replaced) -> bool:
    if not (text := listing.captions.get(name)):
        return True
    if replaced == "none" or not listing.marks.is_model_written(name, text):
        return replaced == "all"
    return listing.marks.model_written[name] != folders.signature(text, *vars(method).values())


def _edited(listing: Dataset, names: set[str], with_removed: bool) -> set[str]:
    """Returns those of these files whose caption was last changed by hand, and `with_removed`,
    those that once had one."""
    authors, found = cache(history.authors), set()
    for name in names:
        file = listing.files[name].file
        places = [(home.file, home.key) for home in listing.homes.get(name, [])]
        places += [(file.with_name(f"{stem}.txt"), "") for stem in (file.stem, file.name)]
        known = {authors(home.parent).get(history.entry(home, key)) for home, key in places}
        if listing.captions.get(name):
            if "hand" in known:
                found.add(name)
        elif with_removed and any(known):
            found.add(name)
    return found


def _locate(model: str | None) -> Path:
    model = name_of(model or call(_default_model))
    folder, _ = hub.fetch(model, None, _FILES, hub.has_one_of_each(_NEEDED))
    if not hub.has_one_of_each(_NEEDED)(folder):
        raise TunebookError(
            f"{model}: is no vision-language model with a processor and safetensors weights; "
            f"give one such as {ON_A_CPU}"
        )
    return folder


def _text(model: Path, file: DataFile, instruction: str, trigger: str | None) -> str:
    pictures = similarity.read_stills(file, _SIDE, _MOMENTS)
    answer = call(_describe, model, pictures, _FRAMES * (len(pictures) > 1) + instruction)
    text = _PREAMBLE.sub("", " ".join(clean(answer).split()))
    if text and trigger and not triggers.has_trigger(text, trigger):
        text = re.sub(r"^(An?|The) ", lambda found: found[0].lower(), text)
        return triggers.with_trigger(text, trigger)
    return text


def _default_model() -> str:
    import torch

    if torch.cuda.is_available():
        return ON_A_GPU if torch.cuda.mem_get_info()[0] > _GPU_BYTES else ON_A_CPU
    has_room = torch.backends.mps.is_available() and torch.mps.recommended_max_memory() > _GPU_BYTES
    return ON_A_GPU if has_room else ON_A_CPU


def _describe(folder: Path, pictures: Sequence[Image.Image], instruction: str) -> str:
    model, processor = _load(folder)
    content = [*({"type": "image"} for _ in pictures), {"type": "text", "text": instruction}]
    question = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(question, add_generation_prompt=True)
    given = processor(text=text, images=pictures, return_tensors="pt").to(model.device, model.dtype)
    with hub.quiet():
        output = model.generate(**given, max_new_tokens=_MOST_TOKENS, do_sample=False)
    tokens = output[0, given.input_ids.shape[1] :]
    answer: str = processor.decode(tokens, skip_special_tokens=True)
    is_cut = len(tokens) == _MOST_TOKENS and "." in answer
    return answer[: answer.rindex(".") + 1] if is_cut else answer


@lru_cache(1)
def _load(folder: Path) -> tuple[Any, Any]:
    import torch
    import transformers

    from tunebook.backends.torch.device import choose_device, choose_precision

    device = choose_device("auto")
    dtype = getattr(torch, choose_precision("auto", device))
    with hub.quiet():
        model = hub.load_whole(transformers.AutoModelForImageTextToText, folder, dtype=dtype)
        processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    # SmolVLM would cut a picture into 17 tiles, which a caption does not need.
    if hasattr(processor.image_processor, "do_image_splitting"):
        processor.image_processor.do_image_splitting = False
    return model.to(device), processor
