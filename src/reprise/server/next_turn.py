"""Telling how a conversation's next prompt will start, from a request's body and its reply."""

import logging
from dataclasses import replace

from reprise.cache.chain import Chain
from reprise.engine.branch import RequestState
from reprise.engine.input_processor import InputProcessor
from reprise.errors import InvalidValue
from reprise.server.protocols.completions import CompletionBody
from reprise.server.protocols.detection import parse_body
from reprise.text.chat.cache_control import with_user_text
from reprise.text.chat.conversation import Message
from reprise.text.parsing.reply import ReplyParser

log = logging.getLogger(__name__)


def predict_next_turn(processor: InputProcessor, state: RequestState) -> Chain | None:
    """None unless the template will rewrite the reply, or a turn before it."""
    try:
        return _rewritten(processor, state)
    except InvalidValue:  # The template refuses it, or it no longer fits the context.
        return None
    except Exception:  # Nobody has asked for this work, so it must not stop the engine.
        log.exception("The next turn cannot be predicted.")
        return None


def _rewritten(processor: InputProcessor, state: RequestState) -> Chain | None:
    request, (url, fields) = state.request, state.request.own_raw_request
    if request.pictures or not request.prompt or request.options.truncate:
        return None
    if isinstance(body := parse_body(fields, url), CompletionBody):
        return None
    text, root = _as_received(processor, state), request.chain.root
    asked = processor.fitted(body.conversation(), body.answer_limit, root)
    if asked.continue_final_message or not (reply := _as_message(text, state)):
        return None
    answered = replace(asked, messages=[*asked.messages, reply])
    if processor.render(with_user_text(answered, "?"))[0].startswith(
        request.prompt + text.rstrip()
    ):
        return None
    start = processor.prefix(answered, request.options)
    return processor.chain(start, start.tokens, root)


def _as_received(processor: InputProcessor, state: RequestState) -> str:
    (branch,), params = state.branches, state.request.params
    stop = None if params.include_stop_str_in_output else branch.stop_reason
    said = branch.token_ids[:-1] if isinstance(stop, int) else branch.token_ids
    said = [token for token in said if token not in state.request.end_tokens]
    text = processor.tokenizer.decode(said, params.skip_special_tokens)
    return text.rpartition(stop)[0] if isinstance(stop, str) else text


def _as_message(text: str, state: RequestState) -> Message | None:
    """As a client would send it back. A turn that calls a tool is restored as it was written."""
    fragments = ReplyParser(state.request.reply_format).feed(text, final=True)
    texts = {
        kind: "".join(fragment.text for fragment in fragments if fragment.kind == kind)
        for kind in ("content", "reasoning")
    }
    calls = any(fragment.kind == "call" for fragment in fragments)
    return None if calls or not texts["content"] else {"role": "assistant", **texts}
