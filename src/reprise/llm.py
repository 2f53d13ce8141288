"""Generating, embedding and scoring from Python, with the interface of vLLM's `LLM`."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from contextlib import closing
from dataclasses import replace
from numbers import Integral
from typing import Any, NotRequired, Self, TypedDict, TypeVar, cast

from reprise.cache.labels import Namespace
from reprise.compat import check_vllm_options
from reprise.engine.delta import OutputCollector
from reprise.engine.engine import Engine
from reprise.engine.input_processor import InputProcessor
from reprise.engine.interrupts import uninterrupted
from reprise.engine.request import Request, RequestOptions
from reprise.engine_args import EngineArgs, engine_config
from reprise.errors import GenerationError, InvalidValue
from reprise.lora import LoRARequest
from reprise.outputs import RequestOutput
from reprise.pooling.job import Input, Job, Result, Rules, pairs_of
from reprise.pooling.loader import load_any
from reprise.pooling.pooler import DecoderModel, Pooler, Work
from reprise.pooling_params import (
    EmbeddingOutput,
    Output,
    PoolingParams,
    PoolingRequestOutput,
    ScoringOutput,
)
from reprise.sampling_params import SamplingParams
from reprise.text.chat.conversation import Conversation, Message
from reprise.text.tokenizing.tokenizer import Tokenizer
from reprise.validation import require_token_ids, require_type


class TextPrompt(TypedDict):
    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Any]]
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    multi_modal_data: NotRequired[Mapping[str, Any]]
    cache_salt: NotRequired[str]


Prompt = str | Sequence[int] | TextPrompt | TokensPrompt
_T = TypeVar("_T")


class LLM:
    """A model with its prefix cache.

    `model` is a Hugging Face name, a folder or a GGUF file. The keyword arguments are the engine
    flags of `reprise serve`, with underscores. Calls from several threads take turns.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._generator, self._pooler = load_any(os.fspath(model), engine_config(options))
        self._lock = threading.Lock()
        self._process = os.getpid()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Complete each prompt. The outputs are in the prompts' order."""
        self._require_own_process()
        listed = _listed(prompts)
        each_params = self._params_per_prompt(sampling_params, len(listed))
        each_options, requests = self._options_per_prompt(priority, lora_request, len(listed)), []
        for prompt, params, options in zip(listed, each_params, each_options, strict=True):
            content, pictures, salt = _unpack(prompt)
            options = replace(options, namespace=Namespace(salt=salt))
            whole = self._processor.illustrated(content, pictures, b"") if pictures else content
            with uninterrupted():  # It starts a lookup, and Ctrl-C could leave the tiers locked.
                requests.append(self._processor.request(whole, params, options))
        return self._run(requests, use_tqdm, lora_request)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        chat_template: str | None = None,
        *,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Answer a conversation, or each of a list of them."""
        self._require_own_process()
        several = bool(messages) and isinstance(messages[0], list | tuple)
        conversations: Any = messages if several else [messages]
        each_params = self._params_per_prompt(sampling_params, len(conversations))
        each_options = self._options_per_prompt(priority, lora_request, len(conversations))
        requests = []
        for own, params, options in zip(conversations, each_params, each_options, strict=True):
            conversation = Conversation(
                own,
                tools=tools or (),
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables=chat_template_kwargs or {},
            )
            options = replace(options, namespace=Namespace(salt=cache_salt))
            with uninterrupted():
                requests.append(self._processor.chat(conversation, params, options, chat_template))
        return self._run(requests, use_tqdm, lora_request)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """A vector for each prompt. With `truncate_prompt_tokens=-1`, long ones are cut to fit."""
        if (info := self._pooling.info).task != "embed":
            raise InvalidValue("This model scores pairs, and makes no embeddings. Use score.")
        check_vllm_options({"lora_request": lora_request})
        inputs = [_pooling_input(prompt, cache_salt) for prompt in _listed(prompts)]
        each = _per_prompt("pooling_params", pooling_params or PoolingParams(), len(inputs))
        for params in each:
            require_type("pooling_params", params, PoolingParams)
            info.check_dimensions(params.dimensions)
        rules = _rules(truncate_prompt_tokens, tokenization_kwargs)
        results = self._pool(
            Job(inputs, rules, "", Namespace(salt=cache_salt), "prompts"), use_tqdm
        )
        vectors = (
            info.vector(result, params.dimensions, params.use_activation).tolist()
            for result, params in zip(results, each, strict=True)
        )
        return _outputs(results, map(EmbeddingOutput, vectors))

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: PoolingParams | None = None,
        lora_request: None = None,
        chat_template: None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        instruction: str | None = None,
        cache_salt: str | None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """How well each document fits one query, or its own. An embedding model gives cosines."""
        info, params = self._pooling.info, pooling_params or PoolingParams()
        check_vllm_options({"lora_request": lora_request})
        require_type("pooling_params", params, PoolingParams)
        if chat_template is not None:
            raise InvalidValue("Give chat_template to LLM, and not to score.", "chat_template")
        rules = _rules(truncate_prompt_tokens, tokenization_kwargs)._replace(
            instruction=instruction
        )
        job = Job(pairs_of(queries, documents), rules, "", Namespace(salt=cache_salt), "documents")
        results = info.scores(self._pool(job, use_tqdm), params.use_activation)
        return _outputs(results, (ScoringOutput(result.row.item()) for result in results))

    def get_tokenizer(self) -> Tokenizer:
        return self._pooler.encoder.tokenizer if self._pooler else self._processor.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What `generate` and `chat` use when given none: the model's generation config."""
        return self._processor.sampling_params(
            self._processor.defaults.max_tokens or SamplingParams.max_tokens
        )

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Forget every cached prefix, in every tier. False if a tier could not."""
        self._require_own_process()
        with self._lock, uninterrupted():
            engine, store = self._any_engine, self._pooler and self._pooler.store
            outcomes = engine.reset_prefix_cache(force=reset_running_requests) if engine else []
            has_reset = outcomes is not None and all(outcome.result() for outcome in outcomes)
            return has_reset and (not store or store.forget(""))

    @property
    def _processor(self) -> InputProcessor:
        if not self._generator:
            raise InvalidValue("This model does not generate text. Use embed or score.")
        return self._generator[0]

    @property
    def _engine(self) -> Engine:
        assert self._generator
        return self._generator[1]

    @property
    def _any_engine(self) -> Engine | None:
        if self._pooler and isinstance(self._pooler.model, DecoderModel):
            return self._pooler.model.engine
        return self._generator[1] if self._generator else None

    @property
    def _pooling(self) -> Pooler:
        if not self._pooler:
            raise InvalidValue(
                "This model only generates text, going by its files. Load an embedding model or a "
                'reranker, or this one with runner="pooling".'
            )
        return self._pooler

    def _require_own_process(self) -> None:
        is_busy = self._lock.locked()
        if os.getpid() == self._process:
            return
        if is_busy:
            raise GenerationError(
                "Another thread was using this LLM during the fork, and did not come along to "
                "finish. Fork between calls, or make an LLM in this process."
            )
        if (engine := self._any_engine) and engine.tiers:
            raise GenerationError(
                "This LLM was made before the fork, and the threads that serve its cache folder "
                "or store did not come along. Make an LLM in this process."
            )
        self._process = os.getpid()

    def _params_per_prompt(
        self, given: SamplingParams | Sequence[SamplingParams] | None, count: int
    ) -> Sequence[SamplingParams]:
        chosen = self.get_default_sampling_params() if given is None else given
        each = _per_prompt("sampling_params", chosen, count)
        for params in each:
            require_type("sampling_params", params, SamplingParams)
        return each

    def _options_per_prompt(
        self, priority: Sequence[int] | None, lora_request: Any, count: int
    ) -> list[RequestOptions]:
        asked = _per_prompt("lora_request", lora_request, count)
        for own in filter(None, asked):
            require_type("lora_request", own, LoRARequest)
        adapters = {
            own: self._processor.adapter_reader.recent(own.name, own.path, own.load_inplace)
            for own in filter(None, dict.fromkeys(asked))
        }
        return [
            RequestOptions(priority=rank, adapter=adapters[own] if own else None)
            for rank, own in zip(_per_prompt("priority", priority or 0, count), asked, strict=True)
        ]

    def _pool(self, job: Job, use_tqdm: bool | Callable[..., Any]) -> list[Result]:
        self._require_own_process()
        with self._lock, _progress(use_tqdm, len(job.inputs)) as progress:
            work, done = Work(self._pooling, job), 0
            for chunk in work.chunks():
                work.compute(chunk)
                progress.update(len(chunk))
                done += len(chunk)
            progress.update(max(0, len(job.inputs) - done))
        return work.results()

    def _run(
        self, requests: list[Request], use_tqdm: bool | Callable[..., Any], lora_request: Any
    ) -> list[RequestOutput]:
        progress = _progress(use_tqdm, len(requests))
        collector, prompt_tokens, cached_tokens = OutputCollector(requests), 0, 0
        each = _per_prompt("lora_request", lora_request, len(requests))
        for output, own in zip(collector.outputs.values(), each, strict=True):
            output.lora_request = own
        with self._lock, progress, closing(self._engine.run(requests)) as deltas:
            for delta in deltas:
                if (output := collector.add(delta)).finished:
                    prompt_tokens += len(output.prompt_token_ids)
                    cached_tokens += output.num_cached_tokens
                    rate = f"{cached_tokens / prompt_tokens:.0%}"
                    progress.set_postfix(cached=rate, refresh=False)
                    progress.update()
        return list(collector.outputs.values())


def _progress(use_tqdm: bool | Callable[..., Any], total: int) -> Any:
    from tqdm.auto import tqdm

    bar: Any = use_tqdm if callable(use_tqdm) else tqdm
    return bar(total=total, desc="Prompts", disable=not use_tqdm)


def _listed(prompts: Any) -> Any:
    require_type("prompts", prompts, Sized, "a prompt or a list of them")
    is_one = isinstance(prompts, str | Mapping) or (
        len(prompts) and isinstance(prompts[0], Integral)
    )
    return [prompts] if is_one else prompts


def _pooling_input(prompt: Prompt, salt: str | None) -> Input:
    content, pictures, own_salt = _unpack(prompt)
    if pictures or own_salt not in (None, salt):
        raise InvalidValue("embed takes no pictures, and its cache_salt as an argument.", "prompts")
    if isinstance(content, str):
        return content
    require_token_ids("prompts", content, 2**31)
    return list(map(int, content))


def _rules(truncate: int | None, options: Mapping[str, Any] | None) -> Rules:
    """From transformers' words for it, or from vLLM's."""
    given = dict(options or {})
    length = given.pop("max_length", None)
    is_cut = given.pop("truncation", None) not in (None, False, "do_not_truncate")
    truncate = given.pop("truncate_prompt_tokens", (length or -1) if is_cut else truncate)
    keeps_start = given.pop("truncation_side", None) != "left"
    rules = Rules(truncate, keeps_start, bool(given.pop("add_special_tokens", True)))
    check_vllm_options(given)
    return rules


def _outputs(results: list[Result], each: Iterable[Output]) -> list[PoolingRequestOutput[Output]]:
    return [
        PoolingRequestOutput(str(number), own, list(result.tokens), result.cached_tokens)
        for number, (result, own) in enumerate(zip(results, each, strict=True))
    ]


def _per_prompt(field: str, given: _T | Sequence[_T], count: int) -> Sequence[_T]:
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise InvalidValue(
            f"{field} has {len(given)} entries for {count} prompts. Give one for each.", field
        )
    return given


def _unpack(prompt: Any) -> tuple[str | Sequence[int], Sequence[object], str | None]:
    """A prompt's text or token ids, its pictures, and its salt."""
    if not isinstance(prompt, Mapping):
        prompt = {"prompt": prompt}
    content: Any = prompt.get("prompt_token_ids", prompt.get("prompt"))
    extra = {key for key, value in prompt.items() if value is not None}
    if (
        extra - {"prompt", "prompt_token_ids", "cache_salt", "multi_modal_data"}
        or not isinstance(content, Sized)
        or isinstance(content, bytes)
    ):
        raise InvalidValue(
            "A prompt must be a string, a list of token ids, or a dict of prompt or "
            f"prompt_token_ids, with an optional cache_salt and multi_modal_data. "
            f"This one has {sorted(extra)}.",
            "prompts",
        )
    media = prompt.get("multi_modal_data") or {}
    if not isinstance(media, Mapping) or media.keys() - {"image"}:
        raise InvalidValue('multi_modal_data must be {"image": ...}.', "multi_modal_data")
    pictures = media.get("image", [])
    pictures = pictures if isinstance(pictures, list | tuple) else [pictures]
    return cast(str | Sequence[int], content), pictures, prompt.get("cache_salt")
