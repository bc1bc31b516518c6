import json

import numpy as np
import pytest
import yaml

from tests.ingest.helpers import typed_edges_of

FILES = {
    "users.csv": "user_id,age,label\n1,30,a\n2,40,b\n3,50,a\n",
    "buys.csv": "item,user,day,stars\n1,2,2024-01-02,5\n007,1,2024-01-01,3\n1,1,2024-01-03,1\n",
    "follows.csv": "1,2\n2,3\n",
}
BUYS = {"file": "buys.csv", "source": "user", "relation": "buys", "target": "item", "time": "day", "weight": "stars"}
FOLLOWS = {"file": "follows.csv", "source": "user", "relation": "follows", "target": "user"}


@pytest.fixture
def schema(write):
    def make(name="schema.yaml", **document):
        for file, content in FILES.items():
            write(f"in/{file}", content)
        document = {"nodes": {"user": "users.csv"}, "edges": [BUYS, FOLLOWS]} | document
        return write(f"in/{name}", json.dumps(document, indent="\t") if "json" in name else yaml.safe_dump(document))

    return make


def test_each_type_has_its_own_ids_and_two_sided_edges_get_a_reverse(imported, schema):
    graph = imported("--from", schema())
    assert {name: nodes.ids.tolist() for name, nodes in graph.node_sets.items()} == {
        "item": ["007", "1"],
        "user": [1, 2, 3],
    }
    assert list(graph.edge_sets) == ["item:rev_buys:user", "user:buys:item", "user:follows:user"]
    bought = [(1, "007", 3), (1, "1", 1), (2, "1", 5)]
    assert typed_edges_of(graph, "user:buys:item", "weight") == bought
    assert typed_edges_of(graph, "item:rev_buys:user", "weight") == sorted((i, u, w) for u, i, w in bought)
    assert typed_edges_of(graph, "user:follows:user") == [(1, 2), (2, 3)]
    assert graph.edge_sets["item:rev_buys:user"].columns["time"].min() == np.datetime64("2024-01-01")
    assert graph.node_sets["user"].columns["feat"].tolist() == [[30], [40], [50]]
    assert (imported.summary["nodes"], imported.summary["edges"], imported.summary["self_loops"]) == (5, 8, 0)


def test_every_spelling_gives_the_same_store(imported, schema):
    digest = imported("--from", schema()).digest
    assert imported("--from", schema().parent).digest == digest
    assert imported("--from", schema("schema.json")).digest == digest
    by_relation = {one["relation"]: {k: v for k, v in one.items() if k != "relation"} for one in (FOLLOWS, BUYS)}
    assert imported("--from", schema(version=1, edges=by_relation)).digest == digest
    assert imported("--from", schema(), "--memory", "300M", "--threads", 1).digest == digest


def test_directions(imported, schema):
    assert len(imported("--from", schema(), "--directed").edge_sets) == 2
    graph = imported("--from", schema(edges=[BUYS | {"reverse": False}, FOLLOWS | {"reverse": "yes"}]))
    assert list(graph.edge_sets) == ["user:buys:item", "user:follows:user", "user:rev_follows:user"]
    graph = imported("--from", schema(), "--undirected")
    assert typed_edges_of(graph, "user:follows:user") == [(1, 2), (2, 1), (2, 3), (3, 2)]
    assert len(graph.edge_sets["user:buys:item"].sources) == 3


def test_one_node_type_imports_like_any_other(imported, schema):
    graph = imported("--from", schema(edges=["follows.csv"]))
    assert typed_edges_of(graph, "user:to:user") == [(1, 2), (2, 3)]
    assert graph.ids.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"version": 2}, "another version than 1"),
        ({"edge": []}, "'edge' is not a key. Did you mean 'edges'"),
        ({"edges": []}, "0 edge types"),
        ({"nodes": ["users.csv"]}, "'nodes' maps each type"),
        ({"nodes": {"users": "users.csv", "item": None}}, "nodes.users: no edge has this type. Did you mean 'user'"),
        ({"nodes": {"user": {"file": "users.csv", "lable": "x"}}}, "nodes.user: 'lable' is not a key"),
        ({"nodes": {"user": {"file": "users.csv", "label": "churn"}}}, "users.csv: has no column 'churn'"),
        ({"nodes": {"user": {"label": "age"}}}, "nodes.user: 'label' names a column, and there is no 'file'"),
        ({"edges": [BUYS, BUYS]}, "lists 'user:buys:item' twice"),
        ({"edges": [BUYS | {"file": "gone.csv"}]}, "gone.csv: does not exist"),
        ({"edges": [BUYS | {"file": None}]}, "entry 1 of edges: has no 'file'"),
        ({"edges": [BUYS | {"relation": "a:b"}]}, "'a:b' cannot name a type"),
        ({"edges": [BUYS | {"reverse": "maybe"}]}, "entry 1 of edges: cannot be used"),
        ({"edges": [BUYS | {"delimiter": "ab"}]}, "for buys.csv: 'ab' is not one ASCII character"),
        ({"edges": [BUYS | {"weight": "day", "time": None}]}, "buys.csv, line 2, column 'day'"),
        ({"edges": [{"file": "buys.csv", "source": "user"}]}, "missing required field `target`"),
    ],
)
def test_bad_schemas(refused, schema, document, message):
    assert message in refused("--from", schema(**document))


def test_bad_yaml_and_flags_that_belong_in_it(refused, schema, write):
    assert "the key 'edges' is repeated" in refused("--from", write("twice.yaml", "edges: []\nedges: []\n"))
    assert "is not valid YAML" in refused("--from", write("open.yaml", "edges: [\n"))
    assert "is not valid YAML" in refused("--from", write("deep.yaml", "edges: " + "[" * 3000 + "]" * 3000))
    tabbed = refused("--from", write("tabs.yaml", "edges:\n\t- a.csv\n"))
    assert "tabs.yaml, line 2: is not valid YAML" in tabbed and "Indent with spaces" in tabbed
    assert "is not valid JSON" in refused("--from", write("open.json", '{"edges": ['))
    assert "is empty" in refused("--from", write("empty.yaml", ""))
    assert "--time: applies only" in refused("--from", schema(), "--time", "day")


@pytest.mark.parametrize(
    ("table", "flags", "name"),
    [
        ("userId,movieId\n1,1\n1,2\n", [], "user:to:movie"),
        ("USERID,MOVIEID\n1,1\n1,2\n", [], "user:to:movie"),
        ("timestamp,rating,movieId,userId\n9,5,1,1\n8,4,2,1\n", [], "user:to:movie"),
        ("id,user_id,item_id\nt1,1,1\nt2,1,2\n", [], "user:to:item"),
        ("id,film,stars\n1,1,5\n1,2,4\n", [], "id:to:film"),
        ("1,1\n1,2\n", [], "source:to:target"),
        ("song,listener\n1,1\n2,1\n", ["listener,song"], "listener:to:song"),
    ],
)
def test_in_a_two_sided_table_user_1_is_not_item_1(imported, table, flags, name):
    graph = imported("--two-sided", *flags, edges=table)
    assert typed_edges_of(graph, name) == [(1, 1), (1, 2)]
    assert (graph.num_nodes, graph.num_edges, imported.summary["self_loops"]) == (3, 4, 0)


def test_bad_two_sided_tables(refused):
    assert "takes one table" in refused("--two-sided", edges="1,2\n", nodes="id\n1\n")
    assert "not two different names" in refused("--two-sided", "a,a", edges="1,2\n")
    assert "has no nodes" in refused("--two-sided", edges="user,item\n")
