"""What `train`, `evaluate` and `explain` return: the dict that `--json` prints, which is a table too."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import pyarrow as pa

from graphmill.support.notebooks import cell_text, html_table, kernel
from graphmill.training.auto.summary import format_figure, format_interval, trial_note, verdict

_RANKS = ("mrr", "mr", "hits@1", "hits@3", "hits@10")
_NAMING = ("feature", "column", "rule", "relation", "id", "prediction")  # the first of these names a line
_MARK, _SHOWN_ROWS = b"graphmill", 10


class Tabular(dict[str, Any]):
    """A dict that shows itself as a table, in a notebook and at the prompt. `dict(result)` shows all of its keys."""

    def to_arrow(self) -> pa.Table:
        """The table that it shows, as an Arrow table."""
        rows = list(self._rows())
        columns = {name: [row.get(name) for row in rows] for name in dict.fromkeys(chain(*rows))}
        return pa.table({name: _column(own) for name, own in columns.items() if any(one is not None for one in own)})

    def to_pandas(self) -> Any:
        """The table that it shows, as a data frame."""
        return self.to_arrow().to_pandas()

    def _rows(self) -> Iterator[dict[str, Any]]:
        raise NotImplementedError

    def _notes(self) -> list[str]:
        return []

    def _repr_html_(self) -> str:
        table = self.to_arrow()
        return html_table(table.column_names, (list(row.values()) for row in table.to_pylist()), self._notes())

    def __repr__(self) -> str:
        table = self.to_arrow()
        columns = [[name, *map(cell_text, table[name].to_pylist())] for name in table.column_names]
        padded = [[cell.ljust(max(map(len, cells))) for cell in cells] for cells in columns]
        return "\n".join([*("  ".join(line).rstrip() for line in zip(*padded, strict=True)), *self._notes()])


class TrainedRun(Tabular):
    """What `gm.train` returns: the keys of `graphmill train --json`, shown as a table of the models that were tried.

    It stands for its folder wherever a run's path is taken. Each method takes the keywords of the function of its name.
    """

    def predict(self, out: Any = None, **flags: Any) -> Any:
        """The predictions as an Arrow table; see `gm.predict`."""
        from graphmill.api.predict import predict

        return predict(self["run"], out, **flags)

    def evaluate(self, **flags: Any) -> Evaluation:
        """The metrics on the test, or on new labels, beside the baselines'; see `gm.evaluate`."""
        from graphmill.api.inspect import evaluate

        return evaluate(self["run"], **flags)

    def explain(self, id: object = None, **flags: Any) -> Explanation:
        """What matters overall, or for one id; see `gm.explain`."""
        from graphmill.api.inspect import explain

        return explain(self["run"], id, **flags)

    def export(self, out: Any = None, **flags: Any) -> Any:
        """The embeddings as an Arrow table, or with a folder the network too; see `gm.export`."""
        from graphmill.api.export import export

        return export(self["run"], out, **flags)

    def __fspath__(self) -> str:
        return str(self["run"])

    def _rows(self) -> Iterator[dict[str, Any]]:
        metric, tested = _metric(self), {row["model"]: row for row in _tested(self)}
        for line in self["tried"]:
            test = (tested.pop(line["model"], None) or tested.pop(line["model"].replace("_", "-"), {})).get(metric)
            low, high = line.get("interval") or (None, None)
            figures = {f"valid_{metric}": line.get(f"valid_{metric}"), "low": low, "high": high, f"test_{metric}": test}
            yield {"model": line["model"], **figures, "seconds": line.get("seconds"), "note": trial_note(self, line)}
        yield from (
            {"model": name, f"test_{metric}": row.get(metric), "note": "baseline"} for name, row in tested.items()
        )

    def _notes(self) -> list[str]:
        left_out = [
            f"{table}.{name} is left out: it {why}."
            for table, own in self.get("left_out", {}).items()
            for name, why in own.items()
        ]
        gain = [verdict(self)] if "graph_gain" in self else []
        return [*gain, *_test_interval(self), *left_out, f"The run is in {self['run']}."]


