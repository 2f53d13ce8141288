"""Records a release for the tests beside this file. A recording is never made again.

Point `traffic.RELEASE` at a new folder, and run `python -m tests.compatibility.record` with the
release installed. Write vllm-flags.txt and llm-keywords.json by hand, since no help lists them.
"""

import json
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import msgspec
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.compatibility import surface, traffic
from tests.compatibility.traffic import RELEASE
from tests.support import write_model
from tests.tiers.valkey_server import Valkey

SIZES = {"vocab_size": 258, "hidden_size": 8, "intermediate_size": 8, "head_dim": 8}
SIZES |= {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 2}
SIZES |= {"tie_word_embeddings": True, "eos_token_id": 257}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20}
RECURRENT = {"layer_types": ["linear_attention", "full_attention"]}
RECURRENT |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
RECURRENT |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
FAMILIES = {
    "full": ("llama", {"num_hidden_layers": 1}),
    "sliding": ("gemma3_text", SLIDING),
    "recurrent": ("qwen3_5_text", RECURRENT),
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_byte_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config = {"eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def record_model(model, scratch):
    family, options = FAMILIES[model]
    write_byte_tokenizer(write_model(RELEASE / "models" / model, family, **SIZES | options))
    log, cache, store = RELEASE / "logs" / f"{model}.jsonl", scratch / "cache", Valkey(scratch)
    # Laid out as a download, so that the cache holds the model's name and not its path.
    download = scratch / f"models--tiny--{model}" / "snapshots" / "main"
    shutil.copytree(RELEASE / "models" / model, download)
    try:
        flags = "--cache-dir", cache, "--cache-url", store.url, "--request-log", log
        with traffic.serving(model, *flags, folder=download) as client:
            expected = {"cold": traffic.send_requests(client)}
        (RELEASE / "valkey" / f"{model}.msgpack").write_bytes(msgspec.msgpack.encode(store.dump()))
        copy = shutil.copytree(cache, scratch / model)
        for tier, flags in ("disk", ("--cache-dir", copy)), ("valkey", ("--cache-url", store.url)):
            with traffic.serving(model, *flags) as client:
                prefixes = traffic.list_prefixes(client)
                expected[tier] = {"prefixes": prefixes, "replies": traffic.send_requests(client)}
    finally:
        store.kill()
    expected["analyses"] = traffic.analyses(model)
    (RELEASE / "expected" / f"{model}.json").write_text(json.dumps(expected) + "\n")


def record(scratch):
    for name in ("cache", "expected", "logs", "valkey"):
        (RELEASE / name).mkdir(parents=True)
    for model in traffic.MODELS:
        record_model(model, scratch)
    with closing(sqlite3.connect(scratch / "cache" / "blocks-1.sqlite")) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    shutil.copy(scratch / "cache" / "blocks-1.sqlite", RELEASE / "cache")
    lines = surface.describe(Path(tempfile.mkdtemp(dir=scratch)))
    (RELEASE / "surface.txt").write_text("".join(f"{line}\n" for line in sorted(lines)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder))
