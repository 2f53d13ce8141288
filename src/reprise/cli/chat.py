"""`reprise chat`"""

import re
import sys
from contextlib import closing, suppress
from typing import Any

from reprise.cli.serve import EngineFlags
from reprise.config import EngineConfig
from reprise.engine.delta import OutputCollector
from reprise.engine.engine import Engine
from reprise.engine.loader import load
from reprise.engine.observer import Observer, StepResult
from reprise.engine.request import Request, RequestOptions
from reprise.errors import GenerationError, InvalidValue
from reprise.text.chat.conversation import Conversation
from reprise.text.parsing.reply import ReplyParser

# Control characters, with which a model's text could command the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def chat(
    model: str,
    *,
    system_prompt: str | None = None,
    temperature: float | None = None,
    max_tokens: int | None = None,
    engine: EngineFlags = None,
) -> None:
    """Chat in the terminal, and see what each turn reuses.

    It needs no server. Ctrl-C ends an answer, and Ctrl-D the chat.

    Args:
        model: A folder, a GGUF file, or a Hugging Face name such as Qwen/Qwen3-8B-GGUF:Q4_K_M.
        system_prompt: Instructions that start the conversation.
        temperature: How random answers are. 0 is greedy. By default, the model's own.
        max_tokens: The longest answer. By default, as long as the context allows.
    """
    processor, loaded = load(model, engine or EngineConfig())
    if sys.stderr.isatty():
        loaded.observers.append(_PrefillProgress())
    params = processor.sampling_params(max_tokens, temperature=temperature)
    messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
    with suppress(ImportError):
        import readline  # noqa: F401  # Gives `input` editing keys and a history.
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if not (line := input("> " if sys.stdin.isatty() else "").strip()):
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                request = processor.chat(Conversation(asked), params, RequestOptions())
                messages = [*asked, _answer(loaded, request)]
            except (InvalidValue, GenerationError) as error:
                print(error, file=sys.stderr)


class _PrefillProgress(Observer):
    """Shows how far a prompt has come, if it takes several steps."""

    _shown = ""

    def on_step(self, step: StepResult) -> None:
        if self._shown:
            print(" " * len(self._shown), end="\r", file=sys.stderr)
        span = step.spans[0]
        total = len(span.sequence.chain.tokens)
        self._shown = "" if step.deltas else f"[{span.stop:,} of {total:,} prompt tokens read]"
        if self._shown:
            print(self._shown, end="\r", file=sys.stderr)


def _answer(engine: Engine, request: Request) -> dict[str, Any]:
    parser, message = ReplyParser(request.reply_format), {"content": "", "reasoning": ""}
    collector = OutputCollector([request])
    with suppress(KeyboardInterrupt), closing(engine.run([request])) as deltas:
        for delta in deltas:
            print(_CONTROL.sub("\ufffd", delta.text), end="", flush=True)
            for piece in parser.feed(delta.text, collector.add(delta).finished):
                message[piece.kind] += piece.text
    result = collector.outputs[request.id]
    if result.metrics.first_token_ts:
        print(
            f"\n[{result.num_cached_tokens} of {len(result.prompt_token_ids)} prompt tokens cached,"
            f" first token in {1000 * result.metrics.first_token_latency:.0f} ms]"
        )
    return {"role": "assistant", **message}
