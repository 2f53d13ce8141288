"""Reading a tool's JSON schema. A malformed part is not an error: it allows any value."""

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
    """The keyword's value, or the default if it is missing or of another type."""
    value = schema.get(name)
    return value if isinstance(value, type(default)) else default


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """Flatten a schema into ones with a single `type` and maybe a `const`. [] means any value."""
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
            waiting.append(_resolve(str(node["$ref"]), root))
        elif "properties" not in node and (branches := _branches(node)):
            waiting += branches
        elif types := _types(node):
            found += [node | {"type": name} for name in types]
        else:
            return []
    return found


def argument_objects(root: Schema) -> list[Schema]:
    """The object schemas that a function's `parameters` allow."""
    found = [option for option in alternatives(root, root) if option["type"] == "object"]
    return found or [{} if root else {"properties": {}}]


def properties(schema: Schema) -> dict[str, Any]:
    """An object's properties, including those that only `required` names."""
    named = keyword(schema, "properties", ANYTHING)
    return named | {key: ANYTHING for key in required(schema) if key not in named}


def required(schema: Schema) -> list[str]:
    return [key for key in keyword(schema, "required", list[Any]()) if isinstance(key, str)]


def _branches(schema: Schema) -> list[Any]:
    """The branches of anyOf or oneOf, or the first of allOf. Beside a `type`, all are ignored."""
    one, other, every = (keyword(schema, name, list[Any]()) for name in ("anyOf", "oneOf", "allOf"))
    return [] if "type" in schema else one or other or every[:1]


def _types(schema: Schema) -> list[str]:
    given = schema.get("type", "object" if "properties" in schema else None)
    listed = given if isinstance(given, list) else [given]
    return [name for name in TYPES.values() if name in listed]


def _resolve(reference: str, root: Schema) -> object:
    start, *path = reference.split("/")
    node: object = root if start == "#" else None
    for key in path:
        key = key.replace("~1", "/").replace("~0", "~")
        node = node.get(key) if isinstance(node, dict) else None
    return node
