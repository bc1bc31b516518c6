"""`graphmill import`"""

import argparse
import math
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphmill.cli.command import Commands, Result, add_command, size
from graphmill.cli.paths import quoted
from graphmill.ingest.options import Options, parse_delimiter, parse_encoding
from graphmill.support.errors import InputError

if TYPE_CHECKING:
    from graphmill.ingest.parts import Parts
    from graphmill.ingest.triples.folders import TripleFiles
    from graphmill.ingest.typed import TypedParts
    from graphmill.ingest.workspace import Workspace
    from graphmill.store import Graph

_TABLES = ("edges", "nodes", "features", "triples")
# The flags that only some inputs take.
_FOR_EDGES = (
    *("nodes", "features", "src", "dst", "id", "label"),
    *("feature_columns", "label_separator", "feature_lists"),
    *("categorical", "edge_id", "edge_label", "edge_split", "edge_features", "bipartite", "one_sided"),
    *("graph_id", "graphs"),
)
_FOR_TABLES = ("time", "weight")
_FOR_TEXT = ("header", "no_header", "delimiter", "encoding", "decimal", "hash_rows", "time_format")
_INPUTS = ("edges", "triples", "layout", "nodes", "features", "graphs")
_TRIPLE_FILES = ("valid", "test", "entity_names", "relation_names", "types")
_FOR_TRIPLES = (*_TRIPLE_FILES, "columns", "numbered", "type_prefix", "quoted")
_NOT_FOR_TRIPLES = ("as_of", "feature_type", "undirected", "unlabelled", "label_kind")
_OPPOSITES = {"undirected": "directed", "numbered": "named", "quoted": "unquoted"}


def register(commands: Commands) -> None:
    parser = add_command(commands, "import", "Make a store from your files, or from a well-known data set.", run)
    add_store_flags(parser, default_memory="half of the machine's")

    inputs = parser.add_argument_group("input")
    source = inputs.add_mutually_exclusive_group(required=True).add_argument
    source("--edges", metavar="F", help="a table with a row an edge: a file, a folder or glob of parts, a URL, or -")
    source("--triples", metavar="F", help="a knowledge graph: a table of head, relation and tail, or .nt")
    layouts = "a database: a folder of tables, or a SQLite or DuckDB file; a schema file; "
    layouts += "an OGB, GraphBolt, DGL or CSC folder; a graph's .npz; a folder of triples"
    source("--from", dest="layout", metavar="PATH", help=layouts)
    source("--dataset", metavar="NAME", help="download a well-known set, such as ogbn-products or FB15k-237")
    add = inputs.add_argument
    add("--nodes", metavar="F", help="a table with a row a node: id, label, split, features")
    add("--features", metavar="F", help="rows in the order of --nodes (.npy, .npz), a table by id, or JSON")
    add("--graphs", metavar="F", help="a table with a row a whole graph: id, label, split, features")
    sides = "the two ends of --edges are different kinds of node, so user 1 is not item 1; you may name them"
    kinds = inputs.add_mutually_exclusive_group().add_argument
    kinds("--bipartite", "--two-sided", type=_sides, nargs="?", const=(), metavar="A,B", help=sides)
    kinds("--one-sided", action="store_const", const=True, help="they are one kind, whatever their columns are called")
    add("--mirror", metavar="URL", help="where --dataset downloads from (default: $GRAPHMILL_MIRROR, else its home)")
    add("--sha256", metavar="HEX", help="the digest that the download must have")

    _add_triple_flags(parser)

    add = parser.add_argument_group("columns, by name or by position from 1").add_argument
    add("--src", metavar="C", help="an edge's source (default: one named like it, else the first)")
    add("--dst", metavar="C", help="an edge's target (default: one named like it, else the second)")
    add("--id", metavar="C", help="a node's id (default: id, else the first)")
    add("--graph-id", metavar="C", help="the graph, such as a molecule, that a node or an edge belongs to")
    add(
        "--label",
        metavar="C[,C...]",
        help="a node's or a graph's class (default: label), or several columns of 0 and 1",
    )
    add(
        "--split",
        metavar="C",
        help="train, valid or test (default: split); random; time; none (triples); or which of --from",
    )
    add("--time", metavar="C", help="the time of an edge, of a node, or of both")
    add("--node-time", metavar="C", help="the time of a node, if its column is not the one of --time")
    add("--as-of", metavar="C|TIME|end", help="when the nodes' labels hold: a column of times, one time, or the end")
    add("--weight", metavar="C", help="an edge's weight")
    add("--feature-columns", metavar="C,C...", help="the features (default: numbers and categories); '' for none")
    add("--categorical", metavar="C,C...", help="categories too, even if numbers or rarely repeated; '' guesses none")
    add("--edge-label", metavar="C[,C...]", help="an edge's class or number, for `gnn train --task edge`")
    add("--edge-features", metavar="C,C...", help="an edge's features (default with --edge-label: as for nodes)")
    add("--edge-split", metavar="C", help="an edge's split, for --task edge and --task link")
    add("--edge-id", metavar="C", help="what predictions call an edge (default: id, else the number of its row)")
    add("--text-model", metavar="NAME", help="a sentence model to embed a database's free text; needs graphmill[text]")
    add("--encoding-from", type=Path, metavar="RUN", help="make features of the columns as that run or store did")

    group = parser.add_argument_group("edges, labels and splits")
    direction = group.add_mutually_exclusive_group().add_argument
    direction("--undirected", action="store_const", const=True, help="add the reverse of each edge")
    direction("--directed", action="store_const", const=False, dest="undirected", help="add none, even if OGB would")
    add = group.add_argument
    add("--duplicates", choices=["keep", "merge"], help="default: merge if --undirected without times or weights")
    add("--self-loops", choices=["keep", "drop"], help="default: keep")
    add("--label-kind", choices=["classes", "numbers"], help="numbers are for regression (default: by the values)")
    add("--label-separator", type=_text, metavar="S", help="the label lists several classes, with S between them")
    add("--unlabelled", "--unlabeled", metavar="A,B...", help="labels that mean none, as a blank does; '' for no other")
    add("--split-fractions", type=fractions, metavar="A,B,C", help="at random or by time (default 0.8,0.1,0.1)")

    add = parser.add_argument_group("how files are written, where import cannot tell").add_argument
    for flag, meaning in (("--header", "names the columns"), ("--no-header", "is data")):
        text = f"the first row {meaning} in these of {','.join(_TABLES)} (default: all)"
        add(flag, type=_tables, nargs="?", const=_TABLES, metavar="TABLES", help=text)
    add(
        "--delimiter",
        type=_flag_type(parse_delimiter),
        metavar="CHAR",
        help="between the fields of text tables; or '::', 'tab', 'space'",
    )
    add("--encoding", type=encoding, metavar="NAME", help="of text files, such as cp1252 (default: UTF-8)")
    add("--decimal", choices=["point", "comma"], help="the decimal mark, where numbers such as 1.200 leave it open")
    add("--hash-rows", choices=["ids", "comments"], help="what rows such as #3,1 are")
    add("--time-format", metavar="FORMAT", help="such as %%d/%%m/%%Y")
    add("--feature-lists", choices=["vectors", "indices"], help="what the lists of a JSON feature file hold")


