"""Converting each way to write a chat to the one form that chat templates read."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from arrowpack.errors import BadRowError
from arrowpack.text.switches import is_about_training

Message = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
MAX_DEPTH = 100
OWN_KEYS = {"role", "content", "tool_calls", "tool_call_id"}

_ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response"], "tool"),
}
_SHAREGPT_ROLES = {*_ROLES, *_ROLES.values(), "system"}
_KNOWN_ROLES = {*_SHAREGPT_ROLES, "developer", "ipython"}


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    prompt_turns: int = 0
    """How many of the messages are a prompt, whose assistant turns aren't trained."""
    arguments: Mapping[str, Any] = {}
    """The row's `chat_template_kwargs`."""
    columns: Mapping[str, Any] = {}
    """Other columns that the template reads, such as `documents`."""
    side: Literal["chosen", "rejected"] | None = None
    """Which side of a preference pair it is."""


def messages_of(given: Any) -> list[Message]:
    """From a list of turns, one turn, or the JSON text of either."""
    turns = _parsed(given, "The list of messages")
    if not isinstance(turns, list | tuple | dict):
        raise BadRowError(f"Expected a list of messages, but found {given!r:.80}.")
    return [_message(turn) for turn in ([turns] if isinstance(turns, dict) else turns)]


def _message(given: Any) -> Message:
    turn = _parsed(given, "A message")
    if not isinstance(turn, dict):
        raise BadRowError(f"A message needs a role and content, but found {given!r:.80}.")
    turn = {key: value for key, value in turn.items() if value is not None}
    if "role" not in turn and "from" in turn:
        if not isinstance(turn["from"], str) or _usual_case(turn["from"]) not in _SHAREGPT_ROLES:
            raise BadRowError(
                f"A turn is from {turn['from']!r:.80}, which is not a known role. Use one of "
                f"{', '.join(sorted(_SHAREGPT_ROLES))}."
            )
        turn = {{"from": "role", "value": "content"}.get(key, key): turn[key] for key in turn}
    role = turn.get("role")
    if not isinstance(role, str):
        raise BadRowError(f"A message needs a role, but found {given!r:.80}.")
    role = role if role in _KNOWN_ROLES else _usual_case(role)
    turn["role"] = _ROLES.get(role, role)
    if role == "function_call" and "content" in turn:
        turn["tool_calls"] = turn.pop("content")
    if "function_call" in turn and not turn.get("tool_calls"):
        turn["tool_calls"] = turn.pop("function_call")
    if "tool_calls" in turn:
        turn["tool_calls"] = [_call(call) for call in _as_list(turn["tool_calls"], "tool_calls")]
        if not turn["tool_calls"]:
            del turn["tool_calls"]  # some templates test for the key
    if not isinstance(turn.get("content", ""), str):
        turn["content"] = _content(turn)
    if "content" not in turn and not turn.keys() & {"tool_calls", *REASONING_KEYS}:
        raise BadRowError(f"The {role} turn has no content: {given!r:.80}. Fill or remove it.")
    return turn


def _usual_case(role: str) -> str:
    """`USER` is `user`. A role that only the template may know stays as it is."""
    usual = role.strip().lower()
    return usual if usual in _KNOWN_ROLES else role


def is_blank(turn: Message) -> bool:
    """Whether it has no text, tool call or reasoning."""
    return not ("".join(texts_of(turn)).strip() or "tool_calls" in turn or reasoning_keys(turn))


def reasoning_keys(turn: Message) -> list[str]:
    keys = REASONING_KEYS if len(turn) > 2 or "content" not in turn else ()
    found = [key for key in keys if isinstance(turn.get(key), str) and turn[key].strip()]
    return found if turn["role"] == "assistant" else []


