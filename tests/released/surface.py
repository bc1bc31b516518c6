"""What the manual shows of Python names and signatures, commands and flags, keys of configs, and the server's routes.

    python -m tests.released.surface    (or `make pin`)

adds what is new to surface.yaml. It lets a pinned name go or change only if the changelog names it.

The surface is {owner: {member: traits}}, such as a function, its parameter, and that one's position and default.
Owners, members and traits may only be added. REQUIRED is the reverse: it may go, and may only come with a new owner.
"""

import argparse
import dataclasses
import inspect
import re
import sys
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import msgspec
import yaml

PIN = Path(__file__).with_name("surface.yaml")
ROOT = Path(__file__).parents[2]
REQUIRED, ANY_VALUE = "required", "any value"

MODULES = ["graphmill", "graphmill.nn", "graphmill.pyg", "graphmill.kge", "graphmill.stream", "graphmill.profile"]
# The members that the manual names. A class's others are the package's own business.
MEMBERS = {
    "graphmill:Graph": "num_nodes num_edges ids splits columns edges node_sets edge_sets path save",
    "graphmill:Estimator": "fit logits",
    "graphmill:Batch": "seeds blocks step seed items pairs to __getitem__ __setitem__",
    "graphmill:Block": "num_src num_dst num_edges src_nodes dst_nodes src_times dst_times edge_index edge_ids "
    "edge_column relation src_nodes_of dst_nodes_of to_pyg",
    "graphmill.nn:ControlVariateGCN": "prepare update_history history",
    "graphmill.nn:ControlVariateSAGE": "prepare update_history history",
    "graphmill.kge:TrainedModel": "predict similar score evaluate export entities relations entity_embeddings "
    "relation_embeddings",
    "graphmill.stream:Subscriber": "__init__ model lock refresh follow",
    "graphmill.stream:PublishedModel": "version label tables ids rows find lookup weights notes",
    "graphmill.stream:Executor": "start run",
    "graphmill.stream:Slice": "label index ids edges labels features",
    "graphmill.stream:Context": "model seed admit map",
    "graphmill.profile:Recipe": "read tables",
    "graphmill.profile:Table": "name columns rows",
    "graphmill.profile:Capture": "rank path runtime_calls kernels collective_calls annotations",
}
# Users get these from the names above, and never import them. So they are pinned by what they are, and may move.
HANDED_OUT = {
    "a pipeline": (
        "graphmill.sampling:Batches",
        "sample_neighbors sample_negatives random_walks fetch fetch_by_type map to prefetch epoch __iter__ __len__",
    ),
    "a trained run": ("graphmill.api.results:TrainedRun", "predict evaluate explain export to_pandas to_arrow"),
    "an evaluation": ("graphmill.api.results:Evaluation", "to_pandas to_arrow"),
    "an explanation": ("graphmill.api.results:Explanation", "to_pandas to_arrow"),
    "a graph source": ("graphmill.sources.base:GraphSource", "map_nodes"),
    "fetched rows": ("graphmill.sampling:Rows", "tensor"),
    "pairs": ("graphmill.sampling:Pairs", "source_rows target_rows negative_rows"),
    "a node set": ("graphmill.store.sets:NodeSet", "ids columns splits"),
    "an edge set": ("graphmill.store.sets:EdgeSet", "offsets sources columns"),
    "a text column": ("graphmill.store.columns:Text", "tolist __getitem__"),
    "a sparse column": ("graphmill.store.columns:SparseMatrix", "shape offsets indices values"),
    "a label column": ("graphmill.store.columns:Categories", "codes names"),
    "a shared graph": ("graphmill.store.sharing.attached:SharedGraph", "node_array barrier"),
    "a stream's model": ("graphmill.stream.model:ModelState", "table tables weights notes optimizer state"),
    "a stream's table": ("graphmill.runtime.keyed:KeyedTable", "find gather write"),
}
# What `**keywords` and users' files may hold.
KEYS = {
    "settings of graphmill.train": "graphmill.settings.gnn:GnnSettings",
    "settings of graphmill.kge.train": "graphmill.settings.kge:KgeSettings",
    "a stream's config": "graphmill.stream.config:ConfigSchema",
    "a schema's nodes": "graphmill.ingest.schema:_Nodes",
    "a schema's edges": "graphmill.ingest.schema:_Edges",
}
INTERNAL = {"product_features", "epochs_given"}  # keywords that only the package passes
EXECUTORS = {"evaluate": "evaluate:Evaluate", "kge": "kge:TrainKge", "gnn": "gnn:TrainGnn"}


