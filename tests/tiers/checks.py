from functools import cache

from reprise import LLM
from tests.support import answers, ask, tokens

P = tokens(200)
WHOLE = 192  # Its whole blocks.


@cache
def _cold(model, prompt):
    return answers(ask(LLM(model, enable_prefix_caching=False), [list(prompt)]))


def reused(llm, model, prompt=P, **more):
    """The cached tokens of a prompt, once its answer is known to be the cold one."""
    (result,) = ask(llm, {"prompt_token_ids": prompt, **more})
    assert answers([result]) == _cold(model, tuple(prompt))
    return result.num_cached_tokens


def counts(llm):
    return next(iter(llm._engine.tiers)).counts
