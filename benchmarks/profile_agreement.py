"""Compare every file and table of `graphmill profile` with what msprof-analyze writes for the same input.

    python benchmarks/profile_agreement.py --msprof ENV/bin/msprof-analyze COLLECTION...

Rows are compared in any order, and numbers to the last digit that either tool rounds to. Exit status 1 on a difference.
"""

import argparse
import csv
import json
import math
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

SUMMARIES = ("cann_api_sum", "hccl_sum", "compute_op_sum", "mstx_sum")
# msprof-analyze 26.2.0 gives 0 for marks on these clocks. The other columns and tables are compared.
PEER_IS_WRONG = (
    "MSTXAllFrameworkStats",
    "MSTXAllDeviceStats",
    "FrameworkDuration",
    "DeviceDuration",
    "all_fwk",
    "all_device",
)
RANK_LISTS = ("minRank", "maxRank", "Ranks", "Index", "index")  # The peer lists ranks in the order it met them.


def differences(ours: Path, theirs: Path) -> Iterator[str]:
    for path in sorted(theirs.rglob("*")):
        name = path.relative_to(theirs)
        if path.suffix not in (".db", ".csv", ".json") or path.name.startswith(PEER_IS_WRONG):
            continue
        if not (ours / name).exists():
            if path.suffix != ".db" or _tables(path):
                yield f"{name} is missing"
            continue
        load = {".db": _tables, ".csv": _csv, ".json": _json}[path.suffix]
        yield from _differences(str(name), load(ours / name), load(path))


def _tables(path: Path) -> dict[str, Any]:
    with closing(sqlite3.connect(path)) as db:
        names = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        cursors = {name: db.execute(f"SELECT * FROM {name}") for name in names if name not in PEER_IS_WRONG}
        return {name: _rows([column[0] for column in rows.description], list(rows)) for name, rows in cursors.items()}


def _csv(path: Path) -> dict[str, Any]:
    def value(cell: str) -> Any:
        try:
            return float(cell)
        except ValueError:
            return cell

    with path.open(newline="") as file:
        header, *rows = csv.reader(file)
    return _rows(header, [list(map(value, row)) for row in rows])


def _rows(header: list[str], rows: list[Any]) -> dict[str, Any]:
    numbered = header[0] == "index"
    kept = [index for index, name in enumerate(header) if index >= numbered and not name.startswith(PEER_IS_WRONG)]
    rows = [[_in_order(row[i]) if header[i] in RANK_LISTS else row[i] for i in kept] for row in rows]
    keys = [place for place, i in enumerate(kept) if header[i].lower().endswith(("rank", "rank_id", "stepid", "index"))]
    keys += [place for place, i in enumerate(kept) if header[i] == "package_size"]

    def order(row: list[Any]) -> tuple[Any, ...]:
        numbers = [round(cell, 2) for cell in row if isinstance(cell, (int, float))]
        return [cell for cell in row if isinstance(cell, str)], [str(row[key]) for key in keys], numbers

    rows = [[float(cell) if isinstance(cell, int) else cell for cell in row] for row in rows]
    return {"header": header, "rows": sorted(rows, key=order)}


def _in_order(ranks: Any) -> Any:
    if not isinstance(ranks, str):
        return ranks
    return " ".join(sorted("".join(c if c.isdigit() else " " for c in ranks).split(), key=int))


def _json(path: Path) -> Any:
    tree = json.loads(path.read_bytes())
    if "p2p" in tree:
        groups = sorted(tree["comm_group_parallel_info"], key=lambda group: (group["type"], group["group_name"]))
        return {kind: sorted(map(sorted, tree[kind])) for kind in ("collective", "p2p")} | {"info": groups}
    return {_in_order(ranks): steps for ranks, steps in tree.items()}


def _differences(place: str, ours: Any, theirs: Any) -> Iterator[str]:
    if ours == theirs:
        return
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        for key in theirs:
            yield from _differences(f"{place}/{key}", ours[key], theirs[key])
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            yield from _differences(f"{place}/{index}", *pair)
    elif not (isinstance(ours, (int, float)) and isinstance(theirs, (int, float)) and _close(ours, theirs)):
        yield f"{place}: {str(ours)[:200]} here, {str(theirs)[:200]} in msprof-analyze"


def _close(one: float, other: float) -> bool:
    """Equal as doubles go, or rounded from one value to either side of a tie."""
    digits = next((d for d in (1, 2, 4) if round(one, d) == one and round(other, d) == other), None)
    return math.isclose(one, other, rel_tol=1e-9, abs_tol=1.001 * 10**-digits if digits else 1e-9)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--msprof", required=True)
    parser.add_argument("collections", nargs="+", type=Path)
    args, failed = parser.parse_args(), False
    for collection in args.collections:
        summaries = SUMMARIES if any(collection.rglob("ascend_*_profiler*.db")) else ()
        for mode in ("all", "communication_time", "communication_matrix", *summaries):
            with tempfile.TemporaryDirectory() as scratch:
                ours, flags = Path(scratch, "ours"), ["-d", str(collection), "-m", mode]
                subprocess.run(
                    [args.msprof, "cluster", *flags, "-o", scratch, "--force"], capture_output=True, check=True
                )
                subprocess.run(
                    [sys.executable, "-m", "graphmill", "profile", *flags, "-o", str(ours)], capture_output=True
                )
                found = list(differences(ours, Path(scratch, "cluster_analysis_output")))
            print(f"{collection.name} {mode}: {len(found)} differences", *found[:3], sep="\n    ", flush=True)
            failed |= bool(found)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
