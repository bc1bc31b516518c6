from graphmill.ingest.options import Options
from graphmill.ingest.tables import open_table, table
from graphmill.ingest.workspace import Workspace


def test_finding_every_column_spells_each_name_once(tmp_path, monkeypatch):
    names, spelled, plain = ["id", *(f"Column {number}" for number in range(500))], [], table.plain
    (tmp_path / "wide.csv").write_text(",".join(names) + "\n" + ",".join("1" * len(names)) + "\n")
    wide = open_table(tmp_path / "wide.csv", "nodes", Options(), Workspace())
    monkeypatch.setattr(table, "plain", lambda name: spelled.append(name) or plain(name))
    assert [wide.find(f"column_{number}") for number in range(500)] == list(range(1, 501))
    assert len(spelled) < 4 * len(names)
