"""What a config says of how its checkpoint is quantized, and whether that can run.

Which layers are quantized, and in which of a config's formats, is left to the tensors. They show it
plainly, while the lists and patterns of a config name modules in the terms of other programs.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from reprise.errors import InvalidValue
from reprise.files import read_json
from reprise.validation import object_in, require_integer, require_type

_Options = dict[str, Any]
# Some tools keep their options beside config.json.
OPTION_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


@dataclass(frozen=True, kw_only=True)
class Quantization:
    method: str  # As `quant_method` and vLLM call it.
    formats: frozenset[str]  # Of the codes, such as fp8 and int4.
    spans: frozenset[int] = frozenset()  # How many rows or columns may share a scale.
    zeros_less_one: bool = False  # As GPTQ's first format stores them.
    # Whether every quantized layer has these, so that a lost tensor is noticed.
    has_zeros: bool = False
    has_order: bool = False

    @property
    def name(self) -> str:
        return "+".join(sorted(self.formats))

    @property
    def fewest_bits(self) -> int:
        return min(int(name[-1]) for name in self.formats)

    @property
    def integer_bits(self) -> list[int]:
        return [bits for bits in range(2, 9) if f"int{bits}" in self.formats]


def with_quantization(config: _Options, folder: Path) -> _Options:
    """The config, with a quantization_config if the folder has such options anywhere."""
    for within in (config, config.get("text_config")):
        for name in ("quantization_config", "compression_config"):
            if isinstance(within, dict) and within.get(name):
                return config | {"quantization_config": within[name]}
    for name, method in OPTION_FILES.items():
        if options := read_json(folder / name, optional=True):
            return config | {"quantization_config": {"quant_method": method} | options}
    return config


def read_quantization(config: _Options) -> Quantization | None:
    """None if the weights are not quantized, though the KV cache was meant to be."""
    options = object_in(config, "quantization_config")
    if config.get("quantization") and "quant_method" not in options:
        _refuse("is quantized for MLX")
    if not options:
        return None
    method = str(options.get("quant_method") or _unnamed_method(options)).lower()
    if method not in _READERS:
        _refuse(f"is quantized with {method}")
    quantization = _READERS[method](options)
    return quantization if quantization.formats else None


def _unnamed_method(options: _Options) -> str:
    if "quant_algo" in options or "quantization" in options:
        return "modelopt"
    if "load_in_4bit" in options or "load_in_8bit" in options:
        return "bitsandbytes"
    return "gptq" if "desc_act" in options else "a method that it does not name"


def _fp8(options: _Options) -> Quantization:
    for name in ("fmt", "format"):
        _require(options, name, ("e4m3", "float8_e4m3fn"))
    _require(options, "expert_dtype", ("fp8",))
    # GPTQModel's scales divide the codes, under the name of those that multiply them.
    _require(options, "weight_scale_semantics", ())
    spans = _spans(_list(options, "weight_block_size"))
    return Quantization(method="fp8", formats=frozenset({"fp8"}), spans=spans)


def _fbgemm(options: _Options) -> Quantization:
    return Quantization(method="fbgemm_fp8", formats=frozenset({"fp8"}))


def _mxfp4(options: _Options) -> Quantization:
    return Quantization(method="mxfp4", formats=frozenset({"mxfp4"}))


def _awq(options: _Options) -> Quantization:
    for name in ("version", "format", "checkpoint_format"):
        _require(options, name, ("gemm",))
    for name in ("bits", "w_bit"):
        _require(options, name, ("4",))
    if options.get("backend") == "llm-awq":
        _refuse("is packed by llm-awq")
    spans = _spans(_group_size(group) for group in _gptq_groups(options))
    return Quantization(method="awq", formats=frozenset({"int4"}), spans=spans)


def _gptq(options: _Options) -> Quantization:
    for name in ("checkpoint_format", "format"):
        _require(options, name, ("gptq", "gptq_v2"))
    if options.get("is_marlin_format"):
        _refuse("is packed for Marlin")
    groups = _gptq_groups(options)
    for group in groups:
        _require(group, "bits", ("2", "3", "4", "8"))
    version = options.get("checkpoint_format") or options.get("format") or "gptq"
    return Quantization(
        method="gptq",
        formats=frozenset(f"int{group.get('bits') or 4}" for group in groups),
        spans=_spans(map(_group_size, groups)),
        zeros_less_one=version.lower() == "gptq",
        has_order=all(group.get("desc_act") for group in groups),
    )


def _gptq_groups(options: _Options) -> list[_Options]:
    """The options of most layers, and of those for which GPTQModel's `dynamic` changes them."""
    _require(options, "pack_dtype", ("int32",))
    if options.get("rotation"):
        _refuse(f"rotates its activations ({options['rotation']})")
    if options.get("adapter"):
        _refuse("needs an adapter that corrects its weights")
    dynamic = object_in(options, "dynamic")
    return [options, *(options | object_in(dynamic, pattern) for pattern in dynamic)]


