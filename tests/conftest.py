import gc
import os
import shutil
import signal
import tarfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from playwright.sync_api import sync_playwright

from reprise import LLM
from reprise.backends.cpu import _native
from reprise.engine import device
from reprise.engine.speculation.prices import RowPrices
from reprise.engine.speculation.speculator import Speculator
from reprise.models.hub import locate
from tests.support import HARMONY_TAGS, SMALL, TAGS, with_special_tokens, write_model
from tests.tiers.valkey_server import Valkey

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if torch.cuda.is_available():
    torch.cuda.init()
else:
    os.environ["TRITON_INTERPRET"] = "1"
# Only a test that asks for the GPU gets it. To the rest and their servers, auto means the CPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
device.count_gpus = lambda: 0
# In this process, drafts keep their first price, so that no test depends on how long a step took.
Speculator.on_step = lambda self, step: None
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    # Each core has a worker already. The tests of kernels and of threads ask for more.
    os.environ.setdefault("REPRISE_CPU_THREADS", "1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
# A shell starts a job in the background with Ctrl-C ignored, and its children inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
collect_ignore = [] if find_spec("triton") else ["backends/cuda"]  # There is none for macOS.
BEST, *OTHER_INSTRUCTION_SETS = _native.instruction_sets()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The quick tests need nothing that pip does not install."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if {"page", "store"} & {*item.fixturenames} or parameters.get("tier") == "valkey":
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """PyTorch and the clients make a million objects, which each full collection would walk."""
    gc.freeze()


@pytest.fixture(scope="session")
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def small():
    """The folder of a real model."""
    return locate(SMALL)


@pytest.fixture(scope="session")
def small_llm(small):
    return LLM(small, max_model_len=2048, kv_cache_memory_bytes="256M")


@pytest.fixture(scope="session")
def tiny_family(tmp_path_factory):
    """Makes a random model of a family, with 300 tokens and no tokenizer."""
    return cache(lambda family: write_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def tiny(tiny_family):
    return tiny_family("llama")


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Makes a random model that reads pictures, with a tokenizer of single bytes."""
    from tests.pictures.models import KINDS, write_seeing_model

    return cache(lambda name: write_seeing_model(tmp_path_factory.mktemp(name), KINDS[name]))


@pytest.fixture(scope="session")
def ggufs(tmp_path_factory):
    """A folder of tiny random models, as llama.cpp converted and quantized them."""
    folder = tmp_path_factory.mktemp("ggufs")
    with tarfile.open(Path(__file__).parent / "fixtures/gguf/models.tar.xz") as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


@pytest.fixture(scope="session")
def mmprojs(tmp_path_factory):
    """A folder for each of some tiny models that read pictures, as llama.cpp converted them."""
    folder = tmp_path_factory.mktemp("mmprojs")
    with tarfile.open(Path(__file__).parent / "fixtures/gguf/mmproj.tar.xz") as archive:
        for member in archive:
            (folder / member.name).parent.mkdir(exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


@pytest.fixture(scope="session")
def babbler_family(tmp_path_factory, small):
    """Makes a random model with a real tokenizer. It talks nonsense, quickly."""

    @cache
    def make(family):
        options = {"vocab_size": 49152, "max_position_embeddings": 8192, "eos_token_id": 2}
        folder = write_model(tmp_path_factory.mktemp("babbler"), family, **options)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            (folder / name).write_bytes((small / name).read_bytes())
        return folder

    return make


@pytest.fixture(scope="session")
def babbler(babbler_family):
    return babbler_family("llama")


@pytest.fixture(scope="session")
def tagged(babbler, tmp_path_factory):
    """The random model, with the special tokens that Qwen3.5 and Gemma 4 have."""
    return with_special_tokens(babbler, tmp_path_factory.mktemp("tagged"), TAGS)


@pytest.fixture(scope="session")
def harmonious(babbler, tmp_path_factory):
    """The same with those of gpt-oss."""
    return with_special_tokens(babbler, tmp_path_factory.mktemp("harmonious"), HARMONY_TAGS)


@pytest.fixture(
    params=[BEST, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_INSTRUCTION_SETS)]
)
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("REPRISE_CPU_THREADS", "2")
    monkeypatch.setenv("REPRISE_CPU_ISA", request.param)
    return request.param


@pytest.fixture
def cheap_drafts(monkeypatch):
    """Nearly every guess is then checked."""
    monkeypatch.setattr(RowPrices, "of", lambda self, sequences: 0.01)


@pytest.fixture
def page():
    """A tab of the system's Chromium, in which any error fails the test."""
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("Chromium is not installed.")
    with sync_playwright() as playwright:
        tab, errors = playwright.chromium.launch(executable_path=chromium).new_page(), []
        tab.on("pageerror", lambda error: errors.append(error))
        yield tab
    assert errors == []


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "notes"))
    server = Valkey(tmp_path)
    yield server
    server.kill()


@pytest.fixture(params=["disk", "valkey"])
def tier(request, tmp_path):
    """The options for each kind of tier."""
    if request.param == "disk":
        return {"cache_dir": str(tmp_path / "cache")}
    return {"cache_url": request.getfixturevalue("store").url}
