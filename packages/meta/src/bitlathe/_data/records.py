"""The texts and conversations in a JSON record, under the field names that data sets use."""

from __future__ import annotations

from typing import Any

Chat = list[dict[str, str]]
Document = str | Chat

_CHAT_FIELDS = ("messages", "conversations", "conversation")
_TEXT_FIELDS = ("text", "content", "body", "document")
_TURN_FIELDS = {
    "system": ("system",),
    "user": ("instruction", "context", "prompt", "question", "input"),
    "assistant": ("output", "response", "completion", "answer"),
}
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
MOST_DEPTH = 1000


def documents_in(record: Any, depth: int = 0) -> list[Document]:
    if depth > MOST_DEPTH:  # Python's own limit differs from one program to the next
        raise RecursionError
    if record is None or isinstance(record, str):
        return [_clean(record or "")]
    if isinstance(record, list):
        if _is_chat(record):
            return [[_message(_fields(item)) for item in record]]
        return [document for item in record for document in documents_in(item, depth + 1)]
    if not isinstance(record, dict):
        raise ValueError(f"a record must be text, an object or a list of them, got {record!r}")
    fields = _fields(record)
    for name in (*_CHAT_FIELDS, *_TEXT_FIELDS):
        if fields.get(name):
            return documents_in(fields[name], depth + 1)
    chat: Chat = []
    for role, names in _TURN_FIELDS.items():
        parts = [part for name in names if fields.get(name) for part in _turn(role, fields[name])]
        chat += parts if len({part["role"] for part in parts}) > 1 else _joined(parts)
    if chat:
        return [chat]
    fields.pop("id", None)
    others = [value for value in fields.values() if isinstance(value, str | list | dict)]
    if not others or any(name in fields for name in (*_CHAT_FIELDS, *_TEXT_FIELDS)):
        return []
    if len(others) == 1:
        return documents_in(others[0], depth + 1)
    raise ValueError(
        f"cannot tell which of the fields {', '.join(map(repr, record))} holds the text; call it "
        "'text', or give 'messages', or 'prompt' and 'response'"
    )


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in record.items()}


def _is_chat(items: list[Any]) -> bool:
    are_objects = all(isinstance(item, dict) for item in items)
    return are_objects and any(_role(_fields(item)) for item in items)


def _role(fields: dict[str, Any]) -> str | None:
    role = fields.get("role", fields.get("from") if "value" in fields else None)
    role = role.strip().lower() if isinstance(role, str) else ""
    return _ROLES.get(role, role) or None


def _message(fields: dict[str, Any]) -> dict[str, str]:
    content = next((fields[name] for name in ("content", "value", "text") if name in fields), None)
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    joined = "\n".join(str(text) for text in texts if text is not None)
    return {"role": _role(fields) or "user", "content": _clean(joined)}


def _turn(role: str, value: Any) -> Chat:
    if isinstance(value, list) and _is_chat(value):
        return [_message(_fields(item)) for item in value]
    return [_message({"role": role, "content": value})]


def _joined(parts: Chat) -> Chat:
    content = "\n\n".join(part["content"] for part in parts)
    return [{"role": parts[0]["role"], "content": content}] if content else []


def _clean(text: str) -> str:
    """JSON can escape half of a surrogate pair, which tokenizers refuse."""
    return text.encode(errors="replace").decode().replace("\r\n", "\n").strip()
