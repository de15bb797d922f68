"""Rendering with a chat template, in the form of message that the template can read.

Templates differ in whether content is a string or a list of parts, and whether a tool call's
arguments are an object or JSON text. Small probe chats find out which.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

from arrowpack.errors import Arg, BadRowError
from arrowpack.text.chat.messages import REASONING_KEYS, Chat, Message, reasoning_keys, texts_of
from arrowpack.text.sentinels import MARK_END, MARK_START, wrapped

Tools = list[dict[str, Any]] | None

PROBE_TOOLS: list[dict[str, Any]] = [
    {
        "type": "function",
        "function": {
            "name": "probe_tool",
            "description": "A tool.",
            "parameters": {
                "type": "object",
                "properties": {"key": {"type": "string", "description": "A key."}},
                "required": ["key"],
            },
        },
    }
]
ANOTHER_TEMPLATE = "pass another template with ", Arg("chat_template", ...), "."
ROLES = "system", "user", "assistant", "tool"
_RESERVED = {"messages", "tools", "add_generation_prompt", "raise_exception"}
_GENERATION = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")


def probe(role: str, number: int, calls: int = 0) -> Message:
    """A message whose only data is marked with `number`."""
    text = wrapped("x", number)
    if role == "tool":
        return {"role": role, "content": text, "name": "probe_tool", "tool_call_id": "probe0000"}
    if not calls:
        return {"role": role, "content": text}
    function = {"name": "probe_tool", "arguments": {"key": text}}
    made = [{"type": "function", "id": f"probe000{n}", "function": function} for n in range(calls)]
    return {"role": role, "tool_calls": made}


@lru_cache(16)
def variables_of(source: str) -> frozenset[str]:
    """The names that a template may take from its caller, beside the usual ones."""
    from jinja2 import Environment, TemplateError, meta

    with suppress(TemplateError):  # rendering will report it
        environment = Environment(extensions=["jinja2.ext.loopcontrols"])
        tree = environment.parse(_GENERATION.sub(_as_sentinel, source))
        return frozenset(meta.find_undeclared_variables(tree) - _RESERVED)
    return frozenset()


def _fixed_clock(date: str) -> str:
    """A macro in the place of transformers' `strftime_now`. Templates can't be given functions."""
    day = datetime.fromisoformat(date)
    texts = {f"%{code}": day.strftime(f"%{code}") for code in "aAbBcdDeFHIjmMpRSTUwWxXyYzZ"}
    texts |= {f"%-{code}": str(int(texts[f"%{code}"])) for code in "dHIjmMS"}
    return (
        "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
        f"{{% for code, text in {json.dumps(list(texts.items()))} if code in format %}}"
        "{% set date.text = date.text.replace(code, text) %}{% endfor %}"
        "{{ date.text }}{% endmacro %}\n"
    )


class Template:
    def __init__(
        self, tokenizer: Any, source: str, arguments: Mapping[str, Any], date: str
    ) -> None:
        if "strftime_now" in variables_of(source):
            source = _fixed_clock(date) + source
        self._tokenizer, self._source, self._arguments = tokenizer, source, arguments
        self._with_marks = _GENERATION.sub(_as_sentinel, source)
        self._reads_parts: dict[str, bool] = {}
        self._knows_role = dict.fromkeys(ROLES, True)

    def render(
        self,
        chats: list[list[Message]],
        tools: Tools,
        prompt: bool = False,
        marks: bool = False,
        columns: Mapping[str, Any] = {},
    ) -> list[str]:
        """`prompt` adds the generation prompt. With `marks`, generation marks write sentinels."""
        try:
            texts: list[str] = self._tokenizer.apply_chat_template(
                chats,
                tools=tools,
                chat_template=self._with_marks if marks else self._source,
                add_generation_prompt=prompt,
                tokenize=False,
                **{**self._arguments, **columns},
            )
        except Exception as error:  # a template may raise anything
            raise BadRowError(
                f"The chat template fails: {str(error).rstrip('.')}. Fix the row, or ",
                *ANOTHER_TEMPLATE,
            ) from None
        return texts

    def text(self, chat: Chat, marks: bool = False) -> str:
        tools = chat.tools
        if tools and not all("function" in tool for tool in tools) and not self._takes_bare_tools:
            tools = [tool if "function" in tool else _as_function(tool) for tool in tools]
        return self.render([self.adapted(chat.messages)], tools, False, marks, chat.columns)[0]

    def try_text(self, chat: Chat, marks: bool = False) -> str:
        """If the template refuses the chat, the text is empty."""
        with suppress(BadRowError):
            return self.text(chat, marks)
        return ""

    def try_render(self, chat: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        """`try_text` for a probe chat."""
        return self._try(self.adapted(chat), tools, prompt)

    def _try(self, chat: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        with suppress(BadRowError):
            return self.render([chat], tools, prompt)[0]
        return ""

    def knows_role(self, role: str) -> bool:
        """Whether it treats this role in another way than a made-up one."""
        if role not in self._knows_role:
            renders = [
                [
                    self.try_render([*before, probe(name, 2), probe("user", 3)]).lower()
                    for name in ("zzrole", role)
                ]
                for before in ([], [probe("user", 0)], [probe("user", 0), probe("assistant", 1)])
            ]
            self._knows_role[role] = any(
                made_up.replace("zzrole", role.lower()) != real for made_up, real in renders
            )
        return self._knows_role[role]

    def reads(self, key: str) -> bool:
        """Whether its source takes this key from some object."""
        name = re.escape(key)
        return bool(re.search(rf"""[\w\])]\.{name}\b|(\[|get\()["']{name}["']""", self._source))

    @cached_property
    def has_marks(self) -> bool:
        chat = [probe("user", 0), probe("assistant", 1)]
        return MARK_START in self.try_text(Chat(chat), marks=True)

    @cached_property
    def reads_tools(self) -> bool:
        return "probe_tool" in self.try_render([probe("user", 0)], PROBE_TOOLS)

    @cached_property
    def _takes_bare_tools(self) -> bool:
        return "probe_tool" in self.try_render([probe("user", 0)], [PROBE_TOOLS[0]["function"]])

    @cached_property
    def _reasoning_keys(self) -> list[str]:
        """Those under which it finds the reasoning of a last turn."""
        text, answer = wrapped("x", 2), probe("assistant", 1)
        chats = {key: [probe("user", 0), answer | {key: text}] for key in REASONING_KEYS}
        return [
            key for key in chats if text in self._try(list(map(self._with_content, chats[key])))
        ]

    def adapted(self, chat: list[Message]) -> list[Message]:
        """Convert the parts of the messages that the template can't read as they are."""
        return list(map(self._adapted, chat))

    def _adapted(self, turn: Message) -> Message:
        keys = reasoning_keys(turn)
        if keys and self._reasoning_keys and not {*keys} & {*self._reasoning_keys}:
            turn = turn | {self._reasoning_keys[0]: turn[keys[0]]}
        return self._with_content(
            _with_calls(turn, *self._call_form) if "tool_calls" in turn else turn
        )

    def _with_content(self, message: Message) -> Message:
        content = message.get("content")
        if isinstance(content, list) and not self._takes_parts(message["role"]):
            return {**message, "content": "".join(texts_of(message))}
        if content is None and "tool_calls" not in message:
            return self._with_content({**message, "content": ""})
        return _as_parts(message) if isinstance(content, str) and self._needs_parts else message

    @cached_property
    def _needs_parts(self) -> bool:
        chat = [probe("user", 0), probe("assistant", 1)]
        as_text, as_parts = self._try(chat), self._try(list(map(_as_parts, chat)))
        return wrapped("x", 0) not in as_text and wrapped("x", 0) in as_parts

    def _takes_parts(self, role: str) -> bool:
        if role not in self._reads_parts:
            before = {
                "assistant": [probe("user", 1)],
                "tool": self.adapted([probe("user", 1), probe("assistant", 2, calls=1)]),
            }.get(role, [])
            after = [probe("user", 1)] * (role == "system")
            as_text, as_parts = (
                self._try([*before, message, *after])
                for message in (probe(role, 0), _as_parts(probe(role, 0)))
            )
            self._reads_parts[role] = self._needs_parts or as_text == as_parts != ""
        return self._reads_parts[role]

    @cached_property
    def _call_form(self) -> tuple[bool, bool]:
        """Whether arguments must be JSON text, and whether a turn of only calls needs content."""
        for form in ((False, False), (False, True), (True, False), (True, True)):
            chat = [probe("user", 0), _with_calls(probe("assistant", 1, calls=1), *form)]
            text = self._try(list(map(self._with_content, chat)))
            # A template that prints the arguments as they are would show a Python dict.
            if wrapped("x", 1) in text and "{'key'" not in text:
                return form
        return False, True


def _as_function(tool: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": tool}


def _as_parts(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def _with_calls(message: Message, as_json: bool, needs_content: bool) -> Message:
    if needs_content and "content" not in message:
        message = {**message, "content": ""}
    if not as_json:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**message, "tool_calls": calls}


def _as_sentinel(tag: re.Match[str]) -> str:
    """Block tags that write a sentinel, with the same scope and whitespace control."""
    left, is_end, right = tag.groups()
    if is_end:
        return f"{{%{left} endif %}}{MARK_END}{{% endwith {right}%}}"
    return f"{{%{left} with %}}{MARK_START}{{% if true {right}%}}"
