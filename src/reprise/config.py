"""The engine's settings: the keyword arguments of `LLM`, and the flags of `reprise serve`."""

import re
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, get_args

from reprise.errors import InvalidValue
from reprise.validation import (
    require_declared_choices,
    require_integer,
    require_number,
)

if TYPE_CHECKING:
    from reprise.json_settings import KvEventsConfig, PoolerConfig

_EightBitCache = Literal[
    "fp8",
    "fp8_e4m3",
    "fp8_e5m2",
    "fp8_inc",
    "fp8_ds_mla",
    "fp8_per_token_head",
    "int8_per_token_head",
]
KvCacheDType = Literal["auto", "bfloat16", "float16", _EightBitCache]
# vLLM's names for rounding a 16-bit model to 8 bits as it loads, and for checkpoints' formats.
_Rounding = Literal[
    "fp8", "fp8_per_tensor", "fp8_per_block", "fp8_per_channel", "int8_per_channel_weight_only"
]
_Awq = Literal["awq", "awq_marlin", "auto_awq", "moe_wna16"]
_Gptq = Literal["gptq", "gptq_marlin", "auto_gptq", "moe_wna16"]
_ModelOpt = Literal["modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"]
QuantizationName = Literal[
    "int8", _Rounding, _Awq, _Gptq, _ModelOpt, "compressed-tensors", "fbgemm_fp8", "gguf", "mxfp4"
]
_OTHER_NAMES = {"awq": get_args(_Awq), "gptq": get_args(_Gptq), "modelopt": get_args(_ModelOpt)}
HashAlgorithm = Literal["sha256", "sha256_cbor", "xxhash", "xxhash_cbor"]
TokenizerMode = Literal["auto", "hf", "mistral"]
Device = Literal["auto", "cpu", "cuda"]
EvictionPolicy = Literal["hit-density", "lru"]
ToolParser = Literal[
    "hermes", "llama3_json", "llama4_json", "mistral", "qwen3_coder", "qwen3_xml", "gemma4",
    "openai", "glm4", "glm45", "glm47", "deepseek_v3", "deepseek_v31", "kimi_k2", "granite",
    "granite4", "phi4_mini_json",
]  # fmt: skip
ReasoningParser = Literal[
    "qwen3", "deepseek_r1", "mistral", "gemma4", "openai_gptoss", "deepseek_v3", "glm45", "glm47",
    "kimi_k2", "granite", "olmo3",
]  # fmt: skip
MAX_BLOCK_SIZE = 4096


def parse_size(field: str, size: int | str | None) -> int | None:
    """Read a count as vLLM does: 1k is 1,000 and 1K is 1,024; likewise m, g and t. Also GB, GiB."""
    if size is None:
        return None
    pattern = r"(\d{1,20}(?:\.\d+)?) ?([kmgt]?)(i?b)?"
    if match := re.fullmatch(pattern, str(size).strip(), re.IGNORECASE):
        number, unit, suffix = match.groups()
        binary = len(suffix) == 2 if suffix else unit.isupper()
        if count := int(float(number) * (1024 if binary else 1000) ** " kmgt".index(unit.lower())):
            return count
    raise InvalidValue(
        f"{field} must be a positive count such as 4096, 32k or 2G, not {size!r}.", field
    )


class DraftLimits(NamedTuple):
    num_speculative_tokens: int = 31  # With the token before them, 32 rows.
    prompt_lookup_min: int = 2  # The shortest match that is followed.


