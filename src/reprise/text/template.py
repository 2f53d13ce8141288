"""Chat templates, rendered as transformers renders them."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from reprise.errors import InvalidValue, ModelError
from reprise.files import read_text

Message = Mapping[str, Any]

# Marks where the final message ends, to cut there. The space shows whether the template trims.
_END_MARK = "REPRISE_CONTINUES_HERE "


def read_templates(folder: Path, config: dict[str, Any], override: str | None) -> dict[str, str]:
    """A model's templates by name. `override`, a template or its path, replaces them all."""
    if override is not None:
        source = override if "{" in override else read_text(Path(override).expanduser())
        try:
            _compile(source)
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"Mend line {error.lineno} of the chat template: {error}") from error
        return {"default": source}
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: read_text(path) for name, path in files.items()}
    listed = config.get("chat_template") or []
    if isinstance(listed, str):
        return {"default": listed}
    return {entry["name"]: entry["template"] for entry in listed}


def render(
    source: str,
    messages: Sequence[Message],
    variables: Mapping[str, Any],
    continue_final_message: bool = False,
) -> str:
    if not messages:
        raise InvalidValue("messages is empty. Send at least one message.", "messages")
    conversation = [_normalize(message) for message in messages]
    if continue_final_message:
        if variables.get("add_generation_prompt"):
            raise InvalidValue(
                "continue_final_message needs add_generation_prompt to be false.",
                "continue_final_message",
            )
        conversation[-1]["content"] = conversation[-1].get("content", "") + _END_MARK
    try:
        text = _compile(source).render({**variables, "messages": conversation})
    except Exception as error:  # A template is a program, and the conversation is its input.
        raise InvalidValue(
            f"The chat template refuses these messages: {error}", "messages"
        ) from error
    return _cut_at_mark(text) if continue_final_message else text


def _normalize(message: Message) -> dict[str, Any]:
    """Drop null fields, join text parts, and put reasoning under each name that templates use."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidValue("Each of messages must be an object with a role.", "messages")
    plain = {key: value for key, value in message.items() if value is not None}
    if not isinstance(plain.setdefault("content", ""), str):
        plain["content"] = _join_parts(plain["content"])
    for name in ("reasoning_content", "thinking", "reasoning"):
        if name in plain:
            return {"thinking": plain[name], **plain, "reasoning_content": plain[name]}
    return plain


def _join_parts(parts: object) -> str:
    texts = []
    for part in parts if isinstance(parts, list) else [parts]:
        text = part.get("text", part.get("refusal")) if isinstance(part, Mapping) else part
        if not isinstance(text, str):
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            raise InvalidValue(
                f"messages holds content of type {kind!r}. Only text is supported.", "messages"
            )
        texts.append(text)
    return "\n".join(texts)


def _cut_at_mark(text: str) -> str:
    before, mark, after = text.rpartition(_END_MARK.strip())
    if not mark:
        raise InvalidValue(
            "The chat template leaves out the final message, so it cannot be continued.",
            "continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training. Here it only has to parse."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter would sort keys and escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)
