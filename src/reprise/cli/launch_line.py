"""Reading a launch line, and its --config file, that were written for vLLM."""

import json
import os
import re
from contextlib import suppress
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from reprise.compat import FIXED, SWITCHES, check_vllm_options
from reprise.config import EngineConfig
from reprise.errors import InvalidValue
from reprise.files import read_text
from reprise.fleet.settings import FleetSettings
from reprise.server.settings import ServerSettings, api_keys

_SETTINGS = EngineConfig, ServerSettings, FleetSettings
_DEFAULTS = {f.name: f.default for own in _SETTINGS for f in fields(own)}
_ALIASES = {
    "cc": "compilation_config",
    "device_memory_utilization": "gpu_memory_utilization",
    "dp": "data_parallel_size",
    "h": "help",
    "pp": "pipeline_parallel_size",
    "q": "quantization",
    "sc": "speculative_config",
    "tp": "tensor_parallel_size",
}
_FOREIGN_LISTS = (
    "cuda_graph_sizes",
    "cudagraph_capture_sizes",
    "ignore_patterns",
    "logits_processors",
    "lora_modules",
)
_NULL, _DATE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:timestamp"
_FLAG = re.compile(r"--?([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)


def translate(arguments: list[str]) -> list[str]:
    """The same settings as our own flags. Those on the line override those in the file."""
    options = _read_line(arguments)
    if "help" in options:
        return ["--help"]
    if "config" in options:
        options = _read_file(Path(str(options.pop("config")))) | options
    if keys := api_keys(options):
        options["api_key"] = list(keys)
    if isinstance(token := options.pop("hf_token", None), str):  # Bare, it means the saved one.
        os.environ["HF_TOKEN"] = token
    foreign = {
        name: options.pop(name) for name in list(options) if name not in {*_DEFAULTS, "model"}
    }
    _check_foreign(foreign, options.get("model"))
    if "model" not in options:
        raise InvalidValue(
            "Name a model, as in `reprise serve HuggingFaceTB/SmolLM2-360M-Instruct`."
        )
    return [flag for name, value in options.items() for flag in _spell(name, value)]


def _check_foreign(options: dict[str, Any], model: object) -> None:
    try:
        check_vllm_options(options, model, flags=True)
    except InvalidValue as error:
        close = get_close_matches(error.field or "", [*_DEFAULTS, "config", "model"], 1, 0.75)
        if not close or error.field in FIXED:
            raise
        raise InvalidValue(f"{error} The nearest flag is --{close[0].replace('_', '-')}.") from None


def _read_line(arguments: list[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    words = list(reversed(arguments))
    while words:
        word = words.pop()
        if not (flag := _FLAG.fullmatch(word)):
            if "model" in options:
                raise InvalidValue(f"{word} follows no flag, and the model is {options['model']}.")
            options["model"] = word
            continue
        spelled, _, key = flag[1].partition(".")
        name = _canonical(spelled)
        values = [] if flag[2] is None else [flag[2]]
        several = isinstance(_DEFAULTS.get(name), tuple) or name in _FOREIGN_LISTS
        if _is_switch(name.removeprefix("no_")):
            on = flag[2] is None or flag[2].lower() not in ("false", "no", "0")
            options[name.removeprefix("no_")] = on != name.startswith("no_")
            continue
        while words and not _FLAG.fullmatch(words[-1]) and (several or not values):
            values.append(words.pop())
        if key and values and isinstance(options.setdefault(name, {}), dict):
            options[name][key] = _decoded(values[0])
        elif several and values:
            options[name] = options.get(name, []) + values
        elif values or name not in {*_DEFAULTS, "model", "config"}:
            options[name] = values[0] if values else True
        else:
            raise InvalidValue(f"{name} needs a value.", name)
    return options


def _read_file(path: Path) -> dict[str, Any]:
    import yaml

    class Loader(yaml.SafeLoader):
        """JSON has no dates, so one inside an object stays text."""

    Loader.add_constructor(_DATE, Loader.construct_yaml_str)
    loader = Loader("")

    def value_of(node: yaml.Node, switch: bool) -> Any:
        """Text stays as it was typed, where YAML would make 0123456 octal and 3.10 a float."""
        if isinstance(node, yaml.SequenceNode):
            return [value_of(item, switch) for item in node.value]
        if isinstance(node, yaml.ScalarNode) and not switch and node.tag != _NULL:
            return node.value
        return loader.construct_object(node, deep=True)

    options = {}
    try:
        root = yaml.compose(read_text(path.expanduser()), yaml.SafeLoader)
        if root is None or root.tag == _NULL:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise InvalidValue(f"{path} must hold lines of the form `flag: value`.")
        loader.flatten_mapping(root)
        for key, node in root.value:
            name = _canonical(str(key.value).lstrip("-").lower())
            value = value_of(node, _is_switch(name.removeprefix("no_")))
            if name.startswith("no_") and isinstance(value, bool):
                name, value = name.removeprefix("no_"), not value
            # A flag without a value keeps its default, but a key's default is to have none.
            if value is not None or name == "api_key":
                options[name] = value
    except yaml.YAMLError as error:
        raise InvalidValue(f"{path} is not valid YAML: {error}") from error
    return options


def _canonical(spelled: str) -> str:
    name = spelled.replace("-", "_")
    return "optimization_level" if re.fullmatch(r"O\d?", name) else _ALIASES.get(name, name)


def _is_switch(name: str) -> bool:
    known = name in SWITCHES or name == "help" or isinstance(_DEFAULTS.get(name), bool)
    return known or name.startswith(("enable_", "disable_"))


def _decoded(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text


def _spell(name: str, value: Any) -> list[str]:
    flag = name.replace("_", "-")
    if isinstance(value, bool) and _is_switch(name):
        return [f"--{flag}" if value else f"--no-{flag}"]
    values = value if isinstance(value, list) else [value]
    if (
        name == "allowed_origins"
        and values
        and isinstance(listed := _decoded(str(values[0])), list)
    ):
        values = listed
    return [f"--{flag}={json.dumps(v) if isinstance(v, dict) else v}" for v in values]
