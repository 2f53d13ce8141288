"""Compiling structured outputs and required tool calls into llguidance grammars."""

import json
import threading
from collections.abc import Collection
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from reprise.errors import InvalidValue
from reprise.sampling_params import StructuredOutputsParams
from reprise.text.formats.reply import SLOT, TAG, CallFormat, ReasoningFormat, ReplyFormat
from reprise.text.grammar.arguments import LENIENT, ONE_LINE, GemmaRules, XmlRules, lazy_before
from reprise.text.grammar.matcher import GrammarMatcher
from reprise.text.tokenizing.tokenizer import Tokenizer, well_formed

MAX_GRAMMAR_BYTES = 1 << 20

_RULES: dict[str, type[XmlRules | GemmaRules]] = {"xml": XmlRules, "gemma": GemmaRules}
_Grammar = dict[str, Any]


class GrammarCompiler:
    """Compiles grammars for one vocabulary. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_tokens = sorted(end_tokens)
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None

    def prepare(self) -> LLTokenizer:
        """Index the vocabulary, once. That holds the GIL for a good part of a second."""
        with self._lock:
            if self._vocabulary is None:
                if not self._end_tokens:
                    raise InvalidValue("This model has no end token, so no grammar can end.")
                source = self._tokenizer.backend_tokenizer.to_str()
                size = max(self._vocab_size, len(self._tokenizer))
                self._vocabulary = LLTokenizer(source, size, self._end_tokens)
            return self._vocabulary

    def compile(self, wanted: StructuredOutputsParams | None, fmt: ReplyFormat) -> GrammarMatcher:
        """Optional reasoning, and then a tool call if one is required, or else `wanted`."""
        field = wanted.field if wanted and not fmt.must_call else "tools"
        try:
            grammar = well_formed(json.dumps(self._grammars(wanted, fmt), ensure_ascii=False))
        except (ValueError, RecursionError) as error:
            raise _unusable(field, str(error)) from error
        if len(grammar) > MAX_GRAMMAR_BYTES:
            raise _unusable(field, f"it is over {MAX_GRAMMAR_BYTES:,} characters long")
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.prepare(), grammar, log_level=0, limits=limits)
        started = GrammarMatcher(matcher, self.prepare())  # The first mask can fail too.
        if matcher.is_error():
            raise _unusable(field, matcher.get_error())
        return started

    def _grammars(self, wanted: StructuredOutputsParams | None, fmt: ReplyFormat) -> _Grammar:
        choices, rules, parts = [], [], []
        if wanted and not fmt.must_call:
            choices.append("@answer")
            parts.append(_answer(wanted) | {"name": "answer"})
        if fmt.calls and (fmt.must_call or (wanted and wanted.is_json)):
            choices.append("calls")
            rules += self._call_rules(fmt.calls, fmt)
            syntax = fmt.calls.syntax
            for number, tool in enumerate(fmt.tools):
                name, schema = f"arguments_{number}", tool.get("parameters") or {}
                if syntax.kind in _RULES:
                    rules += _RULES[syntax.kind](name, schema, syntax, self._literal).lines
                else:
                    rules.append(f"{name}: @{name}")
                    parts.append({"json_schema": _arguments(schema), "name": name})
        lead = ""
        if fmt.reasoning:
            lead = "thoughts" if fmt.starts_in_reasoning else "thoughts?"
            rules += self._reasoning_rules(fmt.reasoning, fmt.starts_in_reasoning)
        start = f"start: {lead} ({' | '.join(choices)})"
        return {"grammars": [{"lark_grammar": "\n".join([start, *rules])}, *parts]}

    def _call_rules(self, calls: CallFormat, fmt: ReplyFormat) -> list[str]:
        def call(number: int, name: str) -> str:
            slots = {"ARGUMENTS": f"arguments_{number}", "CALL_NUMBER": "/[a-zA-Z0-9]{9}/"}
            symbols, literal = [], ""
            for part in SLOT.split(calls.call):
                if part in slots:
                    symbols += [self._literal(literal), slots[part]]
                    literal = ""
                else:
                    literal += name if part == "NAME" else part
            return " ".join([*symbols, self._literal(literal)])

        several = fmt.parallel_calls and calls.between is not None
        more = f"({self._literal(calls.between or '')} call)*" if several else ""
        return [
            f"calls: {self._literal(calls.opening)} call {more} {self._literal(calls.closing)}",
            "call: " + " | ".join(call(n, tool["name"]) for n, tool in enumerate(fmt.tools)),
        ]

    def _reasoning_rules(self, reasoning: ReasoningFormat, begun: bool) -> list[str]:
        opening = "" if begun else self._literal(reasoning.opening)
        closing = self._literal(reasoning.closing)
        return [
            f"thoughts: {opening} thought {self._literal(reasoning.separator)}",
            f"thought{lazy_before(closing)}: /(?s:.*)/ {closing}",
        ]

    def _literal(self, text: str) -> str:
        """Lark that matches the text. llguidance matches special tokens only by their ids."""
        symbols, plain = [], ""
        for part in TAG.split(text):
            token = self._tokenizer.convert_tokens_to_ids(part)
            if token is not None and self.prepare().is_special_token(token):
                symbols += [plain and json.dumps(plain), f"<[{token}]>"]
                plain = ""
            else:
                plain += part
        return " ".join(filter(None, [*symbols, plain and json.dumps(plain)]))


def _answer(wanted: StructuredOutputsParams) -> _Grammar:
    if wanted.is_json:
        schema = json.loads(wanted.json) if isinstance(wanted.json, str) else wanted.json
        if not isinstance(schema, dict | None):
            raise ValueError("a JSON schema must be an object")
        options = ONE_LINE
        if wanted.whitespace_pattern:
            options = {"whitespace_pattern": wanted.whitespace_pattern}
        schema = {"type": "object"} if schema is None else schema
        if wanted.disable_additional_properties:
            schema = _closed(schema)
        return {"json_schema": {"x-guidance": options | {"coerce_one_of": True}} | schema}
    if wanted.regex is not None:
        converted: _Grammar = json.loads(grammar_from("regex", wanted.regex))["grammars"][0]
        return converted
    if wanted.choice is not None:
        quoted = (json.dumps(well_formed(text), ensure_ascii=False) for text in wanted.choice)
        return {"lark_grammar": "start: " + " | ".join(quoted)}
    if len(wanted.grammar or "") > MAX_GRAMMAR_BYTES:
        raise ValueError(f"it is over {MAX_GRAMMAR_BYTES:,} characters long")
    return {"lark_grammar": grammar_from("grammar", well_formed(wanted.grammar or ""))}


def _arguments(schema: _Grammar) -> _Grammar:
    return _closed({"type": "object", **(schema or {"properties": {}})}) | LENIENT


def _closed(schema: _Grammar) -> _Grammar:
    return {"additionalProperties": False} | schema if "properties" in schema else schema


def _unusable(field: str, reason: str) -> InvalidValue:
    reason = " ".join(reason.split())[:400]
    return InvalidValue(f"{field} cannot be made into a grammar: {reason}. Simplify it.", field)
