"""A fleet whose model is a GGUF, of which the gateway reads just the tokenizer."""

import pytest

from reprise import LLM
from reprise.bench.launch import launch
from tests.server.harness import cached, serving
from tests.support import greedy


@pytest.mark.slow
def test_a_fleet_answers_as_the_library_does(island, ggufs):
    path, messages = ggufs / "wide.gguf", [{"role": "user", "content": "Hello world. " * 20}]
    (result,) = LLM(path).chat(messages, greedy(8, ignore_eos=False), use_tqdm=False)
    with serving(path, "--replicas", "1", start=launch) as fleet:
        first, second = (fleet.chat(messages, max_tokens=8) for _ in range(2))
        fleet.launched.process.terminate()
        assert fleet.launched.process.wait(100) == 0
    assert first.choices[0].message.content == result.outputs[0].text
    assert cached(second) == len(result.prompt_token_ids) - 1
