"""`graphmill features` against the same features in DuckDB, from stored tables to a Parquet file. Linux only.

    python benchmarks/graph_features.py [--rows 10000000] [--memory 1G] [--rounds 2] [--work DIR]

There is an order for each row, a customer for every twenty, and an example for each customer at each of four dates.
The features are those that graphmill chooses, and the SQL is written from their names. Each side reads its own stored
form, which is made beforehand: DuckDB's is sorted by customer and time, and has each order's number. DuckDB has two
plans and any memory, and the faster counts. The results are compared.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

DAY = 86_400_000_000
START = np.datetime64("2024-01-01", "us")
SCHEMA = """tables:
  customers: {file: customers.parquet, id: customer_id}
  orders: {file: orders.parquet, time: placed, references: {customer_id: customers}}
"""
FEATURE = re.compile(r"(\w+)\((.+?)(?:, (last \d+|\d+d|all)(?: against (last \d+|\d+d|all))?)?\)")


def make_tables(work, rows):
    random, customers = np.random.default_rng(0), rows // 20
    shares = random.gamma(1.0, size=customers)
    orders = {
        "customer_id": random.choice(customers, rows, p=shares / shares.sum()),
        "placed": START + np.sort(random.integers(730 * DAY, size=rows)),
        "total": random.lognormal(3, 1, rows).round(2),
        "weight": random.gamma(2, 1, rows).round(3),
        "discount": pa.array(random.random(rows).round(3), mask=random.random(rows) < 0.3),
        "channel": pa.array(["web", "app", "shop"]).take(random.integers(3, size=rows)),
    }
    pq.write_table(pa.table(orders), work / "orders.parquet")
    pq.write_table(pa.table({"customer_id": np.arange(customers)}), work / "customers.parquet")
    dates = START + np.array([450, 540, 630, 720]) * DAY
    examples = {"id": np.repeat(np.arange(customers), 4), "time": np.tile(dates, customers)}
    pq.write_table(pa.table(examples), work / "examples.parquet")
    (work / "schema.yaml").write_text(SCHEMA)
    with duckdb.connect(work / "shop.duckdb") as database:
        database.execute(
            "CREATE TABLE orders AS SELECT *, row_number() OVER (PARTITION BY customer_id ORDER BY placed) AS n "
            f"FROM '{work}/orders.parquet' ORDER BY customer_id, placed"
        )


def value_sql(text):
    """Of an order `o`."""
    if text.endswith(" is blank"):
        return f"(o.{text[7:-9]} IS NULL)::DOUBLE"
    if " = " in text:
        return "(o.{} = '{}')::DOUBLE".format(*text[7:].split(" = "))
    cycles = {"weekend": "(isodow(o.placed) > 5)::DOUBLE", "hour": f"(epoch_us(o.placed) % {DAY}) / {DAY // 24}"}
    return cycles.get(text.split("(")[0], f"o.{text[7:]}")


class JoinPlan:
    """Join each example to its earlier orders, and aggregate with a filter for each window."""

    def __init__(self):
        self.parts, self.values = {}, {}

    def part(self, function, value, window):
        """`value` is None for the orders themselves."""
        size = int(re.sub(r"\D", "", window) or 0)
        rule = f"o.n > e.n - {size}" if window.startswith("last") else f"o.placed > e.time - INTERVAL {size} DAY"
        own = "o.placed" if value is None else self.values.setdefault(value, f"v{len(self.values)}")
        sql = f"{function}({own})" + f" FILTER ({rule})" * (window != "all")
        return self.parts.setdefault(sql, f"a{len(self.parts)}")

    def total(self, value, window):
        return f"coalesce({self.part('sum', value, window)}, 0)"

    def count(self, value, window):
        return self.part("count", value, window)

    def mean(self, value, window):
        return self.part("avg", value, window)

    def query(self, columns):
        values = "".join(f", {value_sql(text)} AS {name}" for text, name in self.values.items())
        return f"""
            WITH e AS (SELECT id, time, n FROM examples ASOF LEFT JOIN orders ON id = customer_id AND time >= placed),
            grouped AS (
                SELECT id, time, {", ".join(f"{sql} AS {name}" for sql, name in self.parts.items())}
                FROM e LEFT JOIN (SELECT customer_id, placed, n {values} FROM orders o) o
                ON id = customer_id AND o.n <= e.n GROUP BY id, time)
            SELECT id, time, {columns} FROM grouped"""


class PrefixPlan(JoinPlan):
    """Running sums, read by an as-of join at each window's ends. Only extremes and times need the join."""

    def __init__(self):
        super().__init__()
        self.running, self.windows = {}, {}

    def within(self, function, value, window):
        sql = "o.n" if value is None else f"{function}({value_sql(value)}) OVER w"
        name = self.running.setdefault(sql, f"r{len(self.running)}")
        if window == "all":
            return f"coalesce(p.{name}, 0)"
        return (
            f"(coalesce(p.{name}, 0) - coalesce({self.windows.setdefault(window, f'w{len(self.windows)}')}.{name}, 0))"
        )

    def total(self, value, window):
        return self.within("sum", value, window)

    def count(self, value, window):
        return self.within("count", value if value == "orders.discount" else None, window)  # It alone has gaps.

    def mean(self, value, window):
        return f"{self.total(value, window)} / nullif({self.count(value, window)}, 0)"

    def query(self, columns):
        joins = ""
        for window, name in self.windows.items():
            size, same = re.sub(r"\D", "", window), f"JOIN running {name} ON id = {name}.customer_id AND"
            last = window.startswith("last")
            joins += (
                f" LEFT {same} {name}.n = p.n - {size}"
                if last
                else f" ASOF LEFT {same} time - INTERVAL {size} DAY >= {name}.placed"
            )
        return f"""
            WITH running AS MATERIALIZED (
                SELECT customer_id, placed, n, {", ".join(f"{sql} AS {name}" for sql, name in self.running.items())}
                FROM orders o WINDOW w AS (PARTITION BY customer_id ORDER BY n ROWS UNBOUNDED PRECEDING))
            SELECT id, time, {columns} FROM ({super().query("COLUMNS('^a')")})
            ASOF LEFT JOIN running p ON id = p.customer_id AND time >= p.placed {joins}"""