def _content(turn: Message) -> str | list[dict[str, Any]]:
    """Text, or a list of text parts."""
    content = turn["content"]
    is_parts = isinstance(content, list | tuple) and all(
        isinstance(part, dict) and isinstance(part.get("type"), str) for part in content
    )
    if turn["role"] == "tool" and not (is_parts and content):
        return _json_text(content)
    if not is_parts:
        raise BadRowError(f"Content must be text or a list of text parts, not {content!r:.80}.")
    for part in content:
        if part["type"] != "text" or not isinstance(part.get("text"), str):
            raise BadRowError(
                f"The content has a part of type {part['type']!r} without text to train on. Only "
                "text parts can be tokenised: remove the row, or use the model's processor."
            )
    # Some templates test for a key such as "image", so the other parts' empty keys must go.
    return [{key: part[key] for key in part if part[key] is not None} for part in content] or ""


def _call(given: Any) -> dict[str, Any]:
    call = _parsed(given, "A tool call")
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRowError(f"A tool call needs a name and arguments, but found {given!r:.80}.")
    if "arguments" not in function and function.keys() - {"name", "id", "type"}:
        raise BadRowError(f"A tool call needs its arguments under 'arguments': {given!r:.80}.")
    arguments = _parsed(function.get("arguments") or {}, f"The arguments of {function['name']}")
    if not isinstance(arguments, dict):
        raise BadRowError(f"The arguments of a tool call must be an object, not {arguments!r:.80}.")
    if function is call:  # a name and arguments alone
        outer = {"type": "function", **({"id": call["id"]} if call.get("id") else {})}
        for key in call.keys() - {"name", "arguments"}:
            if isinstance(call[key], bool) or is_about_training(key):  # it may be a switch
                outer[key] = call[key]
        return {**outer, "function": {"name": call["name"], "arguments": arguments}}
    return {**call, "function": {**function, "arguments": arguments}}


def tools_of(given: Any) -> list[dict[str, Any]] | None:
    """From a list of definitions, or from JSON text."""
    tools = [_parsed(tool, "A tool") for tool in _as_list(given, "tools")]
    if not all(
        isinstance(tool, dict) and isinstance(tool.get("function", {}), dict) for tool in tools
    ):
        raise BadRowError(f"Each of the tools must be an object, but found {given!r:.80}.")
    return tools or None


def arguments_of(given: Any) -> dict[str, Any]:
    """From an object, or from JSON text."""
    arguments = _parsed(given or {}, "The value of chat_template_kwargs")
    if not isinstance(arguments, dict):
        raise BadRowError(f"chat_template_kwargs must be an object, not {given!r:.80}.")
    return {name: value for name, value in arguments.items() if value is not None}


def _as_list(given: Any, name: str) -> list[Any]:
    value = _parsed(given, f"The value of {name}") if given else None
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _parsed(value: Any, what: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError as error:
        raise BadRowError(
            f"{what} is the text {value!r:.80}, which isn't JSON ({error}). Fix or remove the row."
        ) from None


def _json_text(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise BadRowError(f"A tool's result can't be written as JSON: {error}.") from None


def parts_of(message: Message) -> list[dict[str, Any]]:
    """The text parts of its content. Content that is one string has none."""
    content = message.get("content")
    return content if isinstance(content, list) else []


def texts_of(message: Message) -> list[str]:
    content = message.get("content", "")
    return [content] if isinstance(content, str) else [part["text"] for part in content]


def with_texts(message: Message, change: Callable[[str], str]) -> Message:
    """A copy of the message in which each text of its content is changed."""
    content = message.get("content")
    if isinstance(content, list):
        return {**message, "content": [{**part, "text": change(part["text"])} for part in content]}
    return message if content is None else {**message, "content": change(content)}


def strings_in(values: list[Any]) -> list[str]:
    """Every string in these JSON values, keys included."""
    found: list[str] = []
    for _ in range(MAX_DEPTH):
        inner: list[Any] = []
        for value in values:
            if isinstance(value, str):
                found.append(value)
            elif isinstance(value, dict):
                inner += value
                inner += value.values()
            elif isinstance(value, list):
                inner += value
        if not (values := inner):
            return found
    raise too_deep()


def too_deep() -> BadRowError:
    return BadRowError(f"It is nested over {MAX_DEPTH} levels deep, the limit. Remove the row.")


def with_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value in which each of those strings is changed."""
    if isinstance(value, dict):
        return {with_strings(key, change): with_strings(value[key], change) for key in value}
    if isinstance(value, list):
        return [with_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
