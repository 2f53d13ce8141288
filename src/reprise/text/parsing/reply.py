"""Splitting a reply into reasoning, content and tool calls, as it arrives."""

from reprise.text.formats.reply import ReplyFormat, Thinking
from reprise.text.parsing.gemma_calls import read_gemma
from reprise.text.parsing.json_calls import read_hermes, read_llama, read_mistral
from reprise.text.parsing.scanner import Fragment, Reader, Step
from reprise.text.parsing.xml_calls import read_xml

__all__ = ["Fragment", "ReplyParser"]

_READ_CALLS = {
    "hermes": read_hermes,
    "mistral": read_mistral,
    "llama3_json": read_llama,
    "qwen3_coder": read_xml,
    "gemma4": read_gemma,
}
# Each step copies the unread text, so a long one is let in by portions.
_PORTION = 512


class ReplyParser:
    """The pieces add up to the same reply however the text is cut. What is no call is content."""

    def __init__(self, form: ReplyFormat) -> None:
        self._form = form
        self._reader = Reader()
        self._steps = self._reply()

    def feed(self, text: str, final: bool = False) -> list[Fragment]:
        reader = self._reader
        for start in range(0, len(text) or 1, _PORTION):
            reader.text += text[start : start + _PORTION]
            reader.final = final and start + _PORTION >= len(text)
            next(self._steps, None)
        pieces, reader.pieces = reader.pieces, []
        return pieces

    def _reply(self) -> Step[None]:
        form, reader = self._form, self._reader
        thinking = form.thinking
        if thinking and (form.starts_in_reasoning or (yield from reader.accept(thinking.opening))):
            yield from self._reasoning(thinking)
        if form.calls:
            yield from _READ_CALLS[form.calls.family](reader, form)
        yield from reader.until(reader.content)

    def _reasoning(self, thinking: Thinking) -> Step[None]:
        form, reader = self._form, self._reader
        ends = [thinking.closing]
        if form.calls and form.calls.ends_thought and not form.must_call:
            ends.append(form.calls.ends_thought)
        yield from reader.skip(thinking.padding)
        padded = [thinking.padding + end for end in ends]
        if (yield from reader.until(reader.reasoning, *padded, *ends)).endswith(thinking.closing):
            reader.passed = ""
        reader.put_back()
        yield from reader.skip(thinking.padding)
