"""A reply that the template will rewrite is computed again while the server is idle."""

import pytest

from reprise import LLM
from reprise.cache.chain import Chain
from reprise.cache.labels import Namespace
from reprise.engine.request import RawRequest, RequestOptions
from reprise.server.next_turn import _as_received
from tests.server.harness import MARKS, THINKS_BRIEFLY, cached, serving, wait_until
from tests.support import answers, ask, greedy, tokens, with_special_tokens
from tests.templates import TEMPLATES

QUESTION = {"role": "user", "content": "How is the weather in Oslo?"}
ANSWER = " ".join(f"On day {day} there is sleet." for day in range(12))
SAYS_IT = THINKS_BRIEFLY | {"structured_outputs": {"choice": [ANSWER]}, "max_tokens": 900}


def computed_ahead(server):
    return sum(s.value for s in server.samples() if s.name == "reprise:next_turn_tokens_total")


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_5_text", marks=pytest.mark.slow)])
def test_the_next_turn_hits_the_rewritten_reply_and_says_the_same(babbler_family, family, tmp_path):
    model = with_special_tokens(babbler_family(family), tmp_path, MARKS)
    flags, seconds = ("--chat-template", TEMPLATES["hermes"]), []
    for ahead in "--compute-next-turns", "--no-compute-next-turns":
        with serving(model, *flags, ahead) as server:
            first = server.chat([QUESTION], **SAYS_IT)
            assert first.choices[0].message.content == ANSWER
            if ahead == "--compute-next-turns":
                length = len(
                    server.http.post("/tokenize", json={"prompt": ANSWER}).json()["tokens"]
                )
                wait_until(lambda server=server, least=length: computed_ahead(server) >= least)
            assert server.metric("prompt_tokens_total") == first.usage.prompt_tokens
            assert server.metric("request_success_total") == 1
            history = [QUESTION, first.choices[0].message, QUESTION]
            seconds.append(server.chat(history, logprobs=True))
    warm, cold = seconds
    assert warm.choices == cold.choices
    assert cached(cold) < first.usage.prompt_tokens < first.usage.prompt_tokens + length - 3
    assert cached(warm) > first.usage.prompt_tokens + length - 3


class Predicting:
    """An engine whose every request is followed by one known turn."""

    TURN = tokens(20) + tokens(180, 1)

    def __init__(self, model, **options):
        self.llm = LLM(model, max_num_batched_tokens=512, **options)
        self.engine = self.llm._engine
        self.engine.compute_next_turns(lambda state: Chain(state.request.chain.root, self.TURN, 16))

    def converse(self):
        options = RequestOptions(raw_request=RawRequest("", {}))
        list(self.engine.run([self.llm._processor.request(tokens(20), greedy(60), options)]))

    def idle(self, tokens=1000):
        while self.engine.next_turns.has_work and self.engine.next_turns.computed < tokens:
            self.engine.next_turns.step()

    def reused(self, prompt):
        return ask(self.llm, [[*prompt, 7]], greedy(1))[0].num_cached_tokens


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_it_gives_way_to_a_request_and_goes_on_later(tiny_family, family):
    model = Predicting(tiny_family(family))
    model.converse()
    model.idle(48)
    model.reused(tokens(30, 2))
    assert model.engine.scheduler.pool.in_use == 0
    model.idle()
    assert model.engine.next_turns.computed <= len(model.TURN)
    (result,) = ask(model.llm, [prompt := [*model.TURN, 7]])
    assert result.num_cached_tokens == len(model.TURN)
    assert answers([result]) == answers(ask(LLM(tiny_family(family)), [prompt]))


def test_in_a_full_pool_it_takes_only_the_place_of_the_old_reply(tiny):
    model, other = Predicting(tiny, num_gpu_blocks_override=16), tokens(143, 3)
    model.reused(other)
    model.converse()
    model.idle()
    assert 32 <= model.engine.next_turns.computed < len(model.TURN) - 20
    assert model.reused(other) == len(other)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_whatever_room_there_is_it_evicts_nothing_else_and_nothing_in_vain(tiny_family, family):
    def outcome(blocks, length, idles):
        model = Predicting(tiny_family(family), num_gpu_blocks_override=blocks)
        model.reused(other := tokens(length, 3))
        model.converse()
        before = (pool := model.engine.scheduler.pool).evictions
        model.idle(1000 * idles)
        assert model.engine.next_turns.computed or pool.evictions == before
        return pool.match(Chain(Namespace().root, other, 16), length).tokens

    for blocks, length in (7, 10), (16, 200), (30, 32), (36, 32), (42, 90):
        if family == "llama" or blocks >= 30:
            assert outcome(blocks, length, True) == outcome(blocks, length, False)


def test_the_text_that_a_stop_has_cut_is_not_expected_back(babbler):
    llm, params = LLM(babbler), greedy(9)
    whole = ask(llm, "Hi", params)[0].outputs[0].text
    request = llm._processor.request("Hi", greedy(9, stop=[whole[-6:-3]]), RequestOptions())
    llm._engine.submit(request)
    state, text = llm._engine._requests[request], ""
    while llm._engine.has_work:
        text += "".join(delta.text for delta in llm._engine.step())
    assert _as_received(llm._processor, state) == text != whole


def test_a_reset_ends_it(tiny):
    model = Predicting(tiny)
    model.converse()
    model.idle(48)
    assert model.llm.reset_prefix_cache()
    model.idle()
    assert model.reused(model.TURN) == 0