def feature_sql(plan, name):
    function, value, window, other = FEATURE.fullmatch(name).groups()
    window = window or "all"

    def days(later, earlier):
        return f"(epoch_us({later}) - epoch_us({earlier})) / {DAY}"

    return {
        "count": lambda: plan.count(None, window),
        "rate": lambda: f"{plan.count(None, window)} / nullif({plan.count(None, other)}, 0)",
        "since_last": lambda: days("time", plan.part("max", None, "all")),
        "since_first": lambda: days("time", plan.part("min", None, "all")),
        "gap": lambda: f"nullif({days(plan.part('max', None, 'all'), plan.part('min', None, 'last 2'))}, 0)",
        "last": lambda: plan.mean(value, "last 1"),
        "mean": lambda: plan.mean(value, window),
        "sum": lambda: plan.total(value, window),
        "trend": lambda: f"{plan.mean(value, window)} - {plan.mean(value, other)}",
    }.get(function, lambda: plan.part(function, value, window))()


def timed(command, work):
    """Seconds, and the peak of resident memory in GiB."""
    started, process = time.perf_counter(), subprocess.Popen(command, cwd=work, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[:4]} failed")
    return time.perf_counter() - started, usage.ru_maxrss / 2**20


def duckdb_command(plan, names):
    columns = ", ".join(f'({feature_sql(plan, name)})::FLOAT AS "{name}"' for name in names)
    sql = "SET preserve_insertion_order = false; CREATE TEMP VIEW examples AS FROM 'examples.parquet'; "
    sql += f"COPY ({plan.query(columns)}) TO 'theirs.parquet'"
    return [sys.executable, "-c", "import duckdb, sys; duckdb.connect('shop.duckdb', True).execute(sys.argv[1])", sql]


def differing(work, names):
    """The number of values of the first customers that differ by more than rounding."""
    sides = (pq.read_table(work / f"{side}.parquet", filters=[("id", "<", 20_000)]) for side in ("ours", "theirs"))
    ours, theirs = (table.sort_by([("id", "ascending"), ("time", "ascending")]) for table in sides)
    pairs = ((ours[name].to_numpy(), theirs[name].to_numpy()) for name in names)
    return sum(int((~np.isclose(*pair, rtol=1e-4, atol=1e-4, equal_nan=True)).sum()) for pair in pairs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--memory", default="1G")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--work", type=Path)
    parser.add_argument("--prepare", action="store_true", help=argparse.SUPPRESS)
    args, graphmill = parser.parse_args(), [sys.executable, "-m", "graphmill"]
    if args.prepare:  # In a process of its own, whose peak of memory the others do not inherit.
        return make_tables(args.work, args.rows)
    with tempfile.TemporaryDirectory() as scratch:
        (work := (args.work or Path(scratch)).resolve() / f"features-{args.rows}").mkdir(parents=True, exist_ok=True)
        if not (work / "store").exists():
            timed(
                [sys.executable, Path(__file__).resolve(), "--prepare", "--rows", str(args.rows), "--work", work], work
            )
            timed([*graphmill, "import", "store", "--from", "schema.yaml", "--memory", args.memory], work)
        ours = [*graphmill, "features", "store", "--for", "customers", "--examples", "examples.parquet"]
        ours += ["--window", "30d", "--memory", args.memory, "--out", "ours.parquet", "--force"]
        timed(ours, work)  # It compiles.
        names = [
            name for name in pq.read_schema(work / "ours.parquet").names if FEATURE.fullmatch(name) and "orders" in name
        ]
        commands = {
            f"graphmill, `--memory {args.memory}`": ours,
            "DuckDB, a join and filters": duckdb_command(JoinPlan(), names),
        }
        commands["DuckDB, running sums and as-of joins"] = duckdb_command(PrefixPlan(), names)
        runs, wrong = {name: [] for name in commands}, {}
        for number in range(args.rounds):
            for name, command in commands.items():
                if not number or min(runs[name])[0] < 1.5 * min(min(own)[0] for own in [*runs.values()][1:]):
                    runs[name].append(timed(command, work))
                    (work / "theirs.parquet").rename(work / f"{name}.parquet") if command is not ours else None
        for name in [*commands][1:]:
            (work / f"{name}.parquet").rename(work / "theirs.parquet")
            wrong[name] = differing(work, names)
        examples, first = pq.read_metadata(work / "ours.parquet").num_rows, min(next(iter(runs.values())))[0]
        print(
            f"{len(names)} features of {examples:,} examples, over {args.rows:,} rows; DuckDB {duckdb.__version__}.\n"
        )
        print("| Whole command | Seconds | Against graphmill | GiB | Values that differ |\n" + "|---" * 5 + "|")
        for name, own in runs.items():
            seconds, peak = min(own)[0], max(peak for _, peak in own)
            print(f"| {name} | {seconds:.1f} | {seconds / first:.1f}x | {peak:.2f} | {wrong.get(name, '')} |")
    return None


if __name__ == "__main__":
    main()
