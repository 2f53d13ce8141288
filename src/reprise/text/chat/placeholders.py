"""Keeping text before a turn's calls, where a template would move it behind their results."""

import re
import uuid
from typing import Any

from reprise.text.formats.reply import CallFormat

_NAME = uuid.uuid4().hex  # No client can know it, and no prompt keeps it.


class Prefaces:
    """The template is given one more call, and what it writes for that is replaced by the text."""

    def __init__(self, calls: CallFormat) -> None:
        self._calls = calls
        self._texts: list[str] = []

    def hide(self, message: dict[str, Any]) -> dict[str, Any]:
        if not (message["content"] and message.get("tool_calls")):
            return message
        stand_in = _call(f"{_NAME}{len(self._texts)}")
        self._texts.append(message["content"])
        return message | {"content": "", "tool_calls": [stand_in, *message["tool_calls"]]}

    def restore(self, prompt: str) -> str:
        written = re.escape(self._calls.write([_call(_NAME)])).replace(_NAME, rf"{_NAME}(\d+)")
        return re.sub(written, lambda found: self._texts[int(found[1])], prompt)


def _call(name: str) -> dict[str, Any]:
    return {"id": _NAME, "type": "function", "function": {"name": name, "arguments": {}}}
