"""Choosing an adapter from Python, as in vLLM."""

import os
from dataclasses import dataclass

from reprise.validation import require_type


@dataclass(frozen=True)
class LoRARequest:
    """`lora_path` is a folder that PEFT has saved, or its name on Hugging Face.

    The other fields do not affect answers or hits: an adapter is known by its weights, and is read
    again whenever its files have changed.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    base_model_name: str | None = None
    load_inplace: bool = False

    def __post_init__(self) -> None:
        require_type("lora_name", self.lora_name, str, "a string")
        if not isinstance(self.lora_path, os.PathLike):
            require_type("lora_path", self.lora_path, str, "a path")

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id