class Evaluation(Tabular):
    """What `gm.evaluate` returns: the keys of `graphmill eval --json`, with a row for the model and each baseline."""

    def _rows(self) -> Iterator[dict[str, Any]]:
        return _tested(self)

    def _notes(self) -> list[str]:
        period = f", {' to '.join(dict.fromkeys(self['period']))}" if self.get("period") else ""
        drift = [line["column"] for line in self.get("drift") or ()]
        notes = [f"{self['examples']['test']:,} examples{period}.", *_test_interval(self)]
        return notes + [f"Drifted since validation: {', '.join(drift)}."] * bool(drift)


class Explanation(Tabular):
    """What `gm.explain` returns: the keys of `graphmill explain --json`, shown as one table of all its lists."""

    def _rows(self) -> Iterator[dict[str, Any]]:
        for part, lines in self.items():
            for line in lines if isinstance(lines, list) else ():
                if isinstance(line, Mapping):
                    yield {"part": part, **_flat(line)}

    def _notes(self) -> list[str]:
        subject = _words(self["triple"]) if "triple" in self else self.get("id")
        figures = [f"{name} {cell_text(self[name])}" for name in ("prediction", "probability", "score") if name in self]
        answer = [f"{subject}: {', '.join(figures)}."] if figures else []
        return answer + ([f"Effects are on {self['effect_on']}."] if self.get("effect_on") else [])


def for_display(table: pa.Table) -> pa.Table:
    """In a notebook, where Arrow would print its columns as lists, graphmill's own tables show their first rows."""
    if (shell := kernel()) is None:
        return table
    formatter = shell.display_formatter.formatters["text/html"]
    if pa.Table not in formatter:
        formatter.for_type(pa.Table, _first_rows)
    return table.replace_schema_metadata({_MARK: b""})


def _first_rows(table: pa.Table) -> str | None:
    if _MARK not in (table.schema.metadata or {}):
        return None
    rows = zip(*(column.to_pylist() for column in table.slice(0, _SHOWN_ROWS).columns), strict=True)
    return html_table(
        table.column_names, rows, [f"{len(table):,} rows of an Arrow table; .to_pandas() gives a data frame."]
    )


def _metric(results: Mapping[str, Any]) -> str:
    return str(results.get("metric") or results.get("settings", {}).get("metric", "mrr"))


def _tested(results: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    def figures(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if isinstance(value, float)}

    own = {name: results.get(name) for name in _RANKS} | {
        key[5:]: one for key, one in results.items() if key.startswith("test_")
    }
    yield {"model": results.get("model") or f"version {results.get('version')}", **figures(own)}
    for name, values in results.get("baselines", {}).items():
        yield {"model": name.replace("_", "-"), **figures(values)}


def _test_interval(results: Mapping[str, Any]) -> list[str]:
    if not (interval := results.get("test_interval")):
        return []
    metric = _metric(results)
    figure = format_figure(results.get(f"test_{metric}", results.get(metric)))
    return [f"The test's {metric} is {figure}, and with 95% confidence {format_interval(interval)}."]


def _flat(line: Mapping[str, Any]) -> dict[str, Any]:
    """With a `name`, and with text in place of what is nested."""
    rest = dict(line)
    if {"head", "tail"} <= rest.keys() or {"source", "target"} <= rest.keys():
        name = " ".join(str(rest.pop(key)) for key in ("head", "source", "relation", "tail", "target") if key in rest)
    else:
        name = " ".join(
            str(rest.pop(key)) for key in ("table", next((key for key in _NAMING if key in rest), "")) if key in rest
        )
    nested = {
        "value" if key == "cells" else key: _words(rest.pop(key))
        for key in line
        if isinstance(rest.get(key), dict | list)
    }
    return {"name": name, **{key: rest.pop(key) for key in ("effect",) if key in rest}, **rest, **nested}


def _words(value: Any) -> str:
    if isinstance(value, list):
        return "; ".join(map(_words, value))
    if isinstance(value, Mapping) and "head" in value:
        return " ".join(str(value[part]) for part in ("head", "relation", "tail"))
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {cell_text(one)}" for key, one in value.items() if one is not None)
    return cell_text(value)


def _column(values: list[Any]) -> pa.Array:
    """Text, where it mixes kinds."""
    kinds = {type(value) for value in values if value is not None}
    return pa.array(
        values
        if len(kinds) == 1 or kinds <= {int, float}
        else [None if one is None else cell_text(one) for one in values]
    )
