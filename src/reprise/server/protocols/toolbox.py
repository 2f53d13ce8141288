"""A request's tools of every kind, as the plain functions that a model knows."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from reprise.errors import InvalidValue
from reprise.notices import left_out
from reprise.server.protocols.body import Object
from reprise.text.chat.normalize import normalize_tool
from reprise.text.formats.arguments import to_json
from reprise.text.formats.reply import FREE_TEXT

SEARCH = "tool_search"


class Origin(NamedTuple):
    """A tool as its client knows it."""

    kind: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str | None = None


class Toolbox:
    """A deferred tool is described where a search finds it, so that what came before still hits."""

    def __init__(self, tools: Sequence[Object] = ()) -> None:
        self.shown: list[Object] = []
        self.found: list[Object] = []
        self._known: dict[str, Object] = {}
        self._removed: set[str] = set()
        functions = list(_functions(tools))
        self._given = [tool.get("name", "") for tool in tools]
        client_searches = any(function["origin"].kind == SEARCH for function in functions)
        # A provider's own search is not to be had, so then the model is shown everything.
        server_searches = any(str(tool.get("type")).startswith("tool_search_") for tool in tools)
        for function in functions:
            self._known[_name(function)] = function
            # In Anthropic's protocol, any function may be the one that searches.
            can_be_found = client_searches or ("input_schema" in function and not server_searches)
            if not (function.get("defer_loading") and can_be_found):
                self.shown.append(function)

    @property
    def callable_names(self) -> list[str] | None:
        """None if that is all of them."""
        names = map(_name, self.shown + self.found)
        return [name for name in names if name not in self._removed] if self._removed else None

    def load(self, tools: Sequence[Object]) -> str:
        """Make tools callable from here on, and return the text that describes them."""
        return self._load(list(_functions(tools)))

    def load_by_name(self, name: str) -> str:
        return self._load([self._known[name]]) if name in self._known else name

    def remove(self, name: str) -> str:
        self._removed.add(name)
        return f"The function {name} can no longer be called."

    def function_name(self, name: str | None, namespace: object = None) -> str | None:
        """What the model calls a tool. A client may leave out a namespace that is not in doubt."""
        if namespace:
            return f"{namespace}.{name}"
        alike = [own for own, function in self._known.items() if function["origin"].name == name]
        return alike[0] if len(alike) == 1 else name

    def require(self, name: str | None, namespace: object) -> str | None:
        """Like `function_name`, for a tool that must be called. If it was deferred, it is shown."""
        own = self.function_name(name, namespace)
        if own in self._known and own not in map(_name, self.shown + self.found):
            self.shown.append(self._known[own])
        elif own not in self._known and own in self._given:
            raise cannot_force(str(own))
        return own

    def names_of(self, tools: Sequence[Object]) -> list[str | None]:
        origins = (function["origin"] for function in _functions(tools))
        return [self.function_name(origin.name, origin.namespace) for origin in origins]

    def _load(self, functions: list[Object]) -> str:
        self.found += functions
        self._known |= {_name(function): function for function in functions}
        self._removed -= set(map(_name, functions))
        lines = [to_json(normalize_tool(function, False)["function"]) for function in functions]
        return "\n".join(["You can now call these functions:", *lines]) if lines else "No tools."


def cannot_force(tool: str) -> InvalidValue:
    return InvalidValue(
        f"tool_choice asks for {tool:.80}, but Reprise runs no provider's own tools. Name a "
        "function, or use auto.",
        "tool_choice",
    )


def _name(tool: Object) -> str:
    return str(tool["function"].get("name"))


def _functions(tools: Sequence[object], namespace: str | None = None) -> Iterator[Object]:
    """In the shape of chat completions, each with its `origin`."""
    for tool in tools:
        kind: Any = tool.get("type") or "function" if isinstance(tool, dict) else "function"
        own = tool.get(kind, tool) if isinstance(tool, dict) and isinstance(kind, str) else None
        if not isinstance(tool, dict) or not isinstance(own, dict):
            raise InvalidValue("Each of tools must be an object with a name.", "tools")
        extras: Object = {}
        if kind == "namespace" and isinstance(tool.get("tools"), list):
            yield from _members(tool)
            continue
        if "input_schema" in tool:
            kind, own = "function", tool | {"parameters": tool["input_schema"]}
        elif kind == "custom":
            own, extras = _custom(own)
        elif kind == SEARCH and tool.get("execution") == "client":
            own = own | {"name": SEARCH}
        elif kind != "function":
            left_out("A provider's own tool of type", kind)
            continue
        name: Any = own.get("name")
        function = own | {"name": f"{namespace}.{name}"} if namespace and name else own
        kept = {key: value for key, value in tool.items() if key != "grammar"}
        yield kept | extras | {"function": function, "origin": Origin(kind, name, namespace)}


def _members(namespace: Object) -> Iterator[Object]:
    """The namespace is described once, by its first function."""
    name, about = str(namespace.get("name")), namespace.get("description")
    for number, member in enumerate(_functions(namespace["tools"], name)):
        if about and about != name and not number:
            texts = f"({name}: {about})", member["function"].get("description") or ""
            member["function"] = member["function"] | {"description": " ".join(map(str, texts))}
        yield member


def _custom(tool: Object) -> tuple[Object, Object]:
    """A tool that takes free text becomes a function with one argument, and perhaps a grammar."""
    text, extras = {"type": "string", "description": "The tool's whole input, as plain text."}, {}
    given = tool.get("format")
    if isinstance(given, dict) and given.get("type") == "grammar":
        grammar = given.get("grammar", given)  # Chat has it one level down.
        syntax, definition = (
            grammar.get(key) if isinstance(grammar, dict) else None
            for key in ("syntax", "definition")
        )
        if syntax not in ("lark", "regex") or not isinstance(definition, str):
            raise InvalidValue("In tools, a grammar needs a definition, in lark or regex.", "tools")
        text["description"] += f" It must match this {syntax} grammar:\n{definition}"
        extras = {"grammar": {"syntax": syntax, "definition": definition}}
    parameters = {"type": "object", "properties": {FREE_TEXT: text}, "required": [FREE_TEXT]}
    return tool | {"parameters": parameters}, extras
