"""An arithmetic's name stands for its bits, since stored blocks are served by that name.

If a digest here differs, a change has altered results: raise KERNEL_VERSION, and record the new
names' digests. tests/native/test_arm.py does the same for NEON.
"""

import hashlib
import json
from pathlib import Path

import pytest

from reprise import LLM
from tests.support import ask, greedy, tiny_config, tokens

DIGESTS = json.loads(Path(__file__).with_name("digests.json").read_text())
# Between them, these two use every kernel.
FAMILIES = "gemma4_text", "qwen3_5_moe_text"


def digest_of_logits(folder, **options):
    digest = hashlib.sha256()
    for family in FAMILIES:
        tiny_config(family).save_pretrained(folder / family)
        llm = LLM(folder / family, load_format="dummy", kv_cache_memory_bytes="20M", **options)
        runner = llm._engine.runner

        def launch(batch, launch=runner.launch):
            outcome = launch(batch)()
            digest.update(outcome.logits.tobytes())
            return lambda: outcome

        runner.launch = launch
        ask(llm, [tokens(300)], greedy(2))
    return runner.arithmetic, digest.hexdigest()[:16]


@pytest.mark.parametrize("options", [{}, {"dtype": "float32"}, {"quantization": "int8"}], ids=str)
def test_an_arithmetic_gives_the_bits_that_it_always_gave(tmp_path, instruction_set, options):
    if instruction_set == "neon":
        pytest.skip("NEON's digests are in tests/native/test_arm.py.")
    arithmetic, digest = digest_of_logits(tmp_path, **options)
    assert digest == DIGESTS[arithmetic]
