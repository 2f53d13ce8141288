import json

import pytest

from tests.support import altered

# The tokens from id 3 on, in the `tagged` model.
TAGS = ["</think>", "<channel|>", '<|"|>', "<think>", "<tool_call>", "</tool_call>", "<|channel>"]
TAGS += ["<|tool_call>", "<tool_call|>", "<|tool_response>"]


@pytest.fixture(scope="session")
def tagged(babbler, tmp_path_factory):
    """The random model, with the special tokens that Qwen3.5 and Gemma 4 have."""
    folder = altered(babbler, tmp_path_factory.mktemp("tagged"))
    spares = json.loads((folder / "tokenizer.json").read_text())["added_tokens"][3:]
    for name in ("tokenizer.json", "tokenizer_config.json"):
        text = (folder / name).read_text()
        for spare, tag in zip(spares, TAGS, strict=False):
            text = text.replace(json.dumps(spare["content"]), json.dumps(tag))
        (folder / name).write_text(text)
    return folder
