"""The laws, with adapters."""

import json
import shutil
from dataclasses import replace

import pytest
from safetensors.numpy import load_file, save_file

from reprise import LLM, InvalidValue, LoRARequest
from reprise.cache.labels import Namespace
from reprise.engine.migration import migrate
from tests.adapters.training import write_adapter
from tests.support import answers, greedy, tokens, write_model

WEIGHTS = "adapter_model.safetensors"


def load(model, **options):
    return LLM(model, **{"enable_lora": True, "kv_cache_memory_bytes": "20M"} | options)


def ask(llm, prompts, adapters):
    return llm.generate(prompts, greedy(), use_tqdm=False, lora_request=adapters)


@pytest.mark.parametrize(
    "options",
    [
        {"max_loras": 3},
        {"max_loras": 2, "max_num_batched_tokens": 23, "max_lora_rank": 64},
        {"max_loras": 1, "num_gpu_blocks_override": 12},
    ],
    ids=str,
)
def test_an_answer_is_the_same_alone_and_in_any_batch(tiny, adapters, instruction_set, options):
    each = [*adapters, None] * 3
    prompts = [tokens(30) + tokens(5 * n, n) for n in range(len(each))]
    lone = load(tiny, enable_prefix_caching=False)
    alone = [answers(ask(lone, [p], own))[0] for p, own in zip(prompts, each, strict=True)]
    assert answers(ask(load(tiny, **options), prompts, each)) == alone


@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}], ids=str)
def test_the_base_model_is_the_same_with_room_for_adapters(tiny, options):
    plain, roomy = (load(tiny, enable_lora=on, **options) for on in (False, True))
    assert answers(ask(plain, [tokens(50)], None)) == answers(ask(roomy, [tokens(50)], None))
    assert plain._engine.runner.arithmetic == roomy._engine.runner.arithmetic


def test_different_adapters_share_a_step_up_to_the_limit(tiny, adapters):
    llm, widest = load(tiny, max_loras=2), []
    launch = llm._engine.runner.launch
    llm._engine.runner.launch = lambda b: widest.append({*b.adapters}) or launch(b)
    results = ask(llm, [tokens(9)] * 4, [*adapters, None])
    assert max(widest, key=len) == {0, 1, 2}
    assert [result.lora_request for result in results] == [*adapters, None]


def test_the_cache_knows_an_adapter_by_its_weights_and_not_its_name(tiny, adapters, tmp_path):
    llm, prompt, (first, second, _) = load(tiny), [tokens(50)], adapters
    own = LoRARequest("own", 1, shutil.copytree(first.path, tmp_path / "own"))

    def cached(adapter):
        return ask(llm, prompt, adapter)[0].num_cached_tokens

    assert [cached(None), cached(first), cached(first), cached(own)] == [0, 0, 49, 49]
    shutil.copytree(second.path, own.path, dirs_exist_ok=True)
    assert cached(own) == 0
    assert answers(ask(llm, prompt, own)) == answers(ask(load(tiny), prompt, second))


def test_no_salt_passes_for_an_adapter():
    digest = "ab" * 32
    spaces = [Namespace("", None, digest), Namespace("", digest), Namespace(digest), Namespace()]
    spaces += [Namespace("", "salt", digest), Namespace("key", None, digest)]
    assert len({space.root for space in spaces}) == len(spaces)


def test_an_adapters_blocks_outlast_a_restart_but_not_a_migration(tiny, adapters, tmp_path):
    prompts, each = [tokens(50)] * 2, [adapters[0], None]
    ask(load(tiny, cache_dir=tmp_path), prompts, each)
    assert [r.num_cached_tokens for r in ask(load(tiny, cache_dir=tmp_path), prompts, each)] == [
        48
    ] * 2
    other = load(tiny, cache_dir=tmp_path, dtype="float32")
    migrate(other._processor, other._engine, iter)
    after = ask(load(tiny, cache_dir=tmp_path, dtype="float32"), prompts, each)
    assert [result.num_cached_tokens for result in after] == [0, 48]
    assert answers(after) == answers(ask(load(tiny, dtype="float32"), prompts, each))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"bias": "all"}, "bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"next_years_option": 2}, "next_years_option"),
        ({"lora_alpha": "big"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
    ],
)
def test_an_option_that_is_lacking_is_refused_by_name(tiny, adapters, tmp_path, changes, cause):
    config = shutil.copytree(adapters[0].path, tmp_path / "a") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(InvalidValue, match=f"adapter mine: {cause}"):
        ask(load(tiny), [tokens(5)], LoRARequest("mine", 1, config.parent))


def test_an_adapter_that_does_not_fit_is_refused_with_the_cause(tiny, adapters, tmp_path):
    other = write_model(tmp_path / "other", "llama", hidden_size=48)
    damaged = shutil.copytree(adapters[0].path, tmp_path / "damaged")
    tensors = load_file(damaged / WEIGHTS)
    save_file({name: own * float("nan") for name, own in tensors.items()}, damaged / WEIGHTS)
    llm = load(tiny, max_lora_rank=8)
    for adapter, cause in [
        (write_adapter(tmp_path / "a", other), f"for another model.*trained on '{other}'"),
        (write_adapter(tmp_path / "b", tiny, target_modules=["lm_head"]), "lm_head"),
        (adapters[1], "its rank is 16, which is above 8"),
        (replace(adapters[0], lora_path=damaged), "is not finite"),
        (replace(adapters[0], lora_path=tiny), "adapter_config.json"),
        (replace(adapters[0], lora_path="./nowhere"), "is not a folder"),
        (replace(adapters[0], lora_name="a,b"), "no comma"),
    ]:
        with pytest.raises(InvalidValue, match=cause):
            ask(llm, [tokens(5)], adapter)
    with pytest.raises(InvalidValue, match="need enable_lora"):
        ask(load(tiny, enable_lora=False), [tokens(5)], adapters[0])
