import json


def talk(*texts, system=None, **more):
    """A conversation in which the user and the assistant say these in turn."""
    messages = [{"role": "system", "content": system}] if system else []
    messages += [
        {"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)
    ]
    return {"messages": messages, **more}


TALKS = [
    talk("What is two and two?", "Four."),
    talk("Name a colour.", "Blue, like the sea.", "And another?", "Grün 🟢", system="Be brief."),
    talk("Say nothing much. " * 12, "Very well."),
    talk("Count.", "One, two, three, four, five, six, seven, eight, nine, ten. " * 3),
]


def save_lines(path, lines):
    texts = (line if isinstance(line, str) else json.dumps(line) for line in lines)
    path.write_text("".join(f"{text}\n" for text in texts))
    return path
