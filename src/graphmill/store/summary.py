"""What `graphmill info` says of a store."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from graphmill.store.arrays import HEADER_BYTES, release_pages
from graphmill.store.columns import Categories, Column, SparseMatrix, Text
from graphmill.store.database import TABLES, TEXT_MODEL, UNMATCHED, TableSchema
from graphmill.store.manifest import DIGEST_COVERS, ENCODING, LEFT_OUT, read_manifest
from graphmill.store.packed import PackedMatrix
from graphmill.store.reader import open_store
from graphmill.store.sets import LABEL, NODE, RELATION, TIME, UNCODED, EdgeSet
from graphmill.store.whole_graphs import GRAPH, are_whole_graphs
from graphmill.support.memory import format_size

_INTERNAL = ENCODING, UNCODED, DIGEST_COVERS


def store_bytes(path: Path) -> int:
    manifest = read_manifest(path)
    if manifest.appended:
        return sum(file.bytes for file in manifest.appended.files)
    files = [entry for segment in manifest.segments for entry in segment.files()]
    return sum(HEADER_BYTES + np.dtype(entry.dtype).itemsize * math.prod(entry.shape) for entry in files)


def summarise_store(path: Path) -> dict[str, Any]:
    graph, manifest = open_store(path), read_manifest(path)
    held_out: Counter[str] = Counter()
    for edges in graph.edge_sets.values():
        held_out.update(_held_out(edges))
    return {
        "kind": "store",
        "path": str(path),
        "format_version": manifest.version(),
        "digest": graph.digest,
        "bytes": store_bytes(path),
        "nodes": graph.num_nodes,
        "edges": graph.num_edges,
        "relations": sum(map(_relations, graph.edge_sets.values())),
        "held_out": dict(held_out),
        "node_types": {
            name: {
                "count": nodes.count,
                "ids": "text" if isinstance(nodes.ids, Text) else "integers",
                "columns": _describe_all(nodes.columns),
                "splits": {key: len(split) for key, split in nodes.splits.items()},
            }
            | _time_span(nodes.columns.get(TIME) if TABLES in manifest.report else None)
            for name, nodes in graph.node_sets.items()
        },
        "edge_types": {
            name: {
                "count": len(edges.sources),
                "source_type": edges.source_type,
                "target_type": edges.target_type,
                "undirected": edges.undirected,
                "columns": _describe_all(edges.columns),
                "held_out": _held_out(edges),
            }
            for name, edges in graph.edge_sets.items()
        },
        "report": {key: value for key, value in manifest.report.items() if key not in _INTERNAL},
    }


def format_summary(summary: dict[str, Any]) -> str:
    tables = msgspec.convert(summary["report"].get(TABLES, {}), dict[str, TableSchema])
    if tables:
        counts = {"table": len(tables), "row": summary["nodes"], "reference": summary["edges"] // 2}
        size = ", ".join(f"{count:,} {what}{'s' * (count != 1)}" for what, count in counts.items())
    elif are_whole_graphs(summary["edge_types"]):
        graphs, nodes = (summary["node_types"][kind]["count"] for kind in (GRAPH, NODE))
        size = f"{graphs:,} whole graphs with {nodes:,} nodes and {summary['edges'] - nodes:,} edges"
    else:
        size = f"{summary['nodes']:,} nodes, {summary['edges']:,} edges"
    lines = [f"{summary['path']}: {size}, {format_size(summary['bytes'])}"]
    for name, nodes in summary["node_types"].items():
        if name in tables:
            lines += _format_table(name, nodes, tables[name], summary["report"].get(UNMATCHED, {}).get(name, {}))
        else:
            lines.append(f"  {name}: {nodes['count']:,}, ids are {nodes['ids']}")
            lines += [f"    {key}: {text}" for key, text in nodes["columns"].items()]
        if nodes["splits"]:
            lines.append("    splits: " + ", ".join(f"{key} {size:,}" for key, size in nodes["splits"].items()))
    for name, edges in () if tables else summary["edge_types"].items():
        direction = "undirected, counted both ways" if edges["undirected"] else "directed"
        lines.append(f"  {name} ({edges['source_type']} to {edges['target_type']}): {edges['count']:,}, {direction}")
        lines += [f"    {key}: {text}" for key, text in edges["columns"].items()]
        if edges["held_out"]:
            lines.append("    held out: " + ", ".join(f"{key} {size:,}" for key, size in edges["held_out"].items()))
    counts = {key: value for key, value in summary["report"].items() if type(value) is int and value}
    if are_whole_graphs(summary["edge_types"]):  # These add up the graphs and their nodes.
        counts = {key: value for key, value in counts.items() if not key.startswith("nodes_without")}
    if counts:
        lines.append("  at import: " + ", ".join(f"{key.replace('_', ' ')} {value:,}" for key, value in counts.items()))
    if model := summary["report"].get(TEXT_MODEL):
        lines.append(f"  text model: {model}")
    if not tables and (left_out := [repr(entry["column"]) for entry in summary["report"].get(LEFT_OUT, ())]):
        lines.append(f"  columns left out: {', '.join(left_out[:12])}" + ", ..." * (len(left_out) > 12))
    return "\n".join(lines)


def _format_table(name: str, nodes: dict[str, Any], table: TableSchema, unmatched: dict[str, Any]) -> list[str]:
    roles = [f"{nodes['count']:,} rows", *([f"id {table.id}"] if table.id else [])]
    if span := nodes.get("times"):
        roles.append(f"time {table.time or 'inherited'}, from {span[0]} to {span[1]}")
    lines = [f"  {name}: {', '.join(roles)}"]
    for column, parent in table.references.items():
        counts = [f", {count:,} {how}" for how, count in unmatched.get(column, {}).items() if count]
        lines.append(f"    {column} refers to {parent}{''.join(counts)}")
    by_kind: dict[str, list[str]] = {}
    for column, kind in table.columns.items():
        by_kind.setdefault("unused" if column in table.unused else kind, []).append(column)
    for heading, names in sorted(by_kind.items()):
        more = f", ... ({len(names):,} in all)" if len(names) > 12 else ""
        lines.append(f"    {heading}: {', '.join(names[:12])}{more}")
    return lines + ([f"    label: {nodes['columns'][LABEL]}"] if LABEL in nodes["columns"] else [])


def _time_span(times: Column | None) -> dict[str, list[Any]]:
    """The first and the last, if any row has one."""
    if not isinstance(times, np.ndarray):
        return {}
    ends = np.array([np.fmin.reduce(times), np.fmax.reduce(times)])
    release_pages(times)
    if ends[0] != ends[0]:
        return {}
    return {"times": (np.datetime_as_string(ends, "D") if ends.dtype.kind == "M" else ends).tolist()}


def _relations(edges: EdgeSet) -> int:
    column = edges.columns.get(RELATION)
    return len(column.names) if isinstance(column, Categories) else 1


def _held_out(edges: EdgeSet) -> dict[str, int]:
    return {name: len(held) for name, held in edges.held_out.items()}


def _describe_all(columns: dict[str, Column]) -> dict[str, str]:
    return {key: _describe(column) for key, column in columns.items() if key != UNCODED}


def _describe(column: Column) -> str:
    if isinstance(column, Text):
        return "text"
    if isinstance(column, SparseMatrix):
        return f"float32 x {column.width}, sparse"
    if isinstance(column, PackedMatrix):
        return f"{column.element} x {column.shape[1]}"
    if isinstance(column, Categories):
        return f"{len(column.names):,} classes" + (", several a row" if column.codes.ndim == 2 else "")
    return " x ".join(map(str, [column.dtype, *column.shape[1:]]))
