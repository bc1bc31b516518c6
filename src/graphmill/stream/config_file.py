"""A YAML file whose faults are named by line and key."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from graphmill.support.errors import InputError, suggest
from graphmill.support.yaml_faults import invalid_yaml

Key = tuple[str | int, ...]
MAX_BYTES, MAX_VALUES, MAX_DEPTH = 1 << 20, 20_000, 32

_Struct = TypeVar("_Struct", bound=msgspec.Struct)
_TAG = "tag:yaml.org,2002:"
_TYPES = {"int": "a whole number", "float": "a number", "str": "text", "bool": "true or false", "null": "nothing"}
_TYPES |= {"array": "a list", "object": "keys with values"}


class _Loader(yaml.SafeLoader):
    """In YAML 1.1, 1e-3 is text, 0930 is not a number but 0730 is an octal one, and 2014-11-01 is not a label."""


_Loader.yaml_implicit_resolvers = {
    first: [(tag, rule) for tag, rule in rules if tag.removeprefix(_TAG) not in ("timestamp", "int", "float")]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(r"[-+]?(0|[1-9][0-9_]{0,30})$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)$"), None
)


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    values: dict[str, Any]
    lines: dict[Key, int]

    @classmethod
    def read(cls, path: Path, other_names: Mapping[str, str]) -> ConfigFile:
        """`other_names` are second spellings of keys at the top."""
        try:
            if path.stat().st_size > MAX_BYTES:
                raise InputError(f"{path}: has over {MAX_BYTES:,} bytes, too many for a config. Check the path.")
            file, loader = cls(path, {}, {}), _Loader(content := path.read_bytes())
            root = loader.get_single_node()
            if not isinstance(root, yaml.MappingNode):
                raise InputError(f"{path}: is not a config. Give the keys out, data, interval and executor.")
            for key, _ in root.value:
                key.value = other_names.get(key.value, key.value) if isinstance(key, yaml.ScalarNode) else key.value
            file._note_lines(root, ())
            file.values.update(loader.construct_document(root))
        except OSError as error:
            raise InputError(f"{path}: cannot be read: {error.strerror}. Check the path.") from None
        except yaml.YAMLError as error:
            raise invalid_yaml(path, content, error) from None
        except (RecursionError, ValueError, KeyError, AttributeError) as error:  # The last come of tags such as !!int.
            if isinstance(error, InputError):
                raise
            raise InputError(f"{path}: is nested too deeply, or has a value that does not fit its tag.") from None
        return file

    def place(self, key: Key) -> str:
        line = next((self.lines[key[:end]] for end in range(len(key), 0, -1) if key[:end] in self.lines), None)
        name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).lstrip(".")
        return ", ".join([str(self.path), *[f"line {line}"] * bool(line), *[name[:200]] * bool(name)])

    def fault(self, key: Key, message: str) -> InputError:
        return InputError(f"{self.place(key)}: {message}")

    def require_known(self, given: Iterable[Any], known: Iterable[str], key: Key) -> None:
        names = list(known)
        for name in given:
            if name not in names:
                raise self.fault((*key, str(name)), f"is not a known key. {suggest(str(name), names)}")

    def convert(self, values: Any, kind: type[_Struct], key: Key = ()) -> _Struct:
        self._require_fields(values, msgspec.inspect.type_info(kind), key)
        try:
            return msgspec.convert(values, kind, strict=False)  # A template puts quotes around numbers too.
        except msgspec.ValidationError as error:
            cause, _, inner = str(error).partition(" - at `$")
            steps = (int(step) if step.isdigit() else step for step in re.findall(r"\w+", inner))
            place, info = (*key, *steps), msgspec.inspect.type_info(kind)
            if missing := re.fullmatch("Object missing required field `(.*)`", cause):
                raise self.fault(place, f"needs the key {missing[1]!r}. Add it.") from None
            choices = _choices(info, place[len(key) :])
            if wrong := re.fullmatch("Invalid enum value '(.*)'", cause):
                raise self.fault(place, f"cannot be {wrong[1][:80]!r}. {suggest(wrong[1], choices)}") from None
            cause = re.sub("`(.*?)`", lambda types: _in_words(types[1]), cause[0].lower() + cause[1:])
            raise self.fault(place, f"cannot be used: {cause}.") from None

    def _require_fields(self, values: Any, info: msgspec.inspect.Type, key: Key) -> None:
        if isinstance(values, dict) and (fields := _fields(info)) is not None:
            self.require_known(values, fields, key)
            for name, value in values.items():
                self._require_fields(value, fields[name], (*key, name))

    def _note_lines(self, node: yaml.Node, key: Key) -> None:
        if len(key) > MAX_DEPTH or len(self.lines) > MAX_VALUES:
            raise InputError(f"{self.path}: has over {MAX_VALUES:,} values or {MAX_DEPTH} levels, the limits.")
        if isinstance(node, yaml.ScalarNode) and re.search("[\0\ud800-\udfff]", node.value):
            raise self.fault(key, "has an escape that stands for no character. Remove it.")
        children: list[tuple[str | int, yaml.Node, yaml.Node]] = []
        if isinstance(node, yaml.MappingNode):
            if not all(isinstance(name, yaml.ScalarNode) for name, _ in node.value):
                raise self.fault(key, "has a key that is not a plain name. Put quotes around values with braces.")
            children = [(name.value, name, value) for name, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            children = [(at, value, value) for at, value in enumerate(node.value)]
        for name, start, value in children:
            if (*key, name) in self.lines:
                raise self.fault((*key, name), f"is given again on line {start.start_mark.line + 1}. Keep one.")
            self.lines[(*key, name)] = start.start_mark.line + 1
            self._note_lines(value, (*key, name))


def _in_words(types: str) -> str:
    names = types.split(" | ")
    return " or ".join(_TYPES.get(name, name) for name in names if name != "null" or len(names) == 1)


def _options(info: msgspec.inspect.Type) -> tuple[msgspec.inspect.Type, ...]:
    return info.types if isinstance(info, msgspec.inspect.UnionType) else (info,)


def _fields(info: msgspec.inspect.Type) -> dict[str, msgspec.inspect.Type] | None:
    struct = next((one for one in _options(info) if isinstance(one, msgspec.inspect.StructType)), None)
    return None if struct is None else {field.encode_name: field.type for field in struct.fields}


def _choices(info: msgspec.inspect.Type, key: Key) -> list[str]:
    for name in key:
        info = (_fields(info) or {}).get(str(name), info)
    return [
        str(value) for one in _options(info) if isinstance(one, msgspec.inspect.LiteralType) for value in one.values
    ]
