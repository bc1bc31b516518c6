"""What `graphmill partition` and `graphmill info` say of a partition."""

from pathlib import Path
from typing import Any

from graphmill.partition.manifest import COMMON, part_folder
from graphmill.partition.reader import open_partition
from graphmill.store.summary import store_bytes
from graphmill.support.memory import format_size

_LISTED = 16


def summarise_partition(path: Path, verify: bool = False) -> dict[str, Any]:
    """`verify` reads the parts that this machine has."""
    partition = open_partition(path, verify=verify)
    manifest, per_part = partition.manifest, []
    for number, entry in enumerate(manifest.parts):
        present = (path / part_folder(number)).is_dir()
        if present:
            partition.share(number, verify=verify)
        per_part.append({"nodes": entry.nodes, "edges": entry.edges, "bytes": entry.bytes, "present": present})
    totals = {"nodes": partition.graph.num_nodes, "edges": manifest.edges}
    return {
        "kind": "partition",
        "path": str(path),
        "format_version": partition.manifest.version,
        "store_digest": manifest.store_digest,
        "parts": partition.parts,
        **totals,
        **manifest.report,
        **{
            f"{key.removesuffix('s')}_balance": max(part[key] for part in per_part) * len(per_part) / max(1, total)
            for key, total in totals.items()
        },
        "common_bytes": store_bytes(path / COMMON),
        "per_part": per_part,
    }


def format_partition(summary: dict[str, Any]) -> str:
    triples = "relations" in summary
    nodes, edges = ("entities", "triples") if triples else ("nodes", "edges")
    lines = [
        f"{summary['path']}: {summary['nodes']:,} {nodes} and {summary['edges']:,} {edges} in {summary['parts']} parts"
    ]
    for number, part in enumerate(summary["per_part"][:_LISTED]):
        size = format_size(part["bytes"]) + ("" if part["present"] else ", not on this machine")
        lines.append(f"  {part_folder(number)}: {part['nodes']:,} {nodes}, {part['edges']:,} {edges}, {size}")
    lines += ["  ..."] * (summary["parts"] > _LISTED)
    lines.append(f"  {COMMON}, which every machine needs: {format_size(summary['common_bytes'])}")
    lines.append(
        f"  the largest has {summary['node_balance']:.2f} of an even share of {nodes}, "
        f"and {summary['edge_balance']:.2f} of {edges}"
    )
    if triples:
        whole = summary["relations"] - summary["split_relations"]
        lines.append(f"  {whole:,} of {summary['relations']:,} relations lie whole in one part")
    what = "heads and tails belong to another part than their triple" if triples else "edges cross between parts"
    return "\n".join([*lines, f"  {summary['remote_share']:.1%} of the {what}"])
