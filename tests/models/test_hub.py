"""The real client against a small Hub on this machine."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gguf
import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants

from reprise import LLM
from reprise.config import EngineConfig
from reprise.engine.opening import download
from reprise.errors import InvalidValue, ModelError
from reprise.models import size
from reprise.models.hub import open_model
from tests.models.gguf.files import rewritten
from tests.models.mistral import write_consolidated, write_tekken
from tests.support import SMALL, answers, ask, tokens

COMMIT = "c" * 40
HELLO = [{"role": "user", "content": "Hello"}]


class Hub(BaseHTTPRequestHandler):
    """Has one model, team/gated, for the holder of one token."""

    def do_GET(self):
        path, files = self.path.partition("?")[0], self.server.files
        self.server.asked.append(path)
        if path.startswith("/storage/"):
            self.send_file(files[path.removeprefix("/storage/")], {})
        elif "team/gated" not in path:
            self.reply(404, {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path and self.headers["Authorization"] != "Bearer hf_right":
            self.reply(401, {"X-Error-Code": "GatedRepo"})
        elif "/v9" in path:
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif "/resolve/" in path:
            name = path.split("/", 5)[5]
            if name not in files:
                self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
            elif self.headers["Range"]:  # The Hub keeps large files elsewhere.
                self.reply(302, {"Location": f"/storage/{name}"})
            else:
                self.send_file(files[name], {"X-Repo-Commit": COMMIT, "ETag": digest(files[name])})
                self.server.downloaded += [name] * (self.command == "GET")
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": digest(content)}
                for name, content in files.items()
            ]
            self.reply(200, {}, json.dumps(tree).encode())
        else:
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            info = {"id": "team/gated", "sha": COMMIT, "siblings": siblings}
            self.reply(200, {}, json.dumps(info).encode())

    do_HEAD = do_GET

    def send_file(self, content, headers):
        if (asked := self.headers["Range"]) and self.server.knows_ranges:
            first, last = map(int, asked.removeprefix("bytes=").split("-"))
            self.reply(206, headers, content[first : last + 1])
        else:
            self.reply(200, headers, content)

    def reply(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(babbler, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in babbler.iterdir()}
        server.files["pytorch_model.bin"] = b"The same weights again."
        server.asked, server.downloaded, server.knows_ranges = [], [], True

        def load(name, token="", revision=None):
            """What a new process says as it loads the model."""
            settings = {key: value for key, value in os.environ.items() if "HF_" not in key} | {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": str(tmp_path),
                "HF_TOKEN": token,
                "HF_HUB_DISABLE_TELEMETRY": "1",
            }
            code = f"import reprise; reprise.LLM({name!r}, revision={revision!r}); print('Loaded')"
            done = subprocess.run(
                [sys.executable, "-c", code], env=settings, capture_output=True, text=True
            )
            return done.stdout or done.stderr.splitlines()[-1]

        server.load = load
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture
def near(hub, tmp_path, monkeypatch):
    """The same Hub for this process, which is much quicker than starting another."""
    address = f"http://127.0.0.1:{hub.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    monkeypatch.setenv("HF_TOKEN", "hf_right")
    return hub


@pytest.fixture
def quantized(near, ggufs):
    """As unsloth lays a repository out, with the original's config but not its weights."""
    model, parts = (ggufs / "llama.gguf").read_bytes(), sorted(ggufs.glob("split-*"))
    near.files = {"config.json": near.files["config.json"]}
    near.files |= {f"M-{name}.gguf": model + name.encode() for name in ("Q4_K_M", "UD-Q4_K_XL")}
    near.files |= {f"Q8_0/M-Q8_0{part.name[5:]}": part.read_bytes() for part in parts}
    near.files |= {"mmproj-Q8_0.gguf": b"A tower.", "imatrix_unsloth.gguf": b"A matrix."}
    return near


def test_a_model_is_downloaded_once_and_then_starts_offline(hub):
    assert hub.load("team/gated", "hf_right") == "Loaded\n"
    assert not any(path.endswith(".bin") for path in hub.asked)
    hub.asked.clear()
    assert hub.load("team/gated") == "Loaded\n"
    assert hub.asked == []


def test_errors_say_what_to_do(hub):
    assert "Ask for access at https://huggingface.co/team/gated" in hub.load("team/gated")
    assert "Check the name" in hub.load("team/missing")
    assert "Check --revision" in hub.load("team/gated", "hf_right", "v9")
    assert "not a folder" in hub.load("./missing")


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    hub.files["config.json"] = b'{"model_type": "mamba"}'
    assert "mamba" in hub.load("team/gated", "hf_right")
    assert not any(path.endswith(".safetensors") for path in hub.asked)


