"""A user's SQL aggregate, run by DuckDB on rows that are handed to it. It can reach no file and no network."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.support.errors import InputError
from graphmill.support.threads import thread_count

MAX_SQL_LENGTH = 10_000

_EXAMPLE = "graphmill example"
_SHUT: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
}
_PICKING = ("mode", "first", "last", "any_value", "arg_max", "arg_min", "max_by", "min_by")
_ONE_AGGREGATE = 'Give one aggregate of the table\'s columns, such as "count(*) = 0" or "sum(price)".'


class SqlAggregate:
    """Unlike in SQL, the sum of no rows is 0: a customer who buys nothing has a value. Other aggregates give NULL."""

    def __init__(self, text: str, table: str, memory: int | None = None) -> None:
        self.text, self._table, self._memory = text, table, memory
        self.names: set[str] = set()  # of the columns that it reads, in lower case
        if len(text) > MAX_SQL_LENGTH:
            raise InputError(
                f"--target: has {len(text):,} characters, and the limit is {MAX_SQL_LENGTH:,}. Shorten it."
            )
        with self._connection() as connection:
            bare, zero, parsed = (self._parse(connection, one) for one in ("0", "coalesce(0, 0)", text))
            self._zero = zero["select_list"][0]
            if len(parsed.get("select_list", ())) != 1 or _clauses(parsed) != _clauses(bare):
                raise self._fault("is more than one expression")
            self.picked = _picked(parsed["select_list"][0])
            parsed["select_list"] = [self._rewritten(parsed["select_list"][0]) | {"alias": ""}]
            tree = json.dumps({"error": False, "statements": [{"node": parsed}]})
            self._sql = (
                connection.execute("SELECT json_deserialize_sql(?)", [tree]).fetchall()[0][0].removeprefix("SELECT")
            )

    def evaluate(self, columns: dict[str, pa.Array], sizes: Any) -> pa.Array:
        """A value for each example, whose rows are the next `sizes[i]` of the columns."""
        rows = pa.table({**columns, _EXAMPLE: np.repeat(np.arange(len(sizes)), sizes)})
        name, filled = '"' + self._table.replace('"', '""') + '"', sizes > 0
        with self._connection() as connection:
            connection.register(self._table, rows)
            queries = f'GROUP BY "{_EXAMPLE}" ORDER BY "{_EXAMPLE}"', "WHERE false"
            parts = [pa.table(connection.sql(f"SELECT {self._sql} FROM {name} {rest}")).column(0) for rest in queries]
        if len(parts[1]) != 1:
            raise self._fault("is no aggregate")
        values = pa.concat_arrays([chunk for part in parts for chunk in part.chunks])
        if pa.types.is_decimal(values.type):
            values = values.cast(pa.int64() if not values.type.scale else pa.float64())
        if pa.types.is_floating(values.type):
            values = pc.if_else(pc.is_finite(values), values, None)
        if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):  # A blank is no class.
            values = pc.if_else(pc.equal(values, ""), None, values)
        return values.take(np.where(filled, np.cumsum(filled) - 1, len(values) - 1))

    @contextmanager
    def _connection(self) -> Iterator[duckdb.DuckDBPyConnection]:
        try:
            with _database(thread_count(), self._memory).cursor() as connection:
                yield connection
        except duckdb.Error as error:
            if "GROUP BY" in str(error):
                raise self._fault("is no aggregate") from None
            cause = re.sub(f'(, )?"{_EXAMPLE}"', "", " ".join(str(error).split("LINE 1")[0].split()))
            raise self._fault(cause[:300].rstrip(".")) from None
        except RecursionError:
            raise self._fault("is nested too deeply") from None

    def _parse(self, connection: duckdb.DuckDBPyConnection, text: str) -> dict[str, Any]:
        found = json.loads(connection.execute("SELECT json_serialize_sql(?)", [f"SELECT {text}"]).fetchall()[0][0])
        if found["error"] or len(found["statements"]) != 1:
            raise self._fault(found.get("error_message", "is more than one expression"))
        return dict(found["statements"][0]["node"])

    def _rewritten(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return [*map(self._rewritten, node)] if isinstance(node, list) else node
        if node.get("class") in ("SUBQUERY", "WINDOW", "PARAMETER", "POSITIONAL_REFERENCE"):
            raise self._fault("may read only the rows in the window, by their columns' names and with no subquery")
        if node.get("class") == "COLUMN_REF":
            self.names.update(name.lower() for name in node["column_names"])
        node = {key: self._rewritten(value) for key, value in node.items()}
        if str(node.get("function_name")).lower() in ("sum", "fsum", "count_if", "countif"):
            return self._zero | {"children": [node, self._zero["children"][1]]}
        return node

    def _fault(self, cause: str) -> InputError:
        return InputError(f"--target {self.text[:200]!r}: {cause}. {_ONE_AGGREGATE}")


@cache
def _database(threads: int, memory: int | None) -> duckdb.DuckDBPyConnection:
    """Opening one takes longer than a small query. It stays empty: what a cursor registers is that cursor's own."""
    limits = {"memory_limit": f"{max(memory // 4, 64 << 20)}B"} if memory else {}
    return duckdb.connect(config=_SHUT | limits | {"threads": threads, "lock_configuration": True})


def _picked(node: dict[str, Any]) -> str | None:
    """The column, in lower case, if the result is one of its values."""
    arguments = node.get("children") or [one["expression"] for one in node.get("arguments", ())]  # DuckDB 1, and 2
    if str(node.get("function_name")).lower() not in _PICKING or not arguments:
        return None
    return str(arguments[0].get("column_names", [""])[-1]).lower()


def _clauses(select: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value for key, value in select.items() if key != "select_list" and not key.startswith("query_location")
    }
