"""Real tokenizers, TRL's templates, and short ways to write chats."""

import functools
import importlib.util
import json
from pathlib import Path

import arrowpack as ap
from tests.helpers import need

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
ROBERTA, T5, BERT = "FacebookAI/roberta-base", "google-t5/t5-small", "google-bert/bert-base-uncased"
_TRL = importlib.util.find_spec("trl")
TEMPLATES = sorted(Path(_TRL.origin).parent.glob("chat_templates/*.jinja")) if _TRL else []


@functools.cache
def load(name):
    return need("transformers").AutoTokenizer.from_pretrained(name)


def template(name):
    need("trl")
    [path] = [path for path in TEMPLATES if path.stem == name]
    return path.read_text(encoding="utf-8")


def user(text):
    return {"role": "user", "content": text}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(name, arguments, **more):
    made = {
        "type": "function",
        "id": "call00001",
        "function": {"name": name, "arguments": arguments},
    }
    return {"role": "assistant", "tool_calls": [made], **more}


def result(text, name="lamp"):
    return {"role": "tool", "content": text, "name": name, "tool_call_id": "call00001"}


def tool(name, **properties):
    described = {key: {"type": value, "description": "Any."} for key, value in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(properties)}
    function = {"name": name, "description": "A device.", "parameters": parameters}
    return {"type": "function", "function": function}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def trained_runs(tokenizer, ids, mask):
    """The text of each run of trained tokens."""
    runs, before = [], 0
    for token, is_trained in zip(ids, mask, strict=True):
        if is_trained:
            runs += [] if before else [[]]
            runs[-1].append(token)
        before = is_trained
    return [tokenizer.decode(run) for run in runs]


END = "<|im_end|>"
CHAT = [user("Q1"), answer("A1"), user("Q2"), answer("A2")]


def tokenised(*rows, name=SMOL, chat_template=None, **options):
    """The text and the trained runs of each sequence."""
    tokenizer = load(name)
    columns = {key: [row.get(key) for row in rows] for row in rows for key in row}
    source = chat_template and (chat_template if "{{" in chat_template else template(chat_template))
    found = ap.tokenize(columns, tokenizer, chat_template=source, **options)
    masks = found.get("assistant_masks") or found["completion_mask"]
    return [
        (tokenizer.decode(ids), trained_runs(tokenizer, ids, mask))
        for ids, mask in zip(found["input_ids"], masks, strict=True)
    ]


def rendered(messages, name="qwen2_5", **more):
    text = load(SMOL).apply_chat_template(
        messages, chat_template=template(name), tokenize=False, **more
    )
    return text.rstrip()