def _add_triple_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("triples")
    add = group.add_argument
    add("--valid", metavar="F", help="validation triples (default without --test: a tenth of --triples)")
    add("--test", metavar="F", help="test triples (default without --valid: a tenth of --triples)")
    order = "a letter a column: h, r, t, w weight, d date or time, s split, x none (default: by the header, else hrt)"
    add("--columns", metavar="ORDER", help=f"{order}; or the names of head,relation,tail")
    add("--entity-names", metavar="F", help="a number and a name on each line, or just a name")
    add("--relation-names", metavar="F", help="the same for relations")
    ids = group.add_mutually_exclusive_group().add_argument
    ids("--numbered", action="store_const", const=True, help="the triples hold numbers from 0, which are kept")
    ids("--named", action="store_const", const=False, dest="numbered", help="they hold names, even if like numbers")
    types = group.add_mutually_exclusive_group().add_argument
    types("--types", metavar="F", help="a table of entity and type")
    types("--type-prefix", metavar="S", help="an entity's type is its name up to S (default: :: if all have it)")
    quotes = group.add_mutually_exclusive_group().add_argument
    quotes("--quoted", action="store_const", const=True, help="quotation marks enclose fields, as in CSV")
    quotes("--unquoted", action="store_const", const=False, dest="quoted", help="they are part of names")


def add_store_flags(parser: argparse.ArgumentParser, default_memory: str) -> None:
    add = parser.add_argument
    add("store", type=Path, metavar="STORE", help="the folder to write")
    add("--force", action="store_true", help="replace the store that is there")
    add("--memory", type=size, metavar="SIZE", help=f"limit on resident memory, such as 2G (default: {default_memory})")
    add(
        "--feature-type",
        choices=("float32", "float16", "bfloat16", "int8"),
        help="how the nodes' dense features are stored (default: float32)",
    )


