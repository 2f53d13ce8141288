"""Leaving out of a JSON schema the regular expressions that llguidance cannot enforce.

Lookaheads are common in real schemas: Zod writes one for every e-mail address.
"""

import json
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from reprise.notices import notice

_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_VALUES = ("const", "enum", "default", "examples")


def without_unenforceable_patterns(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(without_unenforceable_patterns, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for keyword, value in schema.items():
        if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            kept[keyword] = {key: without_unenforceable_patterns(own) for key, own in value.items()}
        elif keyword != "pattern" or not isinstance(value, str) or _is_enforceable(value):
            kept[keyword] = value if keyword in _VALUES else without_unenforceable_patterns(value)
    keys = kept.get("patternProperties")
    if isinstance(keys, dict) and not all(map(_is_enforceable, keys)):
        del kept["patternProperties"]
        kept.pop("additionalProperties", None)  # It would now rule those keys out.
    return kept


def _is_enforceable(pattern: str) -> bool:
    return len(pattern) < 10_000 and _compiles(pattern)


@lru_cache(maxsize=1024)
def _compiles(pattern: str) -> bool:
    grammar = {"grammars": [{"json_schema": {"type": "string", "pattern": pattern}}]}
    if failure := LLMatcher.validate_grammar(json.dumps(grammar)):
        notice("A schema's pattern cannot be enforced, as a lookahead cannot, and is ignored.")
    return not failure
