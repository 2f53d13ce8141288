"""The items of a response's input, as chat messages."""

from collections.abc import Iterator
from typing import Any

from reprise.errors import InvalidValue
from reprise.notices import left_out
from reprise.server.protocols.body import Body, Many, Object, objects
from reprise.server.protocols.toolbox import SEARCH, Toolbox
from reprise.server.protocols.turn import unsealed
from reprise.text.formats.arguments import to_json
from reprise.text.formats.reply import FREE_TEXT


class Item(Body, extra="allow"):
    type: str = "message"
    id: str = ""
    role: str | None = None
    content: str | Many[Object] = ""
    summary: Many[Object] = []  # noqa: RUF012
    encrypted_content: str = ""
    call_id: str = ""
    name: str | None = None
    namespace: str | None = None
    arguments: Any = ""
    input: str = ""
    output: str | Many[Object] | Object = ""
    tools: Many[Object] | Object = []  # noqa: RUF012

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or self.model_fields_set == {"id"}

    def as_chat(self, toolbox: Toolbox) -> Iterator[Object]:
        extra = self.model_extra or {}
        match self.type:
            case _ if self.is_reference:
                raise InvalidValue("input refers to an item that only its server has.", "input")
            case "message":
                yield {"role": self.role, "content": self.content}
            case "reasoning":
                shown = _texts(self.content) or unsealed(self.encrypted_content)
                yield {"role": "assistant", "reasoning": shown or _texts(self.summary)}
            case "function_call":
                yield self._call(toolbox.function_name(self.name, self.namespace), self.arguments)
            case "custom_tool_call":
                name = toolbox.function_name(self.name, self.namespace)
                yield self._call(name, {FREE_TEXT: self.input})
            case "tool_search_call":
                yield self._call(SEARCH, self.arguments)
            case "tool_search_output":
                yield self._result(toolbox.load(objects(self.tools)))
            case "additional_tools":
                yield {"role": "developer", "content": toolbox.load(objects(self.tools))}
            case "current_time_reminder":
                yield {"role": "developer", "content": f"The time is {extra.get('current_time')}."}
            case "mcp_call":
                yield self._call(self.name, self.arguments)
                yield self._result(_parts(self.output or to_json(extra.get("error"))))
            # OpenAI's tools that the client runs: a shell, patches, a computer and so on.
            case kind if kind.endswith("_call") and self.call_id:
                action = extra.get("action") or extra.get("operation") or extra.get("actions")
                yield self._call(kind.removesuffix("_call"), action or self.arguments)
            case kind if kind.endswith("_call_output"):
                yield self._result(_parts(self.output))
            case kind:
                left_out("An item of type", kind)

    def _call(self, name: str | None, arguments: object) -> Object:
        call = {"id": self.call_id or self.id, "name": name, "arguments": arguments}
        return {"role": "assistant", "tool_calls": [call]}

    def _result(self, content: object) -> Object:
        return {"role": "tool", "tool_call_id": self.call_id or self.id, "content": content}


def as_messages(items: list[Item], toolbox: Toolbox) -> list[Object]:
    """An assistant's reasoning, text and calls are separate items, and become one turn."""
    messages: list[Object] = []
    for message in (message for item in items for message in item.as_chat(toolbox)):
        last = messages[-1] if messages else {}
        is_open = "tool_calls" in last or "tool_calls" in message or "content" not in last
        if is_open and last.get("role") == message["role"] == "assistant":
            for key in message.keys() - {"role"}:
                earlier, own = last.get(key), message[key]
                if earlier and key == "content":
                    earlier, own = _parts(earlier), _parts(own)
                last[key] = earlier + own if earlier else own
        else:
            messages.append(message)
    return messages


def _texts(parts: object) -> str:
    return "".join(str(part.get("text", "")) for part in objects(parts))


def _parts(output: str | list[Object] | Object) -> list[object]:
    """An object with no type, such as a shell's streams and exit code, is shown as JSON."""
    listed: list[Any] = output if isinstance(output, list) else [output]
    untyped = (isinstance(own, dict) and not own.keys() & {"type", "text"} for own in listed)
    return [to_json(own) if as_json else own for own, as_json in zip(listed, untyped, strict=True)]