def test_a_download_goes_by_its_name_and_a_folder_by_its_path(small, tmp_path):
    assert (open_model(str(small)).name, open_model(str(tmp_path)).name) == (SMALL, str(tmp_path))


@pytest.mark.parametrize(
    ("choice", "fetched"),
    [
        ("", ["M-Q4_K_M.gguf"]),
        (":ud-q4_k_xl", ["M-UD-Q4_K_XL.gguf"]),
        ("/M-UD-Q4_K_XL.gguf", ["M-UD-Q4_K_XL.gguf"]),
        (":Q8_0", [f"Q8_0/M-Q8_0-0000{part}-of-00003.gguf" for part in "123"]),
    ],
)
def test_only_the_chosen_gguf_is_downloaded_and_only_once(quantized, ggufs, choice, fetched):
    expected = answers(ask(LLM(ggufs / "llama.gguf"), [tokens(200)]))
    assert answers(ask(LLM("team/gated" + choice), [tokens(200)])) == expected
    assert quantized.downloaded == fetched
    quantized.asked.clear()
    assert answers(ask(LLM("team/gated" + choice), [tokens(200)])) == expected
    assert open_model("team/gated" + choice).name == f"team/gated/{fetched[0]}"
    assert quantized.asked == []


@pytest.fixture
def with_tower(near, mmprojs):
    model, tower = (path.read_bytes() for path in sorted((mmprojs / "smolvlm").iterdir()))
    near.files = {"Q8_0/M-Q8_0.gguf": model, "mmproj-Q8_0.gguf": tower, "mmproj-F16.gguf": tower}
    return near


def tower_digest(**options):
    features = LLM("team/gated", **options)._engine.features
    return features and features.vision.digest


def test_an_mmproj_file_is_downloaded_once_and_only_if_it_is_wanted(with_tower, monkeypatch):
    assert not tower_digest(language_model_only=True)
    assert not any("mmproj" in path for path in with_tower.asked)
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert not tower_digest()
    assert (digest := tower_digest())
    assert with_tower.downloaded == ["Q8_0/M-Q8_0.gguf", "mmproj-F16.gguf"]
    with_tower.asked.clear()
    assert tower_digest() == digest
    assert with_tower.asked == []


def test_an_mmproj_file_that_does_not_fit_is_not_downloaded(with_tower, mmprojs, caplog):
    del with_tower.files["mmproj-Q8_0.gguf"]
    with_tower.files["mmproj-F16.gguf"] = (mmprojs / "gemma3/mmproj-BF16.gguf").read_bytes()
    assert not tower_digest()
    assert "made for another model" in caplog.text
    assert with_tower.downloaded == ["Q8_0/M-Q8_0.gguf"]


def test_a_repository_without_an_mmproj_file_is_asked_once(with_tower):
    with_tower.files = {"M-Q8_0.gguf": with_tower.files["Q8_0/M-Q8_0.gguf"]}
    assert not tower_digest()
    with_tower.asked.clear()
    assert not tower_digest()
    assert with_tower.asked == []


def test_without_q4_k_m_the_choices_are_listed_or_the_only_one_taken(quantized, monkeypatch):
    del quantized.files["M-Q4_K_M.gguf"]
    with pytest.raises(ModelError, match=r"no Q4_K_M. Choose one of these.*: UD-Q4_K_XL, Q8_0\.$"):
        LLM("team/gated")
    del quantized.files["M-UD-Q4_K_XL.gguf"]
    LLM("team/gated")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_model("team/gated").name.endswith("Q8_0-00001-of-00003.gguf")
    with pytest.raises(ModelError, match="could not be downloaded"):
        LLM("team/gated:Q6_K")


def test_a_gguf_starts_offline_though_a_later_commit_was_fetched_since(quantized, monkeypatch):
    LLM("team/gated:Q4_K_M")
    monkeypatch.setitem(globals(), "COMMIT", "d" * 40)
    LLM("team/gated:Q8_0")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_model("team/gated:Q4_K_M").path.parts[-2:] == ("c" * 40, "M-Q4_K_M.gguf")


def test_safetensors_are_preferred_unless_gguf_is_asked_for(near, ggufs):
    near.files["M-Q8_0.gguf"] = (ggufs / "llama.gguf").read_bytes()
    assert open_model("team/gated").spec().quantization is None
    LLM("team/gated", load_format="gguf")
    assert near.downloaded[-1] == "M-Q8_0.gguf"


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_a_gguf_is_looked_into_without_downloading_it(quantized, ggufs, knows_ranges):
    quantized.knows_ranges = knows_ranges
    remote, local = open_model("team/gated:Q8_0"), open_model(str(ggufs / "llama.gguf"))
    assert remote.spec() == local.spec()
    assert remote.tokenizer().encode("Hello") == local.tokenizer().encode("Hello")
    assert quantized.downloaded == []


