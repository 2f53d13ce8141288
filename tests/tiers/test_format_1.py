"""What was stored in format 1 opens, whole. The fixture must never be made again.

It holds PROMPT unsalted and under the salt "a", as cpu1-portable-16bit computed it for the model
beside it, and a pin on its first 32 tokens that does not expire.
"""

import json
import shutil
from pathlib import Path

import pytest

from reprise import LLM
from reprise.server.cache_api.inventory import Inventory
from tests.processes import run_reprise
from tests.support import answers, ask

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"
MODEL = FIXTURE / "model"
PROMPT = [(7 * n) % 32 for n in range(50)]
PROMPTS = [{"prompt_token_ids": PROMPT, "cache_salt": salt} for salt in (None, "a")]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURE / "cache", tmp_path / "cache")


def cache(*arguments):
    return run_reprise("cache", *arguments).stdout


def check_served(folder, **options):
    llm = LLM(MODEL, cache_dir=folder, **options)
    results = ask(llm, PROMPTS)
    assert [result.num_cached_tokens for result in results] == [48, 48]
    assert answers(results) == answers(ask(LLM(MODEL, **options), PROMPTS))
    assert [len(pin.chain.tokens) for pin in llm._engine.retention.pins.of()] == [32]


def test_an_old_folder_is_served_in_its_own_arithmetic(folder, monkeypatch):
    """If the answers differ, the kernels have changed and KERNEL_VERSION has not."""
    monkeypatch.setenv("REPRISE_CPU_ISA", "portable")
    check_served(folder)


def test_in_another_arithmetic_it_is_listed_and_can_be_migrated(folder, caplog):
    llm = LLM(MODEL, cache_dir=folder, dtype="float32")
    assert "96 tokens of another arithmetic" in caplog.text
    listed = Inventory(llm._engine, "", "").listing()["prefixes"]
    assert [(p["tokens"], p["other_arithmetic"]) for p in listed[:2]] == [
        (48, "cpu1-portable-16bit")
    ] * 2
    assert llm._engine.tiers.find("", llm._engine.retention.pins.of()[0].chain).blocks == 0

    options = MODEL, "--cache-dir", folder, "--dtype", "float32"
    assert cache("migrate", *options) == "Recomputed 96 tokens.\n"
    assert cache("migrate", *options) == "Recomputed 0 tokens.\n"
    (stored,) = json.loads(cache("ls", "--cache-dir", folder, "--json"))["stored"]
    assert (stored["tokens"], stored["arithmetic"].endswith("32bit")) == (96, True)
    check_served(folder, dtype="float32")


def test_a_folder_can_be_emptied_without_a_server(folder):
    assert "96 tokens" in cache("ls", "--cache-dir", folder)
    cache("clear", "--cache-dir", folder)
    assert cache("ls", "--cache-dir", folder) == ""


def test_listing_a_damaged_folder_leaves_it_alone(folder):
    (folder / "blocks-1.sqlite").write_text("garbage" * 99)
    assert run_reprise("cache", "ls", "--cache-dir", folder, check=False).returncode
    assert (folder / "blocks-1.sqlite").exists()