def _json_object(field: str, given: str | None) -> dict[str, Any]:
    if given is None:
        return {}
    from reprise.json_settings import parse_object

    return parse_object(field, given)


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    revision: str | None = None
    """The model's branch, tag or commit on Hugging Face."""
    tokenizer: str | None = None
    """Another model, whose tokenizer and chat template are used in place of this one's."""
    tokenizer_mode: TokenizerMode = "auto"
    """mistral takes tekken.json and its chat format, though the model has a chat template."""
    download_dir: str | None = None
    """Where downloaded models are kept. By default, Hugging Face's cache."""
    load_format: Literal["auto", "safetensors", "hf", "mistral", "gguf", "dummy"] = "auto"
    """dummy makes random weights from config.json, to time a model without downloading it."""
    runner: Literal["auto", "generate", "pooling"] = "auto"
    """pooling embeds or scores texts with the model. auto goes by the model's files."""
    convert: Literal["auto", "none", "embed", "classify"] = "auto"
    """embed is --runner pooling. With the others, the model's files decide."""
    task: Literal["auto", "generate", "embed", "embedding", "score"] = "auto"
    """An older name for --convert."""
    pooler_config: str | None = None
    """In place of the model's files, as JSON: {"pooling_type": "CLS", "use_activation": true}."""
    device: Device = "auto"
    """auto is an NVIDIA GPU if there is one and the extra `cuda` is installed, or else the CPU."""
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = "auto"
    """float32 computes in 32 bits; all the others mean the device's fastest 16-bit format."""
    quantization: QuantizationName | None = None
    """int8 rounds 16-bit weights to 8. A quantized model's format needs no naming."""
    kv_cache_dtype: KvCacheDType = "auto"
    """fp8 and its variants mean the device's best 8-bit format, which holds twice the tokens."""
    hf_overrides: str | None = None
    """Changes to the model's config.json, as JSON: {"max_position_embeddings": 65536}."""
    rope_scaling: str | None = None
    """The same for its rope_scaling alone: {"rope_type": "yarn", "factor": 4}."""
    generation_config: str = "auto"
    """Where sampling defaults come from: auto (the model), vllm (neutral ones), or a folder."""
    override_generation_config: str | None = None
    """Sampling defaults that override those, as JSON: {"temperature": 0.6}."""
    skip_tokenizer_init: bool = False
    """Load no tokenizer. Prompts and answers are then token ids."""
    seed: int | None = None
    """Makes runs repeatable, by seeding the requests that bring no seed of their own."""
    max_logprobs: int = 20
    """Most logprobs that a request may ask for at each position: at least 20, or -1 for all."""

    language_model_only: bool = False
    """Do not load a model's vision tower. A note then stands in for each picture."""
    limit_mm_per_prompt: str | None = None
    """Most pictures in one prompt, as JSON: {"image": 100}. With 0 there is no vision tower."""
    mm_processor_kwargs: str | None = None
    """Changes to how pictures are prepared, as JSON: {"max_pixels": 1000000}."""
    mm_processor_cache_gb: float = 0.5
    """GiB that keep the features of pictures, so that one that comes again skips the tower."""
    allowed_media_domains: tuple[str, ...] = ()
    """Hosts from which a request's pictures may be fetched. By default there are none."""
    allowed_local_media_path: str | None = None
    """A folder from which a request's pictures may be read, by their file: addresses."""

    enable_lora: bool = False
    """Make room for LoRA adapters, which requests then choose by name."""
    max_loras: int = 1
    """Most adapters in one batch. A request for another waits until one of them is idle."""
    max_lora_rank: int = 16
    """The highest rank that an adapter may have."""

    chat_template: str | None = None
    """A Jinja template, or a file that holds one, to use instead of the model's."""
    default_chat_template_kwargs: str | None = None
    """Variables for the chat template, as JSON: {"enable_thinking": false}."""
    tool_call_parser: ToolParser | None = None
    """How the model writes tool calls. By default, as its chat template does."""
    reasoning_parser: ReasoningParser | None = None
    """How the model marks its reasoning. By default, as its chat template does."""
    sort_tools: bool = False
    """Sort tools by name, and the keys of their schemas, so that shuffled ones still hit."""

    enable_prefix_caching: bool = True
    """Reuse the keys and values of prefixes that were computed before."""
    block_size: int = 16
    """Tokens in a block of the KV cache: a multiple of 16. Hits end at a token whatever it is."""
    prefix_caching_hash_algo: HashAlgorithm = "sha256"
    """The hashes that KV events publish. The cache itself is always keyed by SHA-256."""
    kv_events_config: str | None = None
    """Publish the cache's blocks over ZeroMQ: {"enable_kv_cache_events": true}."""
    kv_cache_memory_bytes: int | str | None = None
    """Size of the KV cache, such as 4G. On a CPU, by default a quarter of the free memory."""
    gpu_memory_utilization: float | None = None
    """Share of the device's memory for the weights and the KV cache. On a GPU, by default 0.92."""
    num_gpu_blocks_override: int | None = None
    """Size of the KV cache in blocks. Overrides the other sizes."""

    eviction_policy: EvictionPolicy = "hit-density"
    """hit-density learns from the traffic which prefixes come back. lru keeps the most recent."""
    pin_quota: float = 0.5
    """Share of the KV cache that one API key may pin."""

    kv_offloading_size: float | None = None
    """GiB of host memory that keep what a GPU's KV cache evicts."""
    cache_dir: str | None = None
    """A folder that keeps prefixes across restarts. What it holds reveals prompts."""
    cache_dir_size: int | str | None = None
    """The most that the folder may hold, for all models. By default 10G, or its present size."""
    cache_url: str | None = field(default=None, repr=False)
    """A Valkey or Redis server through which replicas share prefixes: valkey://host:6379."""
    pooling_cache_size: int | str = "512M"
    """The most that each API key keeps of embeddings and scores, in memory or in that folder."""

    max_model_len: int | str | None = None
    """Most tokens in a prompt and its answer together. By default, the model's or what fits."""
    max_num_seqs: int = 128
    """Most sequences that run at once."""
    max_num_batched_tokens: int | str | None = None
    """Most tokens in one step: 512 on a CPU, 2048 on a GPU. Fewer keep streams smoother."""
    scheduling_policy: Literal["fcfs", "priority"] = "fcfs"
    """With priority, requests with a lower priority value go first."""
    speculation: bool = True
    """Guess tokens from the cache, the prompt and earlier answers. It changes no answer."""
    speculative_config: str | None = None
    """Limits on those guesses: {"num_speculative_tokens": 4}. By default they size themselves."""

    def __post_init__(self) -> None:
        require_declared_choices(self)
        if self.seed is not None:
            require_integer("seed", self.seed, -(2**63), 2**64 - 1)
        if self.quantizes_at_load and self.is_float32:
            raise InvalidValue(
                "Rounding to 8 bits by quantization and float32 exclude each other. Choose one.",
                "quantization",
            )
        require_integer("max_logprobs", self.max_logprobs, -1)
        require_number("mm_processor_cache_gb", self.mm_processor_cache_gb, 0, 2**20)
        if not isinstance(self.allowed_media_domains, list | tuple):
            raise InvalidValue(
                "allowed_media_domains must be a list of hosts.", "allowed_media_domains"
            )
        require_integer("max_loras", self.max_loras, 1, 255)
        require_integer("max_lora_rank", self.max_lora_rank, 1, 512)
        require_number("pin_quota", self.pin_quota, 0, 1)
        if self.cache_dir_bytes is not None:
            require_integer("cache_dir_size", self.cache_dir_bytes, 1 << 19)
        if self.kv_offloading_size is not None:
            require_number("kv_offloading_size", self.kv_offloading_size, 0, 2**20)
        tiered = self.cache_dir or self.cache_url or self.kv_offloading_size
        if tiered and not self.enable_prefix_caching:
            raise InvalidValue(
                "Offloading and a cache folder or URL need prefix caching. Turn that on again."
            )
        require_integer("block_size", self.block_size, 16, MAX_BLOCK_SIZE)
        if self.block_size % 16:
            raise InvalidValue("block_size must be a multiple of 16, such as 32.", "block_size")
        require_integer("max_num_seqs", self.max_num_seqs, 1)
        require_integer("max_num_batched_tokens", self.step_tokens or 1, 1, 2**20)
        if self.num_gpu_blocks_override is not None:
            require_integer("num_gpu_blocks_override", self.num_gpu_blocks_override, 1, 2**31 - 1)
        if self.gpu_memory_utilization is not None:
            require_number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1)
        # Parse these now, so that a mistake is refused before the model downloads.
        _ = self.context_tokens, self.cache_bytes, self.drafting, self.processor_overrides
        _ = self.pooling_cache_bytes, self.pooler_config is None or self.pooler
        _ = self.template_variables, self.sampling_overrides, self.kv_events, self.model_overrides

    def for_checkpoint(self, quant_method: str | None) -> Self:
        """The same settings, in which `quantization` is just int8 if there is rounding to do."""
        if self.quantization in (None, "int8"):
            return self
        if quant_method is None and self.quantization in get_args(_Rounding):
            return replace(self, quantization="int8")
        if self.quantization not in _OTHER_NAMES.get(quant_method or "", [quant_method]):
            actual = f"in the format {quant_method}" if quant_method else "not quantized"
            raise InvalidValue(
                f"quantization is {self.quantization}, but the checkpoint is {actual}. Leave it "
                "out, since the format is detected, or use another checkpoint.",
                "quantization",
            )
        return replace(self, quantization=None)

    @property
    def template_variables(self) -> dict[str, Any]:
        return _json_object("default_chat_template_kwargs", self.default_chat_template_kwargs)

    @property
    def sampling_overrides(self) -> dict[str, Any]:
        return _json_object("override_generation_config", self.override_generation_config)

    @property
    def processor_overrides(self) -> dict[str, Any]:
        return _json_object("mm_processor_kwargs", self.mm_processor_kwargs)

    @property
    def pictures_per_prompt(self) -> int:
        """vLLM has spelled the limit as image=4, {"image": 4} and {"image": {"count": 4}}."""
        found = re.search(
            r"image[^\w-]+(?:[^}]*count[^\w-]+)?(\d{1,9})", str(self.limit_mm_per_prompt)
        )
        return 0 if self.language_model_only else int(found[1]) if found else 100

    @property
    def prefers_tekken(self) -> bool:
        return self.tokenizer_mode == "mistral"

    @property
    def model_overrides(self) -> dict[str, Any]:
        overrides = _json_object("hf_overrides", self.hf_overrides)
        if not isinstance(overrides.get("text_config") or {}, dict):
            raise InvalidValue("text_config in hf_overrides must be an object.", "hf_overrides")
        scaling = _json_object("rope_scaling", self.rope_scaling)
        return overrides | ({"rope_scaling": scaling} if scaling else {})

    @property
    def wants_pooling(self) -> bool:
        return self.runner == "pooling" or self.convert == "embed" or "embed" in self.task

    @property
    def pooler(self) -> "PoolerConfig":
        from reprise.json_settings import parse_pooler

        return parse_pooler(self.pooler_config)

    @property
    def has_weights(self) -> bool:
        return self.load_format != "dummy"

    @property
    def quantizes_at_load(self) -> bool:
        return self.quantization == "int8"

    @property
    def has_8_bit_cache(self) -> bool:
        return self.kv_cache_dtype in get_args(_EightBitCache)

    @property
    def is_float32(self) -> bool:
        return self.dtype in ("float32", "float")

    @property
    def drafting(self) -> DraftLimits | None:
        limits = DraftLimits()
        if self.speculative_config is not None:
            from reprise.json_settings import parse_speculation

            given = parse_speculation(self.speculative_config)
            most = given.num_speculative_tokens or limits.num_speculative_tokens
            shortest = min(limits.prompt_lookup_min, given.prompt_lookup_max or 32)
            limits = DraftLimits(most, given.prompt_lookup_min or shortest)
        return limits if self.speculation else None

    @property
    def kv_events(self) -> "KvEventsConfig | None":
        if self.kv_events_config is None:
            return None
        from reprise.json_settings import parse_kv_events

        return parse_kv_events(self.kv_events_config)

    @property
    def step_tokens(self) -> int | None:
        return parse_size("max_num_batched_tokens", self.max_num_batched_tokens)

    @property
    def context_tokens(self) -> int | None:
        automatic = str(self.max_model_len) in ("auto", "-1")
        return None if automatic else parse_size("max_model_len", self.max_model_len)

    @property
    def cache_bytes(self) -> int | None:
        return parse_size("kv_cache_memory_bytes", self.kv_cache_memory_bytes)

    @property
    def pooling_cache_bytes(self) -> int:
        return parse_size("pooling_cache_size", self.pooling_cache_size) or 0

    @property
    def cache_dir_bytes(self) -> int | None:
        return parse_size("cache_dir_size", self.cache_dir_size)