def describe():
    surface = dict([*python_names(), *commands(), *keys(), *routes()])
    return {owner: {name: sorted(own[name]) for name in own.keys() - INTERNAL} for owner, own in surface.items()}


def words_of(*paths):
    """Those that stand as code. A flag also stands for the keyword and the key of its name."""
    code = re.findall(r"```.*?```|`[^`]+`", "\n".join(path.read_text() for path in paths), re.DOTALL)
    words = set(re.findall(r"-{0,2}\w[\w-]*", " ".join(code)))
    return words | {word.lstrip("-").replace("-", "_") for word in words}


def shown(surface):
    """What a program that follows the manual can depend on. It passes arguments by position without naming them."""
    words = words_of(ROOT / "README.md", *(ROOT / "docs").rglob("*.md"))

    def is_shown(owner, name, traits):
        """The reference shows all but the keys of settings, configs and schemas."""
        is_key = owner.startswith((*KEYS, "the executor "))
        return not is_key or name in words or REQUIRED in traits

    kept = {
        owner: {name: own[name] for name in own if is_shown(owner, name, own[name])} for owner, own in surface.items()
    }
    return {owner: own for owner, own in kept.items() if own}


def breaks(pinned, now, announced=()):
    """What a user of `pinned` would find broken in `now`, but for the names that are `announced`."""
    for owner, members in pinned.items():
        if owner not in now:
            yield f"{owner} is gone"
            continue
        for name, traits in members.items():
            if name in announced:
                continue
            if name not in now[owner]:
                yield f"{owner}: {name} is gone"
                continue
            lost = set(traits) - set(now[owner][name]) - {REQUIRED}
            is_limited = any(trait.startswith("choice ") for trait in now[owner][name])
            if {ANY_VALUE, "string"} & set(now[owner][name]) and not is_limited:
                lost = {trait for trait in lost if not trait.startswith("choice ")}
            yield from (f"{owner}: {name} has lost `{trait}`" for trait in sorted(lost))
        for name, traits in now[owner].items():
            if REQUIRED in traits and REQUIRED not in members.get(name, ()) and name not in announced:
                yield f"{owner}: {name} is now required"


def python_names():
    for name in MODULES:
        module = import_module(name)
        yield name, dict.fromkeys(module.__all__, ())
        for public in module.__all__:
            value = getattr(module, public)
            if inspect.isfunction(value):
                yield f"{name}.{public}()", parameters(value)
            elif inspect.isclass(value):
                usual = {"graphmill.nn": "__init__ forward", "graphmill.pyg": "__init__"}.get(name, "")
                yield from members(f"{name}.{public}", value, f"{usual} {MEMBERS.get(f'{name}:{public}', '')}")
    for title, (place, names) in HANDED_OUT.items():
        yield from members(title, resolve_name(place), names)


