"""vLLM's options that Reprise lacks: which are harmless to ignore, and which are not."""

import logging
from collections.abc import Callable, Mapping

from reprise.errors import InvalidValue

log = logging.getLogger(__name__)

# These tune machinery that Reprise does not have, or ask for what it always does. A switch takes
# no value on the command line.
_SWITCHES = """
    aggregate_engine_logging allow_credentials async_scheduling calculate_kv_scales
    disable_cascade_attn disable_custom_all_reduce disable_fastapi_docs
    disable_frontend_multiprocessing disable_hybrid_kv_cache_manager disable_log_requests
    disable_log_stats disable_uvicorn_access_log enable_auto_tool_choice enable_chunked_prefill
    enable_log_outputs enable_log_requests enable_reasoning enable_request_id_headers
    enable_server_load_tracking enforce_eager fully_sharded_loras kv_cache_metrics
    skip_mm_profiling trust_remote_code use_tqdm_on_load use_v2_block_manager
"""
_VALUED = """
    allowed_headers allowed_methods api_server_count attention_backend
    chat_template_content_format code_revision compilation_config cuda_graph_sizes
    cudagraph_capture_sizes disable_access_log_for_endpoints distributed_executor_backend
    guided_decoding_backend log_level long_prefill_token_threshold lora_dtype max_cpu_loras
    max_cudagraph_capture_size max_log_len max_num_partial_prefills max_parallel_loading_workers
    max_seq_len_to_capture mm_encoder_tp_mode num_scheduler_steps
    optimization_level performance_mode preemption_mode safetensors_load_strategy
    show_hidden_metrics_for_version sse_keep_alive_interval stream_interval
    structured_outputs_config swap_space uvicorn_log_level
"""
SWITCHES = frozenset(_SWITCHES.split())
IGNORED = SWITCHES | frozenset(_VALUED.split())
# These take several values. The first two are ignored, and the others refused.
LISTS = {"cuda_graph_sizes", "cudagraph_capture_sizes"}
LISTS |= {"ignore_patterns", "logits_processors"}
# These are accepted only at the values that describe what Reprise does anyway.
FIXED: dict[str, tuple[str, ...]] = {
    "config_format": ("auto", "hf", "mistral"),
    "cpu_offload_gb": ("0", "0.0"),
    "data_parallel_size": ("1",),
    "kv_offloading_backend": ("native",),
    "logprobs_mode": ("raw_logprobs",),
    "model_impl": ("auto", "vllm"),
    "pipeline_parallel_size": ("1",),
    "response_role": ("assistant",),
    "tensor_parallel_size": ("1",),
    "tokenizer_revision": ("main",),
}
# What Reprise lacks, by a word in the names of the options for it.
_LACKING = {
    "lora": "Reprise adapts only the attention and MLPs of a text model",
    "logits_processor": "Reprise runs no logits processors. Use logit_bias instead",
    "expert_parallel": "Reprise runs a model on one device. Use --replicas instead",
    "parallel_size": "Reprise runs a model on one GPU, until that is proven on hardware. Use a "
    "quantized model that fits one, with --replicas for more GPUs",
    "plugin": "Reprise loads no plugins. Use a parser that is built in",
    "ignore_patterns": "Reprise downloads only the files that it needs. Give it a folder",
}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def lacking_feature(name: str) -> str | None:
    """Why an option is refused, if it is for a feature of vLLM's and so no typing mistake."""
    return next((why for word, why in _LACKING.items() if f"_{word}" in f"_{name}"), None)


def check_vllm_options(options: Mapping[str, object], spell: Callable[[str], str] = str) -> None:
    """Log one notice for the harmless options, and refuse any other by name."""
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if name in FIXED and str(value) not in FIXED[name]:
            advice = lacking_feature(name) or f"Use {FIXED[name][0]}"
            raise InvalidValue(
                f"{spell(name)} {value} is not supported. {advice}, or leave it out.", name
            )
        # Turning off a feature that Reprise lacks is always harmless.
        off = name.startswith(("enable_", "disable_")) and value is False
        if name not in FIXED and name not in IGNORED and not off:
            advice = lacking_feature(name) or "Check its spelling"
            raise InvalidValue(f"{spell(name)} is not supported. {advice}, or leave it out.", name)
    if given:
        log.warning("These have no effect in Reprise: %s.", ", ".join(map(spell, given)))
