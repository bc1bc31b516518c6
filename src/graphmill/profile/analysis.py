"""One analysis from end to end: check the folders, read, run the mode, diagnose, write."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphmill.profile.cluster import Cluster
from graphmill.profile.exports.output import Output
from graphmill.profile.exports.tables import Table, notebook, write_csv, write_table_csv
from graphmill.profile.readers.discover import DEFAULT_OUTPUT, check_readable
from graphmill.profile.recipes.recipe import COMMUNICATION_MODES, Recipe, find_recipe
from graphmill.support.errors import InputError, suggest

if TYPE_CHECKING:
    from graphmill.profile.diagnosis.diagnose import Diagnosis

_CHOICES = {"parallel_mode": ("concurrent", "sequential"), "export_type": ("db", "notebook", "text")}
PREVIEW_ROWS = 15


def analyse(
    collection: str | os.PathLike[str],
    mode: str = "all",
    *,
    output: str | os.PathLike[str] | None = None,
    baseline: str | os.PathLike[str] | None = None,
    strict: bool = False,
    force: bool = False,
    verbatim: bool = False,
    diagnose: bool = True,
    parallel_mode: str | None = None,
    export_type: str | None = None,
    top_num: int | None = None,
    exclude_op_name: bool | None = None,
) -> dict[str, Any]:
    """Do what `graphmill profile` does, and return what its `--json` prints.

    The last four arguments belong to the summaries alone, which skip the diagnosis if `diagnose` is false.
    """
    options = {
        "parallel_mode": parallel_mode,
        "export_type": export_type,
        "top_num": top_num,
        "exclude_op_name": exclude_op_name,
    }
    recipe = _recipe(mode, {name: value for name, value in options.items() if value is not None})
    root = Path(collection).expanduser()
    before = None if baseline is None else Path(baseline).expanduser()
    for path in filter(None, (root, before)):
        check_readable(path)
    default = (root if root.is_dir() else root.parent) / DEFAULT_OUTPUT
    with Output(default if output is None else Path(output).expanduser(), force, verbatim) as results:
        cluster = Cluster(root, strict, concurrent=parallel_mode != "sequential")
        fields: dict[str, Any] = {"source": cluster.source, "ranks": len(cluster.captures)}
        if recipe:
            fields |= _summarise(cluster, mode, recipe, results, export_type or "db")
            if diagnose or before:
                fields |= _diagnose(cluster, before, results, report=bool(before))
            else:
                cluster.warn_of_missing(cluster.captures)
        else:
            from graphmill.profile.recipes.communication import writing_communication

            with writing_communication(cluster, results, mode):
                fields |= _diagnose(cluster, before, results, report=True)
    skipped = [{"file": str(path), "cause": cause} for path, cause in sorted(cluster.faults.causes.items())]
    repaired = [{"file": str(path), "cause": cause} for path, cause in sorted(cluster.faults.repairs)]
    written = {"output": str(results.folder), "files": results.files, "escaped": results.escaper.count}
    return fields | {"mode": mode, "skipped": skipped, "repaired": repaired} | written


def _recipe(mode: str, options: dict[str, Any]) -> Recipe | None:
    if mode in COMMUNICATION_MODES:
        for name in options:
            raise InputError(
                f"--{name} belongs to the summaries (cann_api_sum, hccl_sum, compute_op_sum, mstx_sum), not to mode "
                f"{mode}. Leave it out, or choose one of them with -m."
            )
        return None
    for name, choices in _CHOICES.items():
        if (value := options.pop(name, choices[0])) not in choices:
            raise InputError(f"--{name}: {value!r} is not known. {suggest(value, choices)}")
    return find_recipe(mode)(**options)


def _summarise(cluster: Cluster, mode: str, recipe: Recipe, results: Output, export_type: str) -> dict[str, Any]:
    parts = {rank: part for rank, part in cluster.map(recipe.read).items() if part is not None}
    if not parts:
        raise InputError(
            f"{cluster.path}: mode {mode} finds nothing to summarise in these {cluster.source} profiles. "
            f"Collect {recipe.needs}."
        )
    tables = recipe.tables(parts)
    if export_type == "db":
        for table in tables:
            results.add_table(table)
    else:
        folder, files = type(recipe).__name__, {table.name: table.file or f"{table.name}.csv" for table in tables}
        for table in tables:
            write_table_csv(results.file(f"{folder}/{files[table.name]}"), table, results.escaper)
        if export_type == "notebook":
            results.write_text(f"{folder}/stats.ipynb", notebook(mode, files))
    return {
        "tables": {table.name: len(table.rows) for table in tables},
        "summary": _preview(tables[0]) if tables else [],
    }


def _preview(table: Table) -> list[dict[str, Any]]:
    """The rows with the largest totals."""
    rows = table.rows
    for column in (index for index, name in enumerate(table.columns) if name in ("SumNs", "totalTimeNs")):
        rows = sorted(rows, key=lambda row: -row[column])
    return [dict(zip(table.columns, row, strict=True)) for row in rows[:PREVIEW_ROWS]]


def _diagnose(cluster: Cluster, baseline: Path | None, results: Output, report: bool) -> dict[str, Any]:
    from graphmill.profile.diagnosis.diagnose import Diagnosis

    diagnosis = Diagnosis(cluster)
    fields = diagnosis.as_json()
    if baseline:
        from graphmill.profile.diagnosis.baseline import compare

        fields["baseline"] = compare(diagnosis, Diagnosis(Cluster(baseline, cluster.faults.strict)))
    if report:
        _write_report(diagnosis, fields, results)
    return fields


def _write_report(diagnosis: "Diagnosis", fields: dict[str, Any], results: Output) -> None:
    from graphmill.profile.exports.report import render_report

    # A comparison has names of its own, so that it can stand beside the plain report.
    data, page = ("comparison", "comparison") if "baseline" in fields else ("diagnosis", "report")
    results.write_text(f"{data}.json", json.dumps(fields, allow_nan=False))
    results.write_text(f"{page}.html", render_report(diagnosis, fields))
    columns = ["rank", "step", *diagnosis.times.columns()]
    write_csv(results.file("rank_steps.csv"), columns, diagnosis.times.rows(), results.escaper)
