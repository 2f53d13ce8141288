"""vLLM's options that Reprise lacks: which are harmless to ignore, and which are not."""

import logging
from collections.abc import Mapping

from reprise.errors import InvalidValue

log = logging.getLogger(__name__)

# These tune machinery that Reprise does not have, and change no answer.
IGNORED = frozenset(
    {
        "async_scheduling",
        "compilation_config",
        "disable_custom_all_reduce",
        "disable_log_stats",
        "distributed_executor_backend",
        "enable_chunked_prefill",
        "enforce_eager",
        "max_seq_len_to_capture",
        "swap_space",
        "trust_remote_code",
        "use_tqdm_on_load",
    }
)
# These are accepted only at the values that describe what Reprise does anyway.
FIXED: dict[str, tuple[str, ...]] = {
    "cpu_offload_gb": ("0", "0.0"),
    "data_parallel_size": ("1",),
    "device": ("auto", "cpu"),
    "enable_lora": ("False",),
    "kv_cache_dtype": ("auto",),
    "load_format": ("auto", "safetensors"),
    "pipeline_parallel_size": ("1",),
    "runner": ("auto", "generate"),
    "task": ("auto", "generate"),
    "tensor_parallel_size": ("1",),
    "tokenizer_mode": ("auto", "hf"),
}


def check_foreign_options(options: Mapping[str, object], *, flags: bool = False) -> None:
    """Give one notice for the harmless options, and refuse any other by name."""

    def spell(name: str) -> str:
        return "--" + name.replace("_", "-") if flags else name

    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if name in FIXED and str(value) not in FIXED[name]:
            raise InvalidValue(
                f"{spell(name)} {value} is not supported. Use {FIXED[name][0]}, or leave it out.",
                name,
            )
        if name not in FIXED and name not in IGNORED:
            raise InvalidValue(f"{spell(name)} is not supported. Leave it out.", name)
    if given:
        log.warning("These have no effect in Reprise: %s.", ", ".join(map(spell, given)))
