"""The small YAML or JSON files that list a graph's other files."""

from pathlib import Path
from typing import Any

import yaml

from graphmill.ingest.array_files import require_file
from graphmill.support.errors import InputError
from graphmill.support.yaml_faults import invalid_yaml

_MAX_BYTES = 1 << 20


class _TextLoader(yaml.BaseLoader):
    """Every value stays as written, so that a column may be called `no` or `007`. A repeated key is refused."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: Any) -> Any:
        plain = isinstance(node, yaml.ScalarNode) and node.style is None
        return None if plain and node.value in ("", "~", "null") else super().construct_scalar(node)


def read_metadata(path: Path, *, as_text: bool = False) -> Any:
    require_file(path)
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path}: is over {_MAX_BYTES >> 20} MiB, too large for metadata. Check the path.")
    content = path.read_bytes()
    if path.suffix.lower() == ".json":  # It is YAML too, but for tabs as indentation.
        content = content.replace(b"\t", b" ")
    try:
        document = yaml.load(content, _TextLoader if as_text else yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise invalid_yaml(path, content, error) from error
    if document is None:
        raise InputError(f"{path}: is empty. List the graph's files in it.")
    return document