def _group_size(options: _Options) -> object:
    return options.get("group_size", options.get("q_group_size", 128))


def _compressed_tensors(options: _Options) -> Quantization:
    if (sparsity := object_in(options, "sparsity_config").get("format", "dense")) != "dense":
        _refuse(f"is sparse ({sparsity})")
    _refuse_transforms(object_in(options, "transform_config"))
    groups = [group for group in _objects(options, "config_groups") if group.get("weights")]
    for group in groups:
        _require(group if group.get("format") else options, "format", _PACKINGS)
    weights = [object_in(group, "weights") for group in groups]
    return Quantization(
        method="compressed-tensors",
        formats=frozenset(map(_compressed_format, weights)),
        spans=_spans(n for of in weights for n in (of.get("group_size"), *_block_structure(of))),
        has_zeros=not any(of.get("symmetric", True) for of in weights),
        has_order=all(of.get("actorder") in ("group", "dynamic", True) for of in weights),
    )


def _compressed_format(weights: _Options) -> str:
    kind, bits = str(weights.get("type", "int")).lower(), weights.get("num_bits", 8)
    if kind == "int" and bits in range(2, 9):
        return f"int{bits:.0f}"
    if kind == "float" and bits == 8:
        return "fp8"
    if kind != "float" or bits != 4 or weights.get("group_size") not in (16, 32):
        _refuse(f"has weights of type {kind} in {bits} bits")
    return "nvfp4" if weights["group_size"] == 16 else "mxfp4"


def _block_structure(weights: _Options) -> list[Any]:
    """Early versions wrote it as 128x128."""
    if isinstance(text := weights.get("block_structure"), str):
        return [int(side) if side.isdecimal() else side for side in text.split("x")]
    return _list(weights, "block_structure")


def _refuse_transforms(options: _Options) -> None:
    """One that has been multiplied into the weights leaves nothing to do."""
    for scheme in _objects(options, "config_groups"):
        for use in _list(scheme, "apply"):
            require_type("Each entry of apply", use, dict, "an object")
            if use.get("location") not in ("weight_input", "weight_output"):
                _refuse(f"transforms its activations ({scheme.get('type')})")


def _modelopt(options: _Options) -> Quantization:
    options = options | object_in(options, "quantization")
    mixed = str(options.get("quant_algo")).upper() == "MIXED_PRECISION"
    layers = _objects(options, "quantized_layers") if mixed else [options]
    names = {str(layer["quant_algo"]).upper() for layer in layers if layer.get("quant_algo")}
    for name in sorted(names - _MODELOPT.keys()):
        scaled = "AWQ" in name or "_SQ" in name
        _refuse(f"is ModelOpt's {name}" + ", which scales each layer's inputs first" * scaled)
    formats = frozenset(_MODELOPT[name] for name in names)
    return Quantization(method="modelopt", formats=formats, spans=frozenset({32, 128}))


def _spans(sizes: Iterable[Any]) -> frozenset[int]:
    """None and -1 mean a whole row, and 1 a single one."""
    spans = [size for size in sizes if size not in (None, -1, 1)]
    for span in spans:
        require_integer("The size of a group or block", span, 1, 2**30)
        if span % 16:
            _refuse(f"has groups of {span} weights, and not a multiple of 16")
    return frozenset(spans)


def _objects(options: _Options, name: str) -> list[_Options]:
    each = object_in(options, name)
    return [object_in(each, key) for key in each]


def _list(options: _Options, name: str) -> list[Any]:
    require_type(name, value := options.get(name) or [], list)
    return value


def _require(options: _Options, name: str, supported: Collection[str]) -> None:
    if options.get(name) is not None and str(options[name]).lower() not in supported:
        _refuse(f"is quantized with {name} = {options[name]!r}")


def _refuse(what: str) -> NoReturn:
    raise InvalidValue(
        f"the checkpoint {what}, which is not supported. Use the model's 16-bit original, or a "
        "version in GGUF, FP8, AWQ, GPTQ or compressed-tensors."
    )


_PACKINGS = {"mixed-precision"} | {
    f"{kind}-quantized"
    for kind in ("int", "float", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")
}
_MODELOPT = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "W8A16_FP8", "MXFP8"), "fp8"),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), "nvfp4"),
}
_READERS: dict[str, Callable[[_Options], Quantization]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm,
    "mxfp4": _mxfp4,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "modelopt_mixed": _modelopt,
}
