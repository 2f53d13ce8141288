"""The fields for tools and for the template, which are nearly the same in every chat protocol."""

from typing import Any, Literal

from reprise.server.protocols.body import Body, Many, Object
from reprise.server.protocols.toolbox import Toolbox, cannot_force


class ToolChoice(Body):
    """In chat the name and the allowed tools are one level down."""

    # Any other type is a provider's own tool, and is refused by name.
    type: Literal["auto", "none", "any", "tool", "function", "custom", "allowed_tools"] | str
    name: str | None = None
    namespace: str | None = None
    custom: Object = {}  # noqa: RUF012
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

    def tool_options(self, toolbox: Toolbox) -> dict[str, Any]:
        """The fields of a `Conversation` that concern tools, once its messages have been read."""
        options: dict[str, Any] = {
            "tools": toolbox.shown,
            "found_tools": toolbox.found,
            "callable_tools": toolbox.callable_names,
            "parallel_calls": self.parallel_tool_calls,
        }
        choice = self.tool_choice
        if isinstance(choice, str):
            return options | {"tool_choice": choice}
        if choice.disable_parallel_tool_use:
            options["parallel_calls"] = False
        if choice.type == "allowed_tools":
            allowed = choice.allowed_tools or choice
            names = toolbox.names_of(allowed.tools)
            return options | {"tool_choice": allowed.mode, "callable_tools": names}
        if choice.type in ("tool", "function", "custom"):
            name = choice.name or (choice.function or choice.custom).get("name")
            names = [toolbox.require(name, choice.namespace)]
            chosen = {"tool_choice": "required", "callable_tools": names, "parallel_calls": False}
            return options | chosen
        if choice.type not in ("auto", "none", "any"):
            raise cannot_force(choice.type)
        return options | {"tool_choice": "required" if choice.type == "any" else choice.type}
