"""The fields for tools and for the template, which are nearly the same in every chat protocol."""

from collections.abc import Sequence
from typing import Any, Literal

from reprise.errors import InvalidValue
from reprise.server.protocols.body import Body, Many, Object


class ToolChoice(Body):
    """In chat the name and the allowed tools are one level down."""

    type: Literal["auto", "none", "any", "tool", "function", "allowed_tools"]
    name: str | None = None
    function: Object = {}  # noqa: RUF012
    allowed_tools: "ToolList | None" = None
    mode: Literal["auto", "required"] = "auto"
    tools: Many[Object] = []  # noqa: RUF012
    disable_parallel_tool_use: bool = False


class ToolList(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Many[Object]


class ToolFields(Body):
    tools: Many[Object] = []  # noqa: RUF012
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Object = {}  # noqa: RUF012

    def tool_options(self) -> dict[str, Any]:
        """The fields of a `Conversation` that concern tools."""
        options = {"tools": functions(self.tools), "parallel_calls": self.parallel_tool_calls}
        choice = self.tool_choice
        if isinstance(choice, str):
            return options | {"tool_choice": choice}
        if choice.disable_parallel_tool_use:
            options["parallel_calls"] = False
        if choice.type == "allowed_tools":
            allowed = choice.allowed_tools or choice
            names = [tool["function"].get("name") for tool in functions(allowed.tools)]
            return options | {"tool_choice": allowed.mode, "callable_tools": names}
        if choice.type in ("tool", "function"):
            names = [choice.name or choice.function.get("name")]
            chosen = {"tool_choice": "required", "callable_tools": names, "parallel_calls": False}
            return options | chosen
        return options | {"tool_choice": "required" if choice.type == "any" else choice.type}


def functions(tools: Sequence[Object]) -> list[Object]:
    """The tools in the shape of chat completions, without those that a provider runs itself."""
    found = []
    for tool in tools:
        kind, members = tool.get("type"), tool.get("tools")
        if kind == "namespace" and isinstance(members, list):
            inner = functions([member for member in members if isinstance(member, dict)])
            found += [member | {"namespace": tool.get("name")} for member in inner]
        elif "input_schema" in tool:
            found.append(tool | {"function": tool | {"parameters": tool["input_schema"]}})
        elif kind in ("function", None) and isinstance(tool.get("function", tool), dict):
            found.append(tool | {"function": tool.get("function", tool)})
        elif kind in ("function", "custom", None):
            raise InvalidValue(
                "In tools, a custom tool is not supported, and a function must be an object with "
                "a name. Describe each tool as a function, with a JSON schema.",
                "tools",
            )
    return found
