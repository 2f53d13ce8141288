"""Rewriting a Lark grammar so that it matches its texts as they stand inside a JSON string.

A custom tool's grammar describes plain text, but most models write a call's arguments as JSON.
"""

import json
import re
import warnings
from contextlib import suppress
from functools import partial

from llguidance import LLMatcher

from reprise.text.formats.arguments import escaped

_ESCAPED = '"\\\n\r\t'
_NEVER_BARE = r'"\\\x00-\x1f'
_SYMBOL = re.compile(
    r"""(?P<dropped>(?://|\#).* | ->\s*\w+ | ^\s*[?!])
    | "(?P<text>(?:\\.|[^"\\])*)"i?
    | /(?P<pattern>(?:\\.|[^/\\])+)/(?P<flags>[a-z]*)
    | %import.* | %\w+ | \b(?P<rule>_?[a-z]\w*)""",
    re.VERBOSE | re.MULTILINE,
)
# The parts of a regular expression. Only an atom stands for a character.
_PART = re.compile(
    r"""\(\?(?:[a-z-]*[:)]|P?<\w+>) | \{[\d,]+\}
    | (?P<atom>\[\^?\]?(?:\\.|\[:\w+:\]|[^\]])*\]
        | \\[pPxu]\{[^}]*\} | \\x.. | \\u.... | \\. | [."\t\n])""",
    re.VERBOSE,
)
# Those of Lark's common terminals that may hold a character that JSON escapes.
_COMMON = {
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "SH_COMMENT": r"\x23[^\n]*",
    "CPP_COMMENT": r"\/\/[^\n]*",
    "SQL_COMMENT": r"--[^\n]*",
}
_IMPORT = re.compile(r"^\s*%import\s+common\s*(?:\.(\w+)(?:\s*->\s*(\w+))?|\(([\w\s,]+)\))", re.M)


def within_json_string(lark: str) -> str:
    """Raises ValueError if that cannot be done.

    llguidance ends a terminal only at a byte that cannot continue it, and every escape starts with
    the same byte. So a line's text could never be followed by its line break. Making the whole
    grammar one terminal avoids that, which is possible unless it is recursive or ignores text.
    """
    lark = _IMPORT.sub(_definitions, lark)
    flat = "start: RULE_START\n" + _SYMBOL.sub(partial(_symbol, is_flat=True), lark)
    if "%ignore" not in flat and not LLMatcher.validate_grammar(flat):
        return flat
    return _SYMBOL.sub(partial(_symbol, is_flat=False), lark)


def _definitions(found: re.Match[str]) -> str:
    lines = []
    for name in re.findall(r"\w+", found[1] or found[3]):
        alias = found[2] or name
        own = _COMMON.get(name)
        lines.append(f"{alias}: /{own}/" if own else f"%import common.{name} -> {alias}")
    return "\n".join(lines)


def _symbol(found: re.Match[str], is_flat: bool) -> str:
    if found["dropped"]:
        return ""
    if found["rule"] and is_flat:
        return f"RULE_{found['rule'].upper()}"
    if found["text"] is not None:
        text = json.loads(f'"{found["text"]}"', strict=False)
        return json.dumps(escaped(text), ensure_ascii=False) + "i" * found[0].endswith("i")
    if found["pattern"] is None:
        return found[0]
    dot_is_any = "s" in found["flags"] or re.search(r"\(\?[a-z]*s", found["pattern"])
    dot = r"[\s\S]" if dot_is_any else r"[^\n]"

    def part(own: re.Match[str]) -> str:
        return _atom(dot if own[0] == "." else own[0], is_flat) if own["atom"] else own[0]

    return f"/{_PART.sub(part, found['pattern'])}/{found['flags']}"


def _atom(atom: str, is_flat: bool) -> str:
    """Its characters that need no escape, or the escape of one of the others."""
    matched = ""
    # Python lacks some of llguidance's classes. Those are then just a little narrower.
    with suppress(re.error), warnings.catch_warnings(action="ignore"):
        matched = "".join(own for own in f"{_ESCAPED} a" if re.fullmatch(atom, own))
    escapes = [re.escape(escaped(own)) for own in matched if own in _ESCAPED]
    if escapes and not is_flat and "a" in matched:
        raise ValueError("it is recursive, and has free text that may need escapes")
    if not is_flat and " " in matched:  # Spaces will do for white space.
        escapes = []
    return f"(?:{'|'.join([f'[{atom}&&[^{_NEVER_BARE}]]', *escapes])})"
