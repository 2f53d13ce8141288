"""The command line of `reprise serve` and its --config file, in all of vLLM's spellings."""

import os
import re
from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

from reprise.compat import IGNORED, LISTS, SWITCHES
from reprise.config import EngineConfig
from reprise.errors import InvalidValue
from reprise.files import read_text
from reprise.fleet.settings import FleetSettings, LaunchSettings
from reprise.server.options import Options, json_or_text, option_name, read_mapping
from reprise.server.settings import ServerSettings

_DEFAULTS = {"model": None, "config": None, "help": False} | {
    field.name: field.default
    for kind in (EngineConfig, ServerSettings, FleetSettings)
    for field in fields(kind)
}
_FLAG = re.compile(r"(?P<name>--?[A-Za-z][\w-]*)(\.(?P<key>[\w.-]*))?(=(?P<value>.*))?", re.DOTALL)
_ON, _OFF = ("true", "t", "yes", "y", "on", "1"), ("false", "f", "no", "n", "off", "0")


def read_launch_line(options: Options) -> LaunchSettings:
    """A later --config file overrides an earlier one, and the line overrides them all."""
    for name in reversed(options.pop("config", [])):
        options = _read_file(Path(name)) | options
    if isinstance(token := options.pop("hf_token", None), str):  # Bare, it means the saved one.
        os.environ["HF_TOKEN"] = token
    return LaunchSettings.from_options(options)


def parse_arguments(arguments: list[str]) -> Options:
    """Any dotted key or unknown switch is legal here, so each flag is declared as it is met."""
    parser = _Parser(add_help=False, argument_default=SUPPRESS)
    parser.add_argument("model", nargs="?", action=_Model)
    for flag in filter(None, map(_FLAG.fullmatch, dict.fromkeys(arguments))):
        name = option_name(flag["name"])
        if _is_switch(name):
            dest, state = name.removeprefix("no_"), _switch_state(name, flag["value"])
            parser.add_argument(flag[0], dest=dest, action="store_const", const=state)
        else:
            nargs: Any = "*" if _is_list(name) else "?" if flag["value"] is None else 0
            parser.add_argument(flag[0], dest=name, action=_Value, nargs=nargs)
    namespace, strays = parser.parse_known_args(arguments)
    if strays:
        raise InvalidValue(f"{strays[0]} follows no flag. Name only one model.")
    return vars(namespace)


class _Parser(ArgumentParser):
    def _parse_optional(self, word: str) -> Any:
        """A value may start with a dash, as in `--api-key -9fA` or `--seed -1e3`."""
        return super()._parse_optional(word) if _FLAG.fullmatch(word) else None


class _Model(Action):
    def __call__(self, _: object, options: Namespace, model: Any, word: Any = None) -> None:
        if "model" in options:
            raise InvalidValue(f"{model} follows no flag, and the model is {options.model}.")
        options.model = model


class _Value(Action):
    """Sets an option, or one key of a JSON option. Lists and --config add up when repeated."""

    def __call__(self, _: object, namespace: Namespace, after: Any, word: Any = None) -> None:
        name, options, flag = self.dest, vars(namespace), _FLAG.fullmatch(word)
        assert flag
        given = flag["value"], *(after if isinstance(after, list) else [after])
        values = [value for value in given if value is not None]
        if not values and name in _DEFAULTS:
            raise InvalidValue(f"{name} needs a value.", name)
        is_key = values and flag["key"] and name != "config"
        if is_key and isinstance(options.setdefault(name, {}), dict):
            options[name][flag["key"]] = json_or_text(values[0])
        elif values and (_is_list(name) or name == "config"):
            options[name] = [*options.get(name, ()), *values]
        else:
            options[name] = values[0] if values else True


def _is_list(name: str) -> bool:
    return name in LISTS or isinstance(_DEFAULTS.get(name), tuple)


def _is_switch(name: str) -> bool:
    name = name.removeprefix("no_")
    if name in IGNORED:
        return name in SWITCHES
    return isinstance(_DEFAULTS.get(name), bool) or name.startswith(("enable_", "disable_"))


def _switch_state(name: str, value: str | None) -> bool:
    word = "true" if value is None else value.lower()
    if word not in _ON + _OFF:
        raise InvalidValue(f"{name} cannot be {value!r}. Use true or false.", name)
    return (word in _ON) != name.startswith("no_")


def _read_file(path: Path) -> Options:
    import yaml

    class Loader(yaml.SafeLoader):
        """Keeps a date inside an object as text, since JSON has no dates."""

    Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)

    def value_of(node: yaml.Node, name: str) -> Any:
        """Text stays as it was typed, where YAML would make 0123456 octal and 3.10 a float."""
        if isinstance(node, yaml.SequenceNode):
            return [value_of(item, name) for item in node.value]
        value = loader.construct_object(node, deep=True)
        is_switch = isinstance(value, bool) and (_is_switch(name) or name == "hf_token")
        return value if is_switch or isinstance(value, dict | set | None) else node.value

    try:
        loader = Loader(read_text(path.expanduser()))
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            if root is None or not loader.construct_document(root):
                return {}
            raise InvalidValue(f"{path} must hold lines of the form `flag: value`.")
        loader.flatten_mapping(root)
        names = [(option_name(str(key.value).lower()), node) for key, node in root.value]
        return read_mapping((name, value_of(node, name)) for name, node in names)
    except yaml.YAMLError as error:
        raise InvalidValue(f"{path} is not valid YAML: {error}") from error