def test_a_gguf_that_cannot_run_is_not_downloaded(quantized, ggufs, tmp_path, monkeypatch):
    other = rewritten(ggufs / "llama.gguf", tmp_path / "m.gguf", {"general.architecture": "mamba"})
    quantized.files["M-Q4_K_M.gguf"] = other.read_bytes()
    with pytest.raises(ModelError, match="'mamba' is not supported"):
        LLM("team/gated")
    del quantized.files["Q8_0/M-Q8_0-00002-of-00003.gguf"]
    with pytest.raises(ModelError, match="lacks Q8_0/M-Q8_0-00002"):
        LLM("team/gated:Q8_0")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(ModelError, match="Ask for access"):
        LLM("team/gated:Q4_K_XL")
    assert quantized.downloaded == []


def test_a_gguf_too_large_is_refused_with_the_files_that_fit(quantized, monkeypatch):
    monkeypatch.setattr(size, "memory_bytes", lambda: (130_000, 0))
    quantized.files["M-Q4_0.gguf"] = bytes(80_000)
    with pytest.raises(ModelError, match=r"needs .* would fit: team/gated:Q4_0 \([^)]*\), any"):
        LLM("team/gated")
    # Two bits widen to more than four, so that file is no way out.
    monkeypatch.setattr(size, "memory_bytes", lambda: (70_000, 0))
    quantized.files["M-Q2_K.gguf"] = bytes(40_000)
    with pytest.raises(ModelError, match="would fit: any"):
        LLM("team/gated")
    assert quantized.downloaded == []


def test_safetensors_too_large_are_refused_before_the_download(near, monkeypatch):
    monkeypatch.setattr(size, "memory_bytes", lambda: (8 << 30, 0))
    llama_8b = {"model_type": "llama", "vocab_size": 128256, "intermediate_size": 14336}
    near.files["config.json"] = json.dumps(llama_8b | {"num_key_value_heads": 8}).encode()
    said = r"needs 15.0 GiB .* has 8.0 GiB of memory. What would fit: a Q4_K_M GGUF \(4.6 GiB\)"
    with pytest.raises(ModelError, match=said):
        LLM("team/gated")
    assert "model.safetensors" not in near.downloaded


def test_a_name_means_the_same_whatever_else_is_downloaded(near, ggufs):
    near.files["M-Q4_K_M.gguf"] = (ggufs / "llama.gguf").read_bytes()
    LLM("team/gated:Q4_K_M")
    assert open_model("team/gated").spec().quantization is None


def test_a_gguf_beside_the_originals_small_files_is_found_offline(near, ggufs):
    del near.files["model.safetensors"]
    near.files["M-Q4_K_M.gguf"] = (ggufs / "llama.gguf").read_bytes()
    LLM("team/gated")
    huggingface_hub.snapshot_download("team/gated")
    near.asked.clear()
    assert (open_model("team/gated").path.name, near.asked) == ("M-Q4_K_M.gguf", [])


def test_a_tokenizer_may_come_alone_and_has_its_own_revision(near, ggufs):
    del near.files["config.json"], near.files["model.safetensors"]
    assert (
        len(LLM(ggufs / "llama.gguf", revision="v9", tokenizer="team/gated").get_tokenizer()) > 9999
    )


def test_what_a_header_shows_is_refused_before_the_download(quantized, ggufs, tmp_path):
    scale = "blk.0.attn_q.scale", gguf.GGMLQuantizationType.F32, np.ones(1, np.float32)
    for cause, changes in (
        ("pre-tokenizer", {"changes": {"tokenizer.ggml.pre": "rare"}}),
        ("NVFP4", {"extra": [scale]}),
    ):
        path = rewritten(ggufs / "llama.gguf", tmp_path / f"{len(cause)}.gguf", **changes)
        quantized.files["M-Q4_K_M.gguf"] = path.read_bytes()
        with pytest.raises(ModelError, match=cause):
            LLM("team/gated")
    assert quantized.downloaded == []


@pytest.mark.parametrize("name", ["x" * 300, "typo/llama.gguf", "{}/llama.gguf:Q8_0"])
def test_a_mistaken_name_is_refused_without_asking_the_hub(near, ggufs, name):
    with pytest.raises(ModelError, match=r"too long|Check the path|names no model"):
        LLM(name.format(ggufs))
    assert near.asked == []


