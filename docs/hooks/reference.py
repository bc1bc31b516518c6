"""MkDocs hooks that write the reference: the commands from `--help`, Python from docstrings, and HTTP from OpenAPI."""

import argparse
import inspect
import json
import re
import sys
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import yaml
from mkdocs.structure.files import File

from graphmill.cli.main import build_parser
from graphmill.serve import openapi
from graphmill.serve.limits import Limits

sys.path.insert(0, str(Path(__file__).parents[2]))
surface = import_module("tests.released.surface")  # It says what is public, and pins that.

# The classes that have the arguments which a module's public ones share.
BASES = {
    "graphmill.nn": {
        "Every layer": "graphmill.layers.graph_layer:GraphLayer",
        "Every model": "graphmill.layers.stack:Stack",
    }
}


def as_text(words: str) -> str:
    """For a table's cell. Flags and what stands in backticks become code, and nothing else is markup."""
    parts = re.split(r"(`[^`]*`|(?<![\w-])--[a-z][\w-]*)", " ".join(words.split()))
    parts[::2] = (re.sub(r"([*_|\[\]])", r"\\\1", part).replace("<", "&lt;") for part in parts[::2])
    parts[1::2] = (f"`{part.strip('`')}`" for part in parts[1::2])
    return "".join(parts)


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def commands(parser: argparse.ArgumentParser) -> Iterator[argparse.ArgumentParser]:
    """Those that run something."""
    groups = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    yield from (one for group in groups for below in group.choices.values() for one in commands(below))
    yield from [parser] * (not groups)


def command_page(parser: argparse.ArgumentParser) -> str:
    formatter = parser._get_formatter()
    parts = [f"# {parser.prog}", as_text(parser.description or ""), f"```text\n{parser.format_usage()}```"]
    for group in parser._action_groups:
        shown = [one for one in group._group_actions if one.help != argparse.SUPPRESS and one.dest != "help"]
        rows = [
            [
                ", ".join(f"`{form}`" for form in formatter._format_action_invocation(action).split(", ")),
                as_text(formatter._expand_help(action) if action.help else ""),
            ]
            for action in shown
        ]
        if rows and group.title != "on every command":
            title = group.title or ""
            parts += [
                f"## {title[0].upper()}{title[1:]}",
                as_text(group.description or ""),
                table(["Flag", "Meaning"], rows),
            ]
    parts.append("It also takes [the flags of every command](../../reference.md).")
    return "\n\n".join(filter(None, [*parts, parser.epilog and f"```text\n{parser.epilog}\n```"]))


def entry(heading: str, value: object, members: str) -> str:
    """For mkdocstrings, under the name that users write and not that of the module which defines it."""
    options = {"heading": heading, "toc_label": heading}
    if inspect.isclass(value):
        options |= {"members": members.split() or False, "inherited_members": members.split()}
    listed = yaml.safe_dump({"options": options}, default_flow_style=True, width=10_000)
    return f"::: {value.__module__}.{value.__qualname__}\n    {listed}"


def module_page(name: str) -> str:
    module, short = import_module(name), name.replace("graphmill", "gm")
    values = {public: getattr(module, public) for public in sorted(module.__all__, key=str.lower)}
    usual = "forward" if name == "graphmill.nn" else ""
    entries = (
        entry(
            f"{short}.{public}", value, f"{usual} {surface.MEMBERS.get(f'{name}:{public}', '')}".replace("__init__", "")
        )
        for public, value in values.items()
        if not inspect.ismodule(value)
    )
    bases = [entry(title, resolve_name(place), "forward") for title, place in BASES.get(name, {}).items()]
    return "\n\n".join([f"# {name}", inspect.getdoc(module) or "", *bases, *entries])


def returned_page() -> str:
    entries = (
        entry(title.capitalize(), resolve_name(place), members)
        for title, (place, members) in surface.HANDED_OUT.items()
    )
    return "\n\n".join(
        ["# Other objects", "Functions return these, or pass them to your code. You never import them.", *entries]
    )


def http_page() -> str:
    document = openapi.document(Limits(), False, {})

    def kind(schema: dict) -> str:
        if "$ref" in schema:
            name = schema["$ref"].rpartition("/")[2]
            return f"[{name}](#{name.lower()})"
        if "anyOf" in schema or "enum" in schema:
            return " or ".join(map(kind, schema["anyOf"]) if "anyOf" in schema else map("`{}`".format, schema["enum"]))
        return f"list of ({kind(schema['items'])})" if schema.get("items") else schema.get("type", "anything")

    def body(message: dict) -> str:
        return kind(next(iter(message["content"].values()))["schema"]) if message else ""

    routes = [
        [f"`{method.upper()} {path}`", one["summary"], body(one.get("requestBody")), body(one["responses"]["200"])]
        for path, methods in document["paths"].items()
        for method, one in methods.items()
    ]
    parts = [
        "# The server's routes",
        table(["Route", "Gives", "Request", "Answer"], routes),
        "A refusal is a [Failure](#failure).",
    ]
    for name, schema in sorted(document["components"]["schemas"].items()):
        rows = [
            [
                f"`{field}`",
                kind(own),
                "required" if field in schema["required"] else f"`{json.dumps(own.get('default'))}`",
                as_text(own.get("description", "")),
            ]
            for field, own in schema["properties"].items()
        ]
        parts += [
            f"## {name}",
            as_text(schema.get("description", "")),
            table(["Field", "Type", "Default", "Meaning"], rows),
        ]
    return "\n\n".join(parts)


@cache
def pages() -> dict[str, dict[str, str]]:
    """By section, and by place on the site."""
    of_commands = {"-".join(one.prog.split()[1:]): command_page(one) for one in commands(build_parser())}
    of_modules = {name: module_page(name) for name in surface.MODULES} | {"objects": returned_page()}
    return {
        "Commands": {f"reference/commands/{name}.md": text for name, text in of_commands.items()},
        "Python": {f"reference/python/{name}.md": text for name, text in of_modules.items()},
        "HTTP": {"reference/http.md": http_page()},
    }


def on_config(config):
    section = next(entry["Reference"] for entry in config.nav if "Reference" in entry)
    section[1:1] = ({title: [*own] if len(own) > 1 else next(iter(own))} for title, own in pages().items())


def on_files(files, config):
    for own in pages().values():
        for place, text in own.items():
            files.append(File.generated(config, place, content=text))
