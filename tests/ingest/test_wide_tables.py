import numpy as np
import pytest

from graphmill.ingest.options import Options
from graphmill.ingest.tables import open_table, table
from graphmill.ingest.workspace import Workspace
from tests.ingest.helpers import features_of, labels_of


def test_finding_every_column_spells_each_name_once(tmp_path, monkeypatch):
    names, spelled, plain = ["id", *(f"Column {number}" for number in range(500))], [], table.plain
    (tmp_path / "wide.csv").write_text(",".join(names) + "\n" + ",".join("1" * len(names)) + "\n")
    wide = open_table(tmp_path / "wide.csv", "nodes", Options(), Workspace())
    monkeypatch.setattr(table, "plain", lambda name: spelled.append(name) or plain(name))
    assert [wide.find(f"column_{number}") for number in range(500)] == list(range(1, 501))
    assert len(spelled) < 4 * len(names)


MATRIX = np.random.default_rng(0).integers(-9, 9, (200, 300)) / 4
HEADER = "id,label," + ",".join(f"x{column}" for column in range(300))
ROWS = [f'{row},"{"a,b" if row % 2 else "c"}",' + ",".join(map(str, cells)) for row, cells in enumerate(MATRIX)]


@pytest.mark.parametrize("between", [[], [""], [HEADER], ["," * 301], ["# a remark"]], ids=len)
def test_a_wide_table_is_read_as_a_narrow_one_is(imported, between):
    nodes = "\n".join([HEADER, *ROWS[:150], *between, *ROWS[150:]])
    graph = imported("--memory", "4M", edges="0,1\n", nodes=nodes)
    assert (features_of(graph).tolist(), labels_of(graph)) == (MATRIX.tolist(), ["c", "a,b"] * 100)


def test_a_wide_tables_faults_have_their_place(refused):
    def read(*rows):
        return refused("--memory", "4M", edges="0,1\n", nodes="\n".join([HEADER, *ROWS[:150], *rows, *ROWS[152:]]))

    assert "line 152: has 303 fields" in read(ROWS[150] + ",1", ROWS[151].rpartition(",")[0])
    assert "line 153, column 'x299': '1.5x' is not a number" in read(ROWS[150], ROWS[151].rpartition(",")[0] + ",1.5x")