def weights_among(names):
    return [name for name in names if name.endswith(".safetensors")]


@pytest.fixture
def mistral(near, small, tiny_family, tmp_path):
    """As Mistral lays a repository out: the weights in two formats, and only tekken.json."""
    original = tiny_family("mistral")
    own = write_tekken(write_consolidated(original, tmp_path / "own"), small, 13)
    near.files = {path.name: path.read_bytes() for path in (*original.iterdir(), *own.iterdir())}
    return near


@pytest.mark.parametrize(
    ("lacking", "fetched"),
    [
        ([], "model.safetensors"),
        (["model.safetensors"], "consolidated.safetensors"),
        (["model.safetensors", "config.json"], "consolidated.safetensors"),
    ],
)
def test_one_of_mistrals_two_formats_is_downloaded_once(mistral, lacking, fetched):
    mistral.files = {name: data for name, data in mistral.files.items() if name not in lacking}
    for _ in range(2):
        mistral.asked.clear()
        tokenizer = LLM("team/gated", load_format="mistral").get_tokenizer()
        assert tokenizer.apply_chat_template(HELLO, tokenize=False) == "<s>[INST]Hello[/INST]"
    assert (weights_among(mistral.downloaded), mistral.asked) == ([fetched], [])


def test_what_another_program_downloaded_is_used_only_without_the_hub(mistral, monkeypatch):
    huggingface_hub.snapshot_download("team/gated", ignore_patterns="model.safetensors")
    assert open_model("team/gated").shards()[0].name == "model.safetensors"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_model("team/gated").weight_files()[0].name == "consolidated.safetensors"


@pytest.mark.parametrize("had_the_rest", [False, True])
def test_a_template_in_chat_template_json(near, had_the_rest):
    near.files["tokenizer_config.json"] = b"{}"
    near.files["chat_template.json"] = b'{"chat_template": "{{ messages[0].content }}!"}'
    if had_the_rest:
        huggingface_hub.snapshot_download("team/gated", ignore_patterns="chat_template.json")
    assert LLM("team/gated").get_tokenizer().apply_chat_template(HELLO, tokenize=False) == "Hello!"


def test_a_model_without_a_template_starts_without_the_hub(near):
    near.files["tokenizer_config.json"] = b"{}"
    LLM("team/gated")
    near.asked.clear()
    assert (LLM("team/gated").get_tokenizer().chat_template, near.asked) == (None, [])


ADAPTER = {
    "adapter_config.json": b'{"base_model_name_or_path": "team/base"}',
    "adapter_model.safetensors": b"Its weights.",
    "model.safetensors": None,
}
NO_TOKENIZER = {"tokenizer.json": None, "tokenizer_config.json": None}


@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ({"hf_quant_config.json": b'{"quantization": {"quant_algo": "W2"}}'}, {}, "(?i)W2"),
        ({"tokenizer.json": None, "tokenizer.model": b"?"}, {}, "tokenizer.json is missing"),
        (NO_TOKENIZER | {"tokenizer.model.v3": b"?"}, {}, "tokenizer.json is missing"),
        (NO_TOKENIZER | {"tekken.json": b"{}"}, {}, "tekken.json"),
        ({"tokenizer.json": b"{}"}, {}, "Cannot read .*tokenizer.json"),
        ({"generation_config.json": b'{"top_p": 7}'}, {}, "top_p"),
        ({}, {"chat_template": "{% if %}"}, "line 1 of the chat template"),
        ({}, {"tokenizer": "./missing"}, "not a folder"),
        (ADAPTER, {}, "an adapter for team/base"),
        (ADAPTER | {"config.json": None}, {}, "an adapter for team/base"),
    ],
)
def test_a_refusal_comes_before_the_weights(near, changes, options, reason):
    near.files = {name: data for name, data in (near.files | changes).items() if data}
    with pytest.raises(ModelError, match=reason):
        LLM("team/gated", **options)
    with pytest.raises(ModelError, match=reason):  # As a fleet starts.
        download(open_model("team/gated"), EngineConfig(**options), copies=2)
    assert weights_among(near.downloaded) == []


def test_a_context_too_long_is_refused_before_the_weights(near):
    with pytest.raises(InvalidValue, match="only 8192 positions"):
        download(open_model("team/gated"), EngineConfig(max_model_len=9000), copies=2)
    with pytest.raises(InvalidValue, match="too few for a context of 4000"):
        LLM("team/gated", max_model_len=4000, kv_cache_memory_bytes="64K")
    assert weights_among(near.downloaded) == []