def members(title, kind, names):
    on_instances = {name for base in kind.__mro__ for name in vars(base).get("__annotations__", ())}
    on_instances |= {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    on_instances |= set(kind.__init__.__code__.co_names) if inspect.isfunction(kind.__init__) else set()
    present = [name for name in names.split() if hasattr(kind, name) or name in on_instances]
    methods = [name for name in present if inspect.isfunction(getattr(kind, name, None))]
    if present:
        yield title, {name: ["method" if name in methods else "attribute"] for name in present}
    for name in methods:
        yield f"{title}.{name}()", constructor(kind) if name == "__init__" else parameters(getattr(kind, name))


def constructor(kind):
    """With the keywords that it hands on to its base classes."""
    found = parameters(kind.__init__)
    for base in kind.__mro__[1:]:
        if "**" not in found or not base.__module__.startswith("graphmill"):
            break
        inherited = parameters(base.__init__)
        del found["**"]
        for name, traits in inherited.items():
            found.setdefault(name, [trait for trait in traits if trait.startswith("default ")])
    return found


def parameters(function):
    found, listed = {}, [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    for position, one in enumerate(listed):
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            found["*" if one.kind == one.VAR_POSITIONAL else "**"] = []
            continue
        found[one.name] = [REQUIRED] if one.default is one.empty else default(one.default)
        found[one.name] += [] if one.kind == one.KEYWORD_ONLY else [f"position {position}"]
    return found


def default(value):
    """None stands for "chosen for you", and so promises no value."""
    return [f"default {value!r}"] if isinstance(value, bool | int | float | str) and value != argparse.SUPPRESS else []


def commands(parser=None):
    parser = parser or resolve_name("graphmill.cli.main:build_parser")()
    flags, below, position = {}, [], 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            flags |= dict.fromkeys(action.choices, ())
            below += action.choices.values()
            continue
        if action.nargs == 0:
            traits = ["alone"]
        else:
            traits = default(action.default) + ([f"choice {one}" for one in action.choices or ()] or [ANY_VALUE])
            traits += ["alone"] * (action.nargs in ("?", "*"))
            traits += ["several"] * (action.nargs in ("+", "*") or isinstance(action, argparse._AppendAction))
        position += not action.option_strings
        names = sorted(action.option_strings, key=lambda name: not name.startswith("--")) or [f"argument {position}"]
        flags |= dict.fromkeys(names, traits)
        if action.required and action.nargs not in ("?", "*"):  # Said of one name, so that a flag may gain another.
            flags[names[0]] = [*traits, REQUIRED]
    yield f"$ {parser.prog}", flags
    for command in below:
        yield from commands(command)


def keys():
    for title, place in KEYS.items():
        (root,), definitions = msgspec.json.schema_components([resolve_name(place)], ref_template="{name}")
        yield from fields(title, root, definitions, with_defaults=False)  # Presets supply those.
    for name, place in EXECUTORS.items():
        yield f"the executor {name}", dict.fromkeys(resolve_name(f"graphmill.stream.executors.{place}").keys(), ())


def routes():
    limits = resolve_name("graphmill.serve.limits:Limits")()
    document = resolve_name("graphmill.serve.openapi:document")(limits, False, {})
    definitions = document["components"]["schemas"]
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            yield route, {f"status {status}": () for status in operation["responses"]}
            if "requestBody" in operation:
                body = operation["requestBody"]["content"]["application/json"]["schema"]
                yield from fields(f"{route} takes", body, definitions)
            answer = next(iter(operation["responses"]["200"]["content"].values()))["schema"]
            yield from fields(f"{route} gives", answer, definitions, is_answer=True)
    yield from fields("a refusal gives", definitions["Failure"], definitions, is_answer=True)


def fields(title, schema, definitions, *, is_answer=False, with_defaults=True):
    """The objects of a JSON schema, each as an owner. What a request must have, an answer must go on having."""

    def alternatives(schema):
        if "$ref" in schema:
            yield from alternatives(definitions[schema["$ref"].rpartition("/")[2]])
        else:
            yield schema
            for inner in *schema.get("anyOf", ()), *filter(None, [schema.get("items")]):
                yield from alternatives(inner)

    for one in (one for one in alternatives(schema) if "properties" in one):
        found = {}
        for name, field in one["properties"].items():
            traits = {f"choice {choice}" for way in alternatives(field) for choice in way.get("enum", ())}
            traits |= {way["type"] for way in alternatives(field) if "type" in way}
            traits |= {"always" if is_answer else REQUIRED} if name in one.get("required", ()) else set()
            found[name] = traits | set(default(field.get("default")) if with_defaults else ())
            yield from fields(f"{title} > {name}", field, definitions, is_answer=is_answer, with_defaults=with_defaults)
        yield title, found


def read_pin(path=PIN):
    return yaml.load(path.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def refresh(now, path=PIN, changelog=ROOT / "CHANGELOG.md"):
    if broken := list(breaks(read_pin(path), now, words_of(changelog))) if path.exists() else []:
        sys.exit("\n".join(["Not pinned, since the changelog has no upgrade step for this:", *broken]))
    heading = "# Written by `make pin`: what the manual shows. CONTRIBUTING.md says what is promised of it.\n"
    path.write_text(heading + yaml.safe_dump(shown(now), default_flow_style=None, width=1000))


if __name__ == "__main__":
    refresh(describe())