def run(args: argparse.Namespace) -> Result:
    from graphmill.ingest.locations import local
    from graphmill.ingest.typed import assemble_any
    from graphmill.ingest.workspace import write_store

    inputs = {name: getattr(args, name) for name in (*_INPUTS, *_TRIPLE_FILES) if getattr(args, name) is not None}
    if [*inputs.values()].count("-") > 1:
        raise InputError("-: stands for standard input, which can be one table only. Give the others as files.")
    given = {field.name: vars(args).get(field.name) for field in fields(Options)}
    given["fractions_given"] = args.split_fractions is not None
    options = Options(**{name: value for name, value in given.items() if value is not None})

    def build(workspace: "Workspace") -> "Graph":
        vars(args).update({name: local(location, workspace) for name, location in inputs.items()})
        files = _triple_files(args)
        if args.layout and files is None and _is_database(args.layout, workspace):
            _refuse_other_flags(args, triples=False, database=True)
            return _read_database(args, options, workspace)
        triples = files is not None or (args.dataset is not None and _holds_triples(args.dataset))
        _refuse_other_flags(args, triples)
        if triples:
            return _read_triples(args, files, options, workspace)
        return assemble_any(_read(args, options, workspace), options, workspace)

    write_store(args.store, build, memory=args.memory, force=args.force, feature_type=args.feature_type)
    result = describe_new_store(args.store)
    return result._replace(fields=result.fields | ({"schema": str(args.proposed)} if "proposed" in args else {}))


def describe_new_store(path: Path) -> Result:
    from graphmill.store.summary import format_summary, summarise_store

    summary = summarise_store(path)
    counts = {key: value for key, value in summary["report"].items() if type(value) is int}
    return Result(counts | summary, f"{format_summary(summary)}\nNext: graphmill {_how_to_train(summary)}")


def _how_to_train(summary: dict[str, Any]) -> str:
    from graphmill.store import LABEL, RELATION
    from graphmill.store.whole_graphs import GRAPH, are_whole_graphs

    nodes, edges, store = summary["node_types"], summary["edge_types"], quoted(summary["path"])
    if are_whole_graphs(edges) and LABEL not in nodes[GRAPH]["columns"]:
        return f"predict RUN --store {store} --out predictions.csv"
    if (tables := summary["report"].get("tables")) and not any(LABEL in one["columns"] for one in nodes.values()):
        return f"train {store} --out RUN {_likely_question(tables, nodes)}"
    for types in nodes, edges:
        if labelled := [name for name, one in types.items() if LABEL in one["columns"]]:
            return f"train {store} --out RUN" + f" --for {quoted(labelled[0])}" * (len(labelled) > 1)
    if len(nodes) == len(edges) == 1 and any(RELATION in one["columns"] for one in edges.values()):
        return f"train {store} --out RUN"
    own = [name for name in edges if ":rev_" not in name]
    return f"train {store} --out RUN --task link" + (f" --for {quoted(own[0])}" if len(own) > 1 else "")


def _likely_question(tables: dict[str, Any], nodes: dict[str, Any]) -> str:
    """Who will have no more events: of people if there are any, and the largest table with times of its own."""
    from graphmill.ingest.column_names import names_people

    size = {name: one["count"] for name, one in nodes.items()}
    pairs = [
        (names_people(parent.lower().removesuffix("s")), "time" in table, size[name], size[parent], parent, name)
        for name, table in tables.items()
        for parent in table.get("references", {}).values()
        if parent != name and nodes[name]["columns"].get("time", "").startswith("datetime")
    ]
    if not pairs:
        return "--for TABLE --examples FILE"
    parent, events = map(quoted, max(pairs)[-2:])
    return f'--for {parent} --target "count(*) = 0" --over {events} --window 30d --active 90d'


def _refuse_other_flags(args: argparse.Namespace, triples: bool, database: bool = False) -> None:
    from graphmill.ingest.layouts import find_schema

    edges = args.edges is not None
    missing = args.layout is not None and not args.layout.exists()  # Its reader says so.
    schema = database or (args.layout is not None and not triples and find_schema(args.layout) is not None)
    if args.bipartite is not None and (args.nodes or args.features):
        raise InputError("--bipartite: takes one table. List tables of nodes in a schema file, and give it to --from.")
    for names, applies, inputs in (
        (_FOR_TEXT, edges or triples or missing or schema, "--edges, with a schema or with triples"),
        (("encoding_from",), edges or missing or schema, "--edges or with a schema"),
        (_FOR_EDGES, edges, "--edges"),
        (("node_time",), not (triples or schema), "--edges or with another tool's layout"),
        (_FOR_TABLES, not schema, "--edges, with triples or with another tool's layout; a schema has keys for it"),
        (_FOR_TRIPLES, triples or missing, "--triples, or with a folder or data set of triples"),
        (_NOT_FOR_TRIPLES, not triples, "graphs that are not triples"),
        (("text_model",), database or missing, "a database"),
        (("undirected", "duplicates", "self_loops"), not database, "edges, and a database has references"),
        (("mirror", "sha256"), args.dataset is not None, "--dataset"),
    ):
        for name in names:
            if (value := getattr(args, name)) is not None and not applies:
                flag = _OPPOSITES[name] if value is False else name.replace("_", "-")
                raise InputError(f"--{flag}: applies only together with {inputs}. Leave it out.")


