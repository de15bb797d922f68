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


def part(text, **more):
    return {"type": "text", "text": text, **more}


def detail(begin, end, train):
    return {"begin_offset": begin, "end_offset": end, "train": train}


def two(first, second, question=None):
    questions = [user(text) | (question or {}) for text in ("Q1", "Q2")]
    return {"messages": [questions[0], answer("A1", **first), questions[1], answer("A2", **second)]}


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


def columns_of(rows):
    return {key: [row.get(key) for row in rows] for row in rows for key in row}


def tokenised(*rows, name=SMOL, tokenizer=None, chat_template=None, **options):
    """The text and the trained runs of each sequence. A template is a source, or a name in TRL."""
    tokenizer = tokenizer or load(name)
    if chat_template and "{{" not in chat_template:
        chat_template = template(chat_template)
    found = ap.tokenize(columns_of(rows), tokenizer, chat_template=chat_template, **options)
    return decoded(tokenizer, found)


def decoded(tokenizer, columns):
    """The text and the trained runs of each sequence. Without a mask, every token is trained."""
    ones = [[1] * len(ids) for ids in columns["input_ids"]]
    masks = columns.get("assistant_masks") or columns.get("completion_mask") or ones
    return [
        (tokenizer.decode(ids), trained_runs(tokenizer, ids, mask))
        for ids, mask in zip(columns["input_ids"], masks, strict=True)
    ]


def rendered(messages, name="qwen2_5", **more):
    text = load(SMOL).apply_chat_template(
        messages, chat_template=template(name), tokenize=False, **more
    )
    return text.rstrip()
