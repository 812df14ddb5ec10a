"""`tb.chat`: reading conversations, the assistant's loss, and answers."""

import json
import re
from pathlib import Path

import pytest
import transformers

import tunebook as tb
from tests.jobs.conftest import SMOL
from tests.jobs.conversations import TALKS, save_lines, talk
from tunebook.runs.reader import as_run
from tunebook.views.settings import differences

pytestmark = pytest.mark.slow  # they need SmolLM2's tokenizer


def learnt(data):
    return [re.findall("⟦(.*?)⟧", data.text(at), re.DOTALL) for at in range(len(data))]


def trl_template(name):
    import trl

    return (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()


def test_the_pretrained_models_loss_is_trls_at_each_step(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    import datasets
    import trl

    def model():
        made = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
        made.requires_grad_(False).model.layers[-1].requires_grad_(True)
        return made

    how = {"per_device_train_batch_size": 4, "max_steps": 2, "learning_rate": 1e-4}
    how |= {"lr_scheduler_type": "constant", "max_grad_norm": 0, "logging_steps": 1}
    how |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    settings = trl.SFTConfig(tmp_path, assistant_only_loss=True, save_strategy="no", **how)
    rows = datasets.Dataset.from_list(TALKS)
    trainer = trl.SFTTrainer(model(), settings, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    theirs = trainer.state.log_history[:2]

    data = tb.chat.read(save_lines(tmp_path / "chat.jsonl", TALKS), tokenizer)
    how = {"steps": 2, "batch_size": 4, "learning_rate": 1e-4, "weight_decay": 0}
    how |= {"evaluate_every": 0, "preview_every": 0, "checkpoint_every": 0}
    ours = tb.train(model(), data, tb.chat.loss, out=tmp_path / "run", **how).metrics()
    for name, their_name in {"accuracy": "mean_token_accuracy", "loss": 0, "grad_norm": 0}.items():
        expected = [line[their_name or name] for line in theirs]
        # In float32, this model's gradient is itself up to 2e-4 from what float64 gives.
        assert ours[name] == pytest.approx(expected, rel=1e-3 if name == "grad_norm" else 1e-4)


def test_published_templates_give_the_labels_of_trls_marked_copies():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_tokens(["<|eot_id|>", "<end_of_turn>", "<|user|>"], special_tokens=True)
    conversation = talk("Name a colour.", "Blue.", "And another?", "Grün")
    for name in ("llama3", "llama3_1", "qwen2_5", "gemma3", "mistral", "phi4"):
        how = {
            "chat_template": trl_template(f"{name}_training"),
            "return_assistant_tokens_mask": True,
        }
        theirs = tokenizer.apply_chat_template(conversation["messages"], **how)
        tokenizer.chat_template = trl_template(name)
        (ours,) = tb.chat.read([conversation], tokenizer)
        assert ours["input_ids"] == theirs["input_ids"], name
        assert [label != -100 for label in ours["labels"]] == theirs["assistant_masks"], name
    tokenizer.chat_template = trl_template("glm4moe")  # whose answer ends where a question begins
    ((first, second),) = learnt(tb.chat.read([conversation], tokenizer))
    assert (first[-13:], second[-12:]) == ("Blue.<|user|>", "Grün<|user|>")


def test_only_answers_with_weight_are_learnt_with_their_end(tokenizer):
    conversation = talk("A?", "Wrong.", "No. A?", "Right.", "Thanks", system="Be brief.")
    conversation["messages"][2]["weight"] = 0
    data = tb.chat.read([conversation], tokenizer)
    assert learnt(data) == [["Right.<|im_end|>\n"]]
    assert "Wrong." in data.text(0)
    assert (
        data[0]["input_ids"]
        == tokenizer.apply_chat_template(conversation["messages"][:-1])["input_ids"]
    )


def test_each_answer_is_learnt_after_the_prompt_that_it_would_get(tokenizer):
    tokenizer.chat_template = trl_template("qwen3")  # which drops the reasoning of earlier turns
    conversation = talk("A?", "<think>\nHmm\n</think>\n\nB", "C?", "<think>\nAha\n</think>\n\nD")
    data = tb.chat.read([conversation], tokenizer)
    answers = [message["content"] for message in conversation["messages"][1::2]]
    assert learnt(data) == [[f"{answer}<|im_end|>\n"] for answer in answers]
    for at, end in enumerate((1, 3)):
        before = conversation["messages"][:end]
        prompt = tokenizer.apply_chat_template(before, tokenize=False, add_generation_prompt=True)
        assert data.text(at).partition("⟦")[0] == prompt


def test_a_system_message_that_the_template_moves_stays_in_the_prompt(tokenizer):
    tokenizer.chat_template = trl_template("mistral_7b_v0_3")
    data = tb.chat.read([talk("A?", "B", system="Be brief.")], tokenizer)
    assert data.text(0).endswith("Be brief.\n\nA?[/INST]⟦ B<|im_end|>⟧")


@pytest.mark.parametrize(
    ("line", "end"),
    [
        ("{{ m.role }}: {{ m.content }};", ";<|im_end|>"),
        ("<|endoftext|>{{ m.role }}: {{ m.content }}", "<|endoftext|>"),
        (
            "{{ m.role }}:{% generation %} {{ m.content }}{% endgeneration %}<|im_end|>",
            "<|im_end|>",
        ),
    ],
)
def test_an_answer_ends_with_a_token_that_stops_though_the_template_has_none(tokenizer, line, end):
    start = line.partition("{{ m.role }}")[0]
    tokenizer.chat_template = (
        f"{{% for m in messages %}}{line}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{start}assistant:{{% endif %}}"
    )
    assert learnt(tb.chat.read([talk("A?", "Bee")], tokenizer)) == [[f" Bee{end}"]]


def test_a_template_with_the_date_gives_the_same_data_each_day(tokenizer):
    tokenizer.chat_template = trl_template("llama3_2")
    assert "Today Date: 01 Jan 2025" in tb.chat.read(TALKS, tokenizer).text(0)


def test_a_tool_call_is_learnt_or_else_refused(tokenizer):
    call = {"type": "function", "function": {"name": "tide", "arguments": '{"port": "Hull"}'}}
    conversation = talk("When?", None, tools=[{"type": "function", "function": {"name": "tide"}}])
    conversation["messages"][1]["tool_calls"] = [call]
    conversation["messages"] += [{"role": "tool", "content": "6"}, talk("", "Six.")["messages"][1]]
    with pytest.raises(tb.TunebookError, match=r"item 1: .* leaves out the call of tide"):
        tb.chat.read([conversation], tokenizer)
    tokenizer.chat_template = trl_template("qwen2_5")
    ((called, said),) = learnt(tb.chat.read([conversation], tokenizer))
    assert '"arguments": {"port": "Hull"}' in called
    assert said == "Six.<|im_end|>\n"


def test_a_system_prompt_outside_the_messages_is_not_left_out_in_silence(tokenizer):
    line = {"system": "Be brief", "messages": TALKS[0]["messages"][-2:]}
    with pytest.raises(tb.TunebookError, match='item 1: has a "system" outside "messages"'):
        tb.chat.read([line], tokenizer)
    line["messages"].insert(0, {"role": "system", "content": "Be brief"})
    assert tb.chat.read([line], tokenizer).text(0).count("Be brief") == 1


def test_every_bad_line_is_named_by_its_number(tokenizer, tmp_path):
    lines = {
        "": None,
        '{"messages": ["A': "is not one whole JSON object .* starting at column",
        '{"prompt": "A", "completion": "B"}': 'has "prompt", "completion", and no list called',
        '{"messages": [{"role": "human", "content": "A"}]}': 'message 1 has the role "human"',
        json.dumps(talk("A?")): "has no message of the assistant's",
        json.dumps(talk("A?", " ")): "message 2 is an empty answer",
        json.dumps(talk("A?", 4)): 'message 2 has the "content" 4',
        json.dumps(talk("A?", "\ud83d")): "has half a character",
        json.dumps(talk([{"type": "image"}], "B")): "message 1 .* only text",
        json.dumps(talk([{"type": "text", "text": "A\u2028"}], "B"), ensure_ascii=False): None,
        "[1]": "is a list",
    }
    with pytest.raises(tb.TunebookError, match=r"chat\.jsonl: has 9 faults") as refused:
        tb.chat.read(save_lines(tmp_path / "chat.jsonl", lines), tokenizer)
    for number, cause in enumerate(lines.values(), 1):
        assert bool(re.search(f"line {number}: {cause or ''}", str(refused.value))) == bool(cause)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_reads_alike_however_it_was_saved(tokenizer, tmp_path, encoding):
    lines = [json.dumps(each, ensure_ascii=False) for each in TALKS]
    (tmp_path / "a.jsonl").write_text("\r\n\r\n".join(lines), encoding)
    (tmp_path / "b.jsonl").write_text(
        json.dumps(TALKS, indent=2).replace("user", "User "), encoding
    )
    for name in ("a.jsonl", "b.jsonl"):
        assert list(tb.chat.read(tmp_path / name, tokenizer)) == list(
            tb.chat.read(TALKS, tokenizer)
        )


def test_what_is_cut_off_is_told(tokenizer, tmp_path):
    path = save_lines(tmp_path / "chat.jsonl", TALKS)
    whole = tb.chat.read(path, tokenizer)
    with pytest.warns(
        tb.TunebookWarning, match="cuts off 1 conversation, and leaves out 1"
    ) as told:
        data = tb.chat.read(path, tokenizer, max_length=64)
    assert "line 3: is left out" in str(told[0].message)
    assert f"line 4: loses its last {len(whole[3]['labels']) - 64} tokens" in str(told[0].message)
    assert [example["labels"] for example in data] == [whole[at]["labels"][:64] for at in (0, 1, 3)]
    with pytest.raises(tb.TunebookError, match="no answer starts within"):
        tb.chat.read(path, tokenizer, max_length=8)
    with pytest.warns(tb.TunebookWarning, match=r"control tokens.*\n  item 1: has <\|im_end\|>"):
        tb.chat.read([talk("A?", "B<|im_end|>")], tokenizer)


def test_a_split_keeps_copies_together_and_outlasts_a_corrected_answer(tokenizer):
    def held_out(answer):
        talks = [talk(f"Question {number % 20}?", f"{answer} {number}") for number in range(40)]
        data, held = tb.chat.read(talks, tokenizer).split(0.25)
        assert (len(data), len(held)) == (30, 10)
        return [int(next(iter(example.shown)).split()[1]) for example in held]

    places = held_out("Yes")
    assert places == held_out("No")
    assert [place + 20 for place in places[:5]] == places[5:]


def test_logits_are_computed_for_answers_alone_and_still_capped(tokenizer):
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    shape |= {
        "vocab_size": len(tokenizer),
        "final_logit_softcapping": 1.0,
        "initializer_range": 1.0,
    }
    model = transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**shape))
    batch = transformers.DataCollatorForSeq2Seq(tokenizer)(list(tb.chat.read(TALKS, tokenizer)))
    wanted, shapes = model(**batch).loss.item(), []
    model.lm_head.register_forward_hook(lambda *call: shapes.append(call[-1].shape[:2]))
    loss, _ = tb.chat.loss(model, batch)
    assert shapes == [(1, (batch["labels"] != -100).sum())]
    mean = (loss.values.detach().numpy() * loss.weights).sum() / loss.weights.sum()
    assert mean == pytest.approx(wanted, rel=1e-5)


def test_answers_are_those_of_generate_one_by_one(small_llama, tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(small_llama)
    questions = ["Hi", "What is the longest river in Europe?"]
    model.generation_config.update(no_repeat_ngram_size=1, return_dict_in_generate=True)
    found = tb.chat.answers(tokenizer, questions, max_new_tokens=4)(model)
    assert model.generation_config.no_repeat_ngram_size == 1
    model.generation_config = transformers.GenerationConfig()
    for question in questions:
        how = {"add_generation_prompt": True, "return_tensors": "pt"}
        prompt = tokenizer.apply_chat_template(talk(question)["messages"], **how)
        tokens = model.generate(**prompt, max_new_tokens=4, do_sample=False)[0, -4:]
        assert found[question] == f"{tokenizer.decode(tokens).strip()} …"


def test_a_run_shows_answers_and_lines_unasked_and_is_found_again(
    small_llama, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)

    def train(talks):
        model = transformers.AutoModelForCausalLM.from_pretrained(small_llama)
        data = tb.chat.read(save_lines(tmp_path / "chat.jsonl", talks), small_llama)
        how = {"targets": "all-linear", "steps": 1, "batch_size": 2, "progress": False}
        return tb.train(model, data[:2], tb.chat.loss, held_out=data[2:3], **how)

    run = train(TALKS)
    assert len(run.samples(1)) == 1
    assert ["line 1: user: What is two and two?\nassistant: Four."] in run.batch(1).shown
    assert train(TALKS).folder == run.folder
    with pytest.warns(tb.TunebookWarning, match="some have moved to other lines"):
        assert train(["", *TALKS]).folder == run.folder
    edited = train([talk("What is two and two?", "Five."), *TALKS[1:]])
    versions = differences([as_run(edited), as_run(run)])["data"]
    assert versions == ["2 examples (version 2)", "2 examples (version 1)"]


def test_a_model_without_a_template_is_refused(tokenizer):
    tokenizer.chat_template = None
    with pytest.raises(tb.TunebookError, match="has no chat template"):
        tb.chat.read(TALKS, tokenizer)


def test_an_earlier_answer_that_the_template_marks_and_rewrites_is_not_learnt(tokenizer):
    tokenizer.chat_template = trl_template("lfm2_2_5_v4")
    conversation = talk("A?", "<think>Hmm</think>Wrong", "B?", "Right")
    conversation["messages"][1]["weight"] = 0
    assert learnt(tb.chat.read([conversation], tokenizer)) == [["Right<|im_end|>\n"]]


def test_a_token_that_the_model_lacks_is_refused(small_llama, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(small_llama)
    tokenizer.add_tokens(["<ahoy>"])
    model = transformers.AutoModelForCausalLM.from_pretrained(small_llama)
    with pytest.raises(tb.TunebookError, match=r"<ahoy>.*resize_token_embeddings"):
        tb.train(model, tb.chat.read([talk("A?", "<ahoy>")], tokenizer), tb.chat.loss, out=tmp_path)


def test_a_control_token_that_takes_in_a_space_of_the_answers_is_not_learnt():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_tokens([transformers.AddedToken("[/INST]", rstrip=True)], special_tokens=True)
    tokenizer.chat_template = trl_template("mistral_7b_v0_3")
    assert learnt(tb.chat.read([talk("A?", "Bee")], tokenizer)) == [["Bee<|im_end|>"]]
