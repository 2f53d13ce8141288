"""What a tool's JSON schema allows. Schemas come from everywhere, so a broken part allows all."""

from typing import Any, TypeVar

Schema = dict[str, Any]
_T = TypeVar("_T")

ANYTHING: Schema = {}
TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}


def keyword(schema: Schema, name: str, default: _T) -> _T:
    """Its value, if that is of the default's type."""
    value = schema.get(name)
    return value if isinstance(value, type(default)) else default


def options(schema: object, root: Schema) -> list[Schema]:
    """The schema as alternatives with one `type` each, and maybe a `const`. None if it is open."""
    found: list[Schema] = []
    waiting, seen = [schema], set()
    for node in waiting:
        if not isinstance(node, dict):
            return []
        if id(node) in seen:
            continue
        seen.add(id(node))
        if values := [node["const"]] if "const" in node else keyword(node, "enum", list[Any]()):
            found += [{"type": TYPES.get(type(value)), "const": value} for value in values]
        elif "$ref" in node:
            waiting.append(_target(str(node["$ref"]), root))
        elif "properties" not in node and (members := _members(node)):
            waiting += members
        elif types := _types(node):
            found += [node | {"type": name} for name in types]
        else:
            return []
    return found


def objects(root: Schema) -> list[Schema]:
    """What a function with these parameters takes."""
    found = [option for option in options(root, root) if option["type"] == "object"]
    return found or [{} if root else {"properties": {}}]


def properties(schema: Schema) -> dict[str, Any]:
    """An object's named members, with those that are only required."""
    named = keyword(schema, "properties", ANYTHING)
    return named | {key: ANYTHING for key in required(schema) if key not in named}


def required(schema: Schema) -> list[str]:
    return [key for key in keyword(schema, "required", list[Any]()) if isinstance(key, str)]


def _members(schema: Schema) -> list[Any]:
    """Beside a type they only narrow it. Of several that must all hold, the first is taken."""
    one, other, every = (keyword(schema, name, list[Any]()) for name in ("anyOf", "oneOf", "allOf"))
    return [] if "type" in schema else one or other or every[:1]


def _types(schema: Schema) -> list[str]:
    given = schema.get("type", "object" if "properties" in schema else None)
    listed = given if isinstance(given, list) else [given]
    return [name for name in TYPES.values() if name in listed]


def _target(reference: str, root: Schema) -> object:
    start, *path = reference.split("/")
    node: object = root if start == "#" else None
    for key in path:
        key = key.replace("~1", "/").replace("~0", "~")
        node = node.get(key) if isinstance(node, dict) else None
    return node
