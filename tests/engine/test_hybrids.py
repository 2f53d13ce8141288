"""Where models with a sliding window or a recurrent state resume, and what that costs."""

from functools import cache

import pytest

from reprise import LLM, InvalidValue
from reprise.cache.boundaries import INTERVAL
from reprise.engine.request import RequestOptions
from tests.support import answers, ask, greedy, tokens

RECURRENT, WINDOWED = "qwen3_5_text", "gemma3_text"
either = pytest.mark.parametrize("family", [RECURRENT, WINDOWED])


@cache
def uncached(folder):
    return LLM(folder, enable_prefix_caching=False, speculation=False)


class Checked:
    """A model whose every answer is compared with a cold one."""

    def __init__(self, folder, **options):
        self.llm, self._cold = LLM(folder, **options), uncached(folder)
        self.pool = self.llm._engine.scheduler.pool

    def reused(self, *prompts, length=4):
        results = ask(self.llm, list(prompts), greedy(length))
        assert answers(results) == answers(ask(self._cold, list(prompts), greedy(length)))
        self.last = results[-1]
        return [result.num_cached_tokens for result in results]

    def render(self, messages, reply=True):
        tokenizer = self.llm.get_tokenizer()
        return tokenizer.apply_chat_template(messages, add_generation_prompt=reply)


@pytest.fixture
def start(babbler_family):
    return lambda family, **options: Checked(babbler_family(family), **options)


def conversation(count, edited=None):
    return [
        {
            "role": ("user", "assistant")[number % 2],
            "content": f"{'Now' if number == edited else 'Then'} came thing {number}. " * 9,
        }
        for number in range(count)
    ]


@either
def test_a_turn_that_repeats_the_reply_reuses_all_of_it(start, family):
    model, prompt = start(family), tokens(70)
    model.reused(prompt, length=30)
    for turn in range(3):
        history = prompt + model.last.outputs[0].token_ids
        prompt = history + tokens(21, turn)
        assert model.reused(prompt, length=30) == [len(history) - 1]


@either
def test_a_turn_that_rewrites_the_reply_reuses_up_to_the_last_boundary(start, family):
    model = start(family)
    model.reused(model.render(conversation(1)))
    for count in (3, 5, 7):
        (reused,) = model.reused(model.render(conversation(count)))
        assert reused >= len(model.render(conversation(count - 2), reply=False))


@either
def test_editing_the_eighth_message_of_ten_reuses_seven(start, family):
    model = start(family)
    model.reused(model.render(conversation(10)))
    (reused,) = model.reused(model.render(conversation(10, edited=7)))
    assert reused >= len(model.render(conversation(7), reply=False))


@either
@pytest.mark.parametrize("blocks", [None, 240])
def test_prompts_that_share_a_start_find_their_fork(start, family, blocks):
    model = start(family, num_gpu_blocks_override=blocks)
    prompts = [tokens(1500) + tokens(700, seed) for seed in range(1, 11)]
    assert min([model.reused(prompt, length=1)[0] for prompt in prompts][2:]) >= 1484
    assert bool(model.pool.evictions) == bool(blocks)


@either
@pytest.mark.parametrize(("shared", "own"), [(1500, 70), (400, 700)])
def test_a_burst_computes_its_shared_start_once(start, family, shared, own):
    prompts = [tokens(shared) + tokens(own, seed) for seed in range(1, 6)]
    assert start(family).reused(*prompts) == [0] + [shared] * 4


@either
def test_a_prompt_shorter_than_a_block_is_reused(start, family):
    model = start(family)
    assert model.reused(tokens(9)) + model.reused(tokens(9)) == [0, 8]


def test_a_long_text_has_states_at_intervals(start):
    model, text = start(RECURRENT), tokens(2 * INTERVAL + 500)
    model.reused(text)
    assert model.reused(text[: INTERVAL + 900]) == [INTERVAL]


def test_with_room_a_window_resumes_at_any_token(start):
    model, text = start(WINDOWED), tokens(900)
    model.reused(text)
    assert [model.reused([*text[:cut], 7])[0] for cut in (3, 41, 333, 899)] == [3, 41, 333, 899]


@pytest.mark.parametrize("family", [WINDOWED, "mistral"])
def test_under_pressure_windows_go_before_conversations_do(start, family):
    """Three conversations fit a pool that is too small for two of them whole."""
    model = start(family, num_gpu_blocks_override=150)
    chats = [tokens(1300, seed) for seed in range(3)]
    assert [model.reused(chat)[0] for chat in chats] == [0, 0, 0]
    assert [model.reused([*chat, 7, 8])[0] for chat in chats] == [1300] * 3
    # The middle has lost its windows, and gets them back when it is computed again.
    assert model.reused([*chats[0][:600], 7])[0] < 600
    assert model.reused([*chats[0][:600], 8]) == [600]


@either
def test_a_pin_keeps_its_prefix_resumable(start, family):
    model, kept = start(family, num_gpu_blocks_override=200), tokens(330)
    processor, engine = model.llm._processor, model.llm._engine
    list(engine.run([processor.request(kept, greedy(1), RequestOptions(retention=600))]))
    for seed in range(1, 9):
        model.reused(tokens(1500, seed), length=1)
    assert model.reused([*kept[:320], 7]) == [320]


@either
def test_a_buffer_of_the_budgets_size_passes_between_the_groups(start, family):
    model = start(family, kv_cache_memory_bytes="2M")
    buffer = model.llm._engine.runner._storage.buffer
    assert len(buffer) <= 2 << 20
    buffer[:] = b"\xff" * len(buffer)  # NaN, as another group's leftovers could be.
    for seed, length in enumerate([700] * 6 + [5] * 40 + [700] * 3):
        prompt = tokens(length, seed)
        model.reused(prompt, length=1)
        assert model.reused([*prompt, 7], length=1) == [length]


@either
def test_an_answer_that_is_drafted_from_the_cache_is_cached_whole(start, family, cheap_drafts):
    model, prompt = start(family), tokens(99)
    for length in 60, 80:
        model.reused(prompt, length=length)
    assert sum(model.llm._engine.draft_counts.accepted) > 50
    assert model.reused([*prompt, *model.last.outputs[0].token_ids, 7]) == [99 + 79]


def test_a_pool_with_no_room_for_states_says_so(babbler_family, caplog):
    LLM(babbler_family(RECURRENT), num_gpu_blocks_override=40)
    assert "Little can be reused" in caplog.text
    with pytest.raises(InvalidValue, match="--kv-cache-memory-bytes"):
        LLM(babbler_family(RECURRENT), num_gpu_blocks_override=4)
