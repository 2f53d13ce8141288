"""Which of a folder's or a repository's files a name means."""

import shutil

import pytest

from reprise.errors import ModelError
from reprise.models.gguf.names import choose
from reprise.models.hub import open_model

FILES = [
    "README.md",
    "Qwen3-8B-Q4_K_M.gguf",
    "Qwen3-8B-IQ4_XS.gguf",
    "Qwen3-8B-Q2_K.gguf",
    "Qwen3-8B-Q2_K_L.gguf",
    "Qwen3-8B-UD-Q2_K_XL.gguf",
    "Qwen3-8B-MXFP4_MOE.gguf",
    "Qwen3-8B-bf16.i1-Q6_K.gguf",
    "qwen3-8b-q5_k_m-imatrix.gguf",
    "qwen3_8b_q4_0.gguf",
    "Qwen3-8B-Q4_0_4_4.gguf",
    "BF16/Qwen3-8B-BF16-00001-of-00002.gguf",
    "BF16/Qwen3-8B-BF16-00002-of-00002.gguf",
    "Q8_0/model.gguf",
    "mmproj-BF16.gguf",
    "Qwen3-8B.mmproj-Q8_0.gguf",
    "mtp-Qwen3-8B-Q8_0.gguf",
    "Qwen3-8B-imatrix.gguf",
]


@pytest.mark.parametrize(
    ("wanted", "meant"),
    [
        (None, "Qwen3-8B-Q4_K_M.gguf"),
        ("iq4_xs", "Qwen3-8B-IQ4_XS.gguf"),
        ("Q2_K", "Qwen3-8B-Q2_K.gguf"),
        ("UD-Q2_K_XL", "Qwen3-8B-UD-Q2_K_XL.gguf"),
        ("q2_k_xl", "Qwen3-8B-UD-Q2_K_XL.gguf"),
        ("MXFP4_MOE", "Qwen3-8B-MXFP4_MOE.gguf"),
        ("Q6_K", "Qwen3-8B-bf16.i1-Q6_K.gguf"),
        ("Q5_K_M", "qwen3-8b-q5_k_m-imatrix.gguf"),
        ("Q4_0", "qwen3_8b_q4_0.gguf"),
        ("bf16", "BF16/Qwen3-8B-BF16-00001-of-00002.gguf"),
        ("Qwen3-8B-BF16-00002-of-00002.gguf", "BF16/Qwen3-8B-BF16-00001-of-00002.gguf"),
        ("Q8_0", "Q8_0/model.gguf"),
    ],
)
def test_a_name_means_one_model(wanted, meant):
    assert choose("team/model", FILES, wanted) == meant


def test_a_name_that_means_none_or_two_gets_the_choices():
    with pytest.raises(ModelError, match=r"no Q4_K\. .*team/model:BF16: BF16, Q8_0, IQ4_XS"):
        choose("team/model", FILES, "Q4_K")
    with pytest.raises(ModelError, match=r"more than one Q4_K_M.*: a-Q4_K_M.gguf, b-Q4_K_M.gguf"):
        choose("team/model", ["a-Q4_K_M.gguf", "b-Q4_K_M.gguf"], None)
    with pytest.raises(ModelError, match="no model in GGUF"):
        choose("team/model", ["model.safetensors", "mmproj-F16.gguf"], "F16")


def test_a_folder_is_like_a_repository(ggufs, tiny, tmp_path):
    def opened(choice="", **options):
        return open_model(f"{tmp_path}{choice}", **options).path.name

    shutil.copy(ggufs / "llama.gguf", tmp_path / "m-Q8_0.gguf")
    (tmp_path / "mmproj-F16.gguf").touch()
    assert opened() == "m-Q8_0.gguf"
    shutil.copy(ggufs / "wide.gguf", tmp_path / "m-Q4_K_M.gguf")
    assert (opened(), opened(":q8_0")) == ("m-Q4_K_M.gguf", "m-Q8_0.gguf")
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    assert (opened(), opened(gguf=True)) == (tmp_path.name, "m-Q4_K_M.gguf")


def test_a_file_needs_no_suffix_but_must_be_there(ggufs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert open_model(shutil.copy(ggufs / "llama.gguf", "sha256:12ab")).spec().family == "Llama"
    with pytest.raises(ModelError, match=r"model\.gguf is not a folder or a file"):
        open_model("model.gguf")