def _is_database(path: Path, workspace: "Workspace") -> bool:
    from graphmill.ingest.layouts import find_schema, is_layout

    if schema := find_schema(path):
        return "tables" in schema[1]
    if is_layout(path) or path.suffix == ".npz":
        return False
    from graphmill.ingest.database.listing import is_database

    return is_database(path, workspace)


def _read_database(args: argparse.Namespace, options: Options, workspace: "Workspace") -> "Graph":
    from graphmill.ingest.database.building import build_database
    from graphmill.ingest.database.proposal import propose_schema
    from graphmill.ingest.database.schema import parse_database
    from graphmill.ingest.layouts import find_schema

    if given := find_schema(args.layout):
        return build_database(parse_database(*given), options, workspace)
    schema = propose_schema(args.layout, args.store, options, workspace)
    args.proposed = schema.path
    return build_database(schema, options, workspace)


def _holds_triples(dataset: str) -> bool:
    from graphmill.ingest.datasets import holds_triples

    return holds_triples(dataset)


def _triple_files(args: argparse.Namespace) -> "TripleFiles | None":
    from graphmill.ingest.triples.folders import TripleFiles, find_triples

    if args.triples:
        return find_triples(args.triples) or TripleFiles(args.triples)
    return find_triples(args.layout) if args.layout else None


def _read_triples(
    args: argparse.Namespace, files: "TripleFiles | None", options: Options, workspace: "Workspace"
) -> "Graph":
    from graphmill.ingest.triples.files import read_files
    from graphmill.ingest.triples.folders import find_triples

    if files is None:
        from graphmill.ingest.datasets import fetch_triples, known_name

        name = known_name(args.dataset)
        folder, digest = fetch_triples(name, workspace.scratch_file().with_name(name), args.mirror, args.sha256)
        workspace.report["dataset"] = {"name": name, "sha256": digest}
        files = find_triples(folder)
        assert files is not None
    named = {name: getattr(args, name) for name in _TRIPLE_FILES if getattr(args, name)}
    return read_files(replace(files, **named), options, workspace)


def _read(args: argparse.Namespace, options: Options, workspace: "Workspace") -> "Parts | TypedParts":
    if args.graph_id or args.graphs:
        from graphmill.ingest.whole_graphs import read_whole_graphs

        if args.features or args.bipartite is not None:
            flag = "--features" if args.features else "--bipartite"
            raise InputError(f"{flag}: does not apply to whole graphs. Give the nodes' columns in --nodes.")
        return read_whole_graphs(args.edges, args.nodes, args.graphs, options, workspace)
    if args.bipartite is not None:
        from graphmill.ingest.schema import read_two_sided

        return read_two_sided(args.edges, args.bipartite, options, workspace)
    if args.edges:
        from graphmill.ingest.tabular import read_tables

        return read_tables(args.edges, args.nodes, args.features, options, workspace)
    from graphmill.ingest.layouts.named_columns import name_columns

    if args.layout:
        from graphmill.ingest.layouts import read_layout

        parts = read_layout(args.layout, options, workspace)
    else:
        from graphmill.ingest.datasets import read_dataset

        parts = read_dataset(args.dataset, args.mirror, args.sha256, options, workspace)
    name_columns(parts, options)
    return parts


def fractions(text: str) -> tuple[float, float, float]:
    try:
        train, valid, test = map(float, text.replace("/", ",").split(","))
    except ValueError:
        train = valid = test = math.nan
    total = train + valid + test
    if not (train > 0 and valid >= 0 and test >= 0 and (abs(total - 1) < 0.011 or abs(total - 100) < 1.1)):
        raise argparse.ArgumentTypeError(f"{text!r} is not three shares that add up to 1, such as 0.6,0.2,0.2")
    return train / total, valid / total, test / total


def _tables(text: str) -> tuple[str, ...]:
    if not set(text.split(",")) <= set(_TABLES):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of tables from {','.join(_TABLES)}")
    return tuple(text.split(","))


def _flag_type(parse: Callable[[str], str]) -> Callable[[str], str]:
    def checked(text: str) -> str:
        try:
            return parse(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


encoding = _flag_type(parse_encoding)


def _sides(text: str) -> tuple[str, ...]:
    sides = tuple(name.strip() for name in text.split(","))
    if len(sides) != 2 or sides[0] == sides[1]:
        raise argparse.ArgumentTypeError(f"{text!r} is not two different names, such as user,item")
    return sides


def _text(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("it cannot be empty")
    return text
