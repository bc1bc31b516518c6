"""Files that are graphs and not tables."""

import bz2
import json
import sys
from io import BytesIO

import networkx as nx
import numpy as np
import pytest
import scipy.io
import scipy.sparse

from tests.ingest import graph_files
from tests.ingest.helpers import edges_of, features_of, labels_of, triples_of, tsv, typed_edges_of

BANNER = "%%MatrixMarket matrix coordinate "
NODES = list(range(1, 8))
EDGES = [(2, 1, 0.5), (3, 2, 2.0), (3, 3, 4.0), (6, 1, 1.5)]
FORMATS = {
    "g.mtx": (graph_files.matrix_market, ()),
    "out.g": (graph_files.konect, ()),
    "g.graphml": (graph_files.graphml, ("--weight", "weight")),
    "g.gexf": (graph_files.gexf, ("--weight", "weight")),
    "g.gml": (graph_files.gml, ("--weight", "weight")),
    "g.net": (graph_files.pajek, ()),
}


def saved(save, graph, **options):
    file = BytesIO()
    save(*((file, graph) if save is scipy.io.mmwrite else (graph, file)), **options)
    return file.getvalue()


@pytest.mark.parametrize("undirected", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_graph_whatever_the_file_is_called(imported, name, undirected):
    write, flags = FORMATS[name]
    text = write(NODES, EDGES, undirected=undirected)
    expected = sorted({*EDGES, *((v, u, w) for u, v, w in EDGES if undirected)})
    spellings = (name, text), (f"{name}.gz", text.replace("\n", "\r\n")), ("g.txt", text.encode("utf-16"))
    for file in spellings:
        graph = imported(*flags, edges=file)
        assert graph.ids.tolist() == NODES
        assert edges_of(graph, "weight") == expected
        assert graph.edges.undirected == undirected


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"])
def test_a_matrix_has_the_entries_that_scipy_wrote(imported, symmetry, dense):
    rng = np.random.default_rng(0)
    half = rng.integers(1, 9, (9, 9)) * (rng.random((9, 9)) < 0.2) * (3 + 4j if symmetry == "hermitian" else 1.0)
    matrix = {"general": half, "skew-symmetric": half - half.T}.get(symmetry, half + half.conj().T)
    text = saved(scipy.io.mmwrite, matrix if dense else scipy.sparse.coo_array(matrix))
    assert text.split(b"\n")[0].endswith(symmetry.encode())
    weights = np.abs(matrix).astype(np.float32) if symmetry == "hermitian" else matrix
    graph = imported(edges=("g.mtx.bz2", bz2.compress(text)))
    assert edges_of(graph, "weight") == [(u + 1, v + 1, weights[u, v]) for u, v in np.argwhere(matrix)]


def test_a_pattern_has_no_weights_and_flags_overrule_the_file(imported):
    graph = imported(edges=("g.mtx", f"{BANNER}pattern symmetric\n%\n\n5 5 3\n2 1\n\n% here\n 3  2\n4\t1"))
    assert (graph.num_nodes, len(edges_of(graph)), graph.edges.columns) == (5, 6, {})
    file = "g.mtx", graph_files.matrix_market(NODES, EDGES, undirected=True)
    graph = imported("--directed", "--weight", "", edges=file)
    assert (edges_of(graph), graph.edges.columns) == ([edge[:2] for edge in EDGES], {})


@pytest.mark.parametrize(
    ("text_of", "sides"), [(graph_files.matrix_market, ("row", "column")), (graph_files.konect, ("source", "target"))]
)
def test_two_sided_files_have_two_types_of_node(imported, refused, text_of, sides):
    file = "g", text_of([1, 2, 3], [(1, 1), (1, 2), (2, 1), (2, 3)], targets=[1, 2, 3, 4])
    for flags, (source, target) in ((), sides), (("--two-sided", "user,item"), ("user", "item")):
        graph = imported(*flags, edges=file)
        assert {name: nodes.count for name, nodes in graph.node_sets.items()} == {source: 3, target: 4}
        assert typed_edges_of(graph, f"{source}:to:{target}") == [(1, 1), (1, 2), (2, 1), (2, 3)]
    assert imported("--one-sided", edges=file).num_nodes == 4
    assert "two types of node" in refused(edges=file, nodes="id,label\n1,a\n")
    assert "is undirected" in refused("--two-sided", edges=("g", text_of(NODES, EDGES, undirected=True)))


def test_tables_and_features_go_with_a_matrix(imported):
    file = "g.mtx", graph_files.matrix_market(NODES, EDGES)
    features = np.arange(14, dtype=np.float32).reshape(7, 2)
    graph = imported(edges=file, features=("x.npy", features))
    assert graph.ids.tolist() == NODES
    assert features_of(graph).tolist() == features.tolist()
    graph = imported(edges=file, nodes="id,label\n3,a\n1,b\n2,a\n")
    assert dict(zip(graph.ids.tolist(), labels_of(graph), strict=True)) == dict.fromkeys(NODES) | {
        3: "a",
        1: "b",
        2: "a",
    }


def test_a_schema_takes_graph_files(imported, write):
    write("g.mtx", graph_files.matrix_market(NODES, EDGES, undirected=True))
    graph = imported("--from", write("schema.yaml", "edges:\n  - {file: g.mtx, source: a, target: a}\n"))
    assert graph.node_sets["a"].count == 7
    assert len(typed_edges_of(graph, "a:to:a", "weight")) == 7


def test_plain_formats_are_read_in_pieces(imported, refused):
    rng = np.random.default_rng(0)
    nodes, edges = range(1, 3001), sorted(map(tuple, rng.integers(1, 2900, (12000, 2)).tolist()))
    for name, write in (
        ("g.mtx", graph_files.matrix_market),
        ("out.g", graph_files.konect),
        ("g.adjlist", graph_files.adjacency_list),
    ):
        graph = imported("--memory", "4M", edges=(name, text := write(nodes, edges)))
        assert (graph.num_nodes, edges_of(graph)) == (3000, edges)
        above = text.splitlines()[:-1]
        assert f"line {len(above) + 1}:" in refused("--memory", "4M", edges=(name, "\n".join([*above, "#1 2 3"])))
    text = graph_files.matrix_market(nodes, [*edges[:11000], (1, 3001), *edges[11000:]])
    assert "line 11004: Column index out of bounds" in refused("--memory", "4M", edges=("g.mtx", text))
    text = graph_files.graphml(nodes, edges)
    assert "Raise --memory" in refused("--memory", "4M", edges=("g.graphml", text))


def test_konect_columns(imported):
    graph = imported(edges=("out.a", "% asym positive\n1 2 1 50\n# note\n2\t3  1 40 \n"))
    assert (edges_of(graph, "time"), set(graph.edges.columns)) == ([(1, 2, 50), (2, 3, 40)], {"time"})
    graph = imported(edges=("out.a", "% ASYM Signed\n1 2 -1 50\n2 3 1 40\n"))
    assert edges_of(graph, "weight", "time") == [(1, 2, -1, 50), (2, 3, 1, 40)]
    assert edges_of(imported(edges=("out.a", "% asym positive\n1 2\n2 3 4\n")), "weight") == [(1, 2, 1), (2, 3, 4)]
    assert imported(edges=("a.edges", "%sym unweighted\n% 9 3 3\n0,1\n1,2\n")).ids.tolist() == [0, 1, 2]
    assert "has 2 edges, and its second line says 9" in imported.notices
    signed = graph_files.konect(range(1, 41), [(n, n + 1, (-1) ** n) for n in range(1, 40)])
    assert "weight" not in imported("--edge-label", "3", edges=("out.a", signed)).edges.columns


@pytest.mark.parametrize(
    "text",
    [
        "a b c\nb c\nc\nd\n",
        "#people\n\na\tb c  # two\n# none\nb\tc\nd\n",
        "a,b,c\nb,c,\nc,,\nd,,\n",
        "a: b, c\nb: c\nc:\nd:\n",
        "a\tb\tc\nb\tc\nd\n",
    ],
)
def test_adjacency_lists(imported, text):
    graph = imported(edges=("g.adjlist", text))
    assert (graph.ids.tolist(), edges_of(graph)) == (list("abcd"), [("a", "b"), ("a", "c"), ("b", "c")])


@pytest.mark.parametrize("delimiter", " \t,")
def test_an_adjacency_list_is_known_by_networkxs_header(imported, delimiter):
    names = ["a", "b", "c", "d"] if delimiter == " " else ["New York", "San Jose", "c", "d"]
    drawn = nx.DiGraph([(names[0], names[1]), (names[0], names[2]), (names[2], names[0])])
    drawn.add_node(names[3])
    graph = imported(edges=("g.txt", saved(nx.write_adjlist, drawn, delimiter=delimiter)))
    assert (graph.ids.tolist(), edges_of(graph)) == (sorted(names), sorted(drawn.edges))


@pytest.mark.parametrize("save", [nx.write_graphml_xml, nx.write_gexf, nx.write_gml])
def test_attributes_are_columns(imported, save):
    drawn = nx.MultiDiGraph()
    nodes = [(f"n{i}", i * 1.5, "xy"[i % 2], i) for i in range(12)]
    edges = [(f"n{i % 11}", f"n{i % 11 + 1}", i + 0.5, 100 + i) for i in range(13)]
    drawn.add_nodes_from((name, {"size": size, "club": club, "age": age}) for name, size, club, age in nodes)
    drawn.add_edges_from((u, v, {"amount": amount, "day": day}) for u, v, amount, day in edges)
    flags = "--label", "club", "--weight", "amount", "--time", "day", "--as-of", "end"

    def contents(graph):
        return graph.ids.tolist(), edges_of(graph, "weight", "time"), labels_of(graph), features_of(graph).tolist()

    tables = {"edges": "source,target,amount,day\n" + tsv(edges, ","), "nodes": "id,size,club,age\n" + tsv(nodes, ",")}
    expected = contents(imported(*flags, **tables))
    assert contents(imported(*flags, edges=("g", saved(save, drawn)))) == expected
    assert expected[1] == sorted(edges)


def test_graphml_defaults_nesting_and_mixed_directions(imported):
    text = """<?xml version="1.0" encoding="ISO-8859-1"?><!-- no namespace --><graphml>
    <key id="label" for="node"><default>plain</default></key><key id="w" attr.name="source" attr.type="int"/>
    <graph edgedefault="directed"><node id="é"><data key="label">odd</data></node><node id="007"/>
    <node id="g"><graph edgedefault="undirected"><node id="in"/><edge id="e" source="in" target="g"/></graph></node>
    <edge id="e" source="é" target="007"><data key="w">1</data></edge><edge id="e" source="é" target="007"/>
    <edge source="007" target="g" directed="false"/></graph></graphml>"""
    graph = imported(edges=("g.xml", text.encode("latin-1")))
    assert (graph.ids.tolist(), labels_of(graph)) == (["é", "007", "g", "in"], ["odd", "plain", "plain", "plain"])
    assert edges_of(graph) == [("007", "g"), ("g", "007"), ("g", "in"), ("in", "g"), ("é", "007"), ("é", "007")]


@pytest.mark.parametrize("labels", [["Alder", "Birch", "Cedar"], [":Tree", ":Tree", ":Bush"]])
def test_a_caption_is_no_class(imported, labels):
    file = "g.graphml", graph_files.graphml([1, 2, 3], [(1, 2)], attributes={"label": labels})
    assert "label" not in imported(edges=file).columns
    assert labels_of(imported("--label", "label", edges=file)) == labels


TURTLE = """# people
PREFIX : <http://example.org/>
:a :knows :b, :c ; :name "A"@en ; :age 7 ; a :Person .
:b :likes [ :knows _:x ] ; :note '''two
lines''' .
"""


def test_turtle(imported):
    graph = imported("--split", "none", triples=("g.txt.gz", TURTLE))
    found = [tuple(name.rpartition("/")[2] for name in triple) for triple in triples_of(graph)]
    assert found == [
        ("_:g#1", "knows", "_:x"),
        ("a", "knows", "b"),
        ("a", "knows", "c"),
        ("a", "22-rdf-syntax-ns#type", "Person"),
        ("b", "likes", "_:g#1"),
    ]
    assert imported.summary["literals"] == 3
    graph = imported("--split", "none", triples=("g.ttl", "<a> <r> <b> ; <s> <c> ."))
    assert triples_of(graph) == [("a", "r", "b"), ("a", "s", "c")]


@pytest.mark.parametrize("ending", ["nt", "ttl", "trig", "n3", "rdf", "jsonld"])
def test_rdfs_syntaxes_agree(imported, ending):
    import pyoxigraph as rdf

    triples = [(f"e{i}", f"r{i % 3}", f"e{i * 7 % 20}") for i in range(20)]
    parsed = rdf.parse(graph_files.turtle(triples) + ":e1 :name 'One' .", rdf.RdfFormat.TURTLE)
    text = rdf.serialize(parsed, format=rdf.RdfFormat.from_extension(ending))
    graph = imported("--split", "none", triples=(f"g.{ending}", text))
    assert triples_of(graph) == sorted(tuple(f"http://example.org/{name}" for name in one) for one in triples)
    assert imported.summary["literals"] == 1


def test_turtle_names_its_extra(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyoxigraph", None)
    assert "pip install 'graphmill[rdf]'" in refused(triples=("g.ttl", TURTLE))


def ontology(entities):
    return f"""<!DOCTYPE rdf:RDF [{entities}]>
    <rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns:e="http://e/">
    <rdf:Description rdf:about="&e;a"><e:r rdf:resource="&e;b"/></rdf:Description></rdf:RDF>"""


@pytest.mark.parametrize("above", [0, 64_500, 65_500])
def test_an_ontology_may_shorten_its_iris(imported, above):
    graph = imported("--split", "none", triples=("g.owl", "\n" * above + ontology('<!ENTITY e "http://e/" >')))
    assert triples_of(graph) == [("http://e/a", "http://e/r", "http://e/b")]


def nested_rdf(ending, depth):
    """One edge, and a chain of that depth on line 3. A long literal above it only looks like nesting."""
    if ending == "ttl":
        chain = "<<( <e:a> <e:p> " * depth + "<e:b>" + " )>>" * depth
        return f"<e:a> <e:r> <e:b> ;\n<e:s> '{'<< ( [' * 20_000}' ;\n<e:p> {chain} ."
    if ending == "jsonld":
        chain, text = '{"e:p":' * (depth - 1) + "1" + "}" * (depth - 1), json.dumps('[{"\\' * 40_000)
        return f'{{"@id": "e:a", "e:r": {{"@id": "e:b"}},\n"e:s": {text},\n"e:p": {chain}}}'
    chain = '<e:p rdf:parseType="Resource">' * (depth - 2) + "</e:p>" * (depth - 2)
    return f"""<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns:e="e:"><e:A rdf:about="e:a">
    <e:r rdf:resource="e:b"/><e:s><![CDATA[{"<br>" * 20_000}]]></e:s>
    {chain}</e:A></rdf:RDF>"""


@pytest.mark.parametrize("ending", ["ttl", "jsonld", "rdf"])
def test_rdf_may_nest_up_to_a_limit(imported, refused, ending):
    for depth in 501, 100_000:
        assert "line 3: is nested over 500 levels" in refused(triples=(f"g.{ending}", nested_rdf(ending, depth)))
    graph = imported("--split", "none", triples=(f"g.{ending}", nested_rdf(ending, 500)))
    assert ("e:a", "e:r", "e:b") in triples_of(graph)


def test_a_format_is_told_below_many_comments(imported):
    text = '<?xml version="1.0"?>\n' + "<!-- a - b -->\n" * 200 + graph_files.gexf(NODES, EDGES)
    assert edges_of(imported(edges=("g.xml", text))) == [edge[:2] for edge in EDGES]


GRAPHML = graph_files.graphml(NODES, EDGES)
NESTED = '<!ENTITY a "ha"><!ENTITY e "&a;&a;">'


@pytest.mark.parametrize(
    ("flag", "name", "text", "message"),
    [
        ("edges", "g.mtx", f"{BANNER}pattern general\n3 3 3\n1 2\n2 3\n", "has 2 entries, and line 2 says 3"),
        ("edges", "g.mtx", f"{BANNER}real general\n3 3 2\n1 2 1\n2 3 0,5\n", "line 4: '2 3 0,5' is no entry"),
        ("edges", "g.mtx", f"{BANNER}real general\n%\n3 3 2\n\n1 2 1\n0 1 1\n", "line 6: Row index out of bounds"),
        ("edges", "g.mtx", f"{BANNER}real general\n3 3 2\n1 2 1\n2 1\n", "line 4"),
        ("edges", "g.mtx", f"{BANNER}real general\n3 3 1\n1 2.5 1\n", "line 3: '1 2.5 1' is no entry"),
        ("edges", "g.mtx", f"{BANNER}real general\n3 3 1\n1 2 1.200.5\n", "line 3: '1 2 1.200.5' is no entry"),
        ("edges", "g.mtx", f"{BANNER}pattern general\n3 3 1\n1 2 7\n", "no entry of a pattern matrix, such as 3 1."),
        ("edges", "g.mtx", f"{BANNER}real symmetric\n3 4 1\n1 2 1\n", "must be square"),
        ("edges", "g.mtx", f"{BANNER}real diagonal\n3 3 1\n1 2 1\n", "line 1"),
        ("edges", "g.mtx", f"{BANNER}pattern general\n% 3 3 1\n1 2\n", "line 3: is not the size"),
        ("edges", "g.mtx", f"{BANNER}pattern general\n{10**12} {10**12} 1\n1 2\n", "this machine can import"),
        ("edges", "g.mtx", "3 3 1\n1 2\n", "does not start with %%MatrixMarket"),
        ("edges", "out.g", "% asym dynamic\n1 2 +1 5\n1 2 -1 6\n", "remove edges"),
        ("edges", "out.g", "% asym unweighted\n1 2\n3\n", "line 3: has 1 fields"),
        ("edges", "g.adjlist", "#a b\nb #a\n", "line 1: may be a comment or a node"),
        ("edges", "g.adjlist", "a b {}\n", "line 1: has an edge's attributes"),
        ("edges", "g.txt", saved(nx.write_multiline_adjlist, nx.path_graph(3)), "multiline adjacency list"),
        ("edges", "g.graphml", GRAPHML[:-30], "line 15"),
        ("edges", "g.graphml", GRAPHML.replace("0.5", "half"), "'source': '2'"),
        ("edges", "g.graphml", GRAPHML.replace("</graph>", "</graph><graph/>"), "has 2 graphs"),
        (
            "edges",
            "g.graphml",
            GRAPHML.replace("\n", f"\n<!DOCTYPE g [{NESTED}]>", 1),
            "line 2: declares an XML entity",
        ),
        ("edges", "g.gexf", f"<!DOCTYPE g [{NESTED}]>" + graph_files.gexf(NODES, EDGES), "declares an XML entity"),
        ("triples", "g.owl", "\n" * 65_500 + ontology(NESTED), "line 65501: declares an XML entity"),
        ("triples", "g.owl", ontology(f"<!ENTITY e '{'x' * 501}'>"), "up to 500 bytes"),
        ("edges", "g.net", "*Vertices 1000000\n*Arcs\n1 2\n", "1,000,000 vertices"),
        ("edges", "g.gml", "graph [\nnode [ id 1 ]\nedge [ source 1 target 2 ] ]", "undefined target 2"),
        ("edges", "g.net", "*Vertices 2\n*Arcs\n1 2\n*Edges\n2 1\n", "one *Arcs or *Edges"),
        ("edges", "g.txt", "// made by hand\ndigraph G {\na -> b;\n}\n", "Graphviz's DOT"),
        ("edges", "g.gr", "c roads\np sp 3 2\na 1 2 7\na 2 3 7\n", "DIMACS"),
        ("edges", "g.graph", "3 3\n2 3\n1 3\n1 2\n", "METIS"),
        ("edges", "g.csv", "<!DOCTYPE html>\n<html>a,b</html>\n", "web page"),
        ("edges", "g.ttl", TURTLE, "Import it with --triples"),
        ("triples", "g.graphml", GRAPHML, "Import it with --edges"),
        ("triples", "g.ttl", TURTLE + ":a :knows x:b .\n", "g.ttl, line 6: cannot be read as Turtle"),
        ("triples", "g.jsonld", '{"@id": ', "cannot be read as JSON-LD"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_refusals(refused, flag, name, text, message):
    error = refused(**{flag: (name, text)})
    assert name in error
    assert message in error


@pytest.mark.parametrize(
    ("name", "text"),
    [("g.graph", "3 3\n2 3\n1 3\n"), ("g.txt", "% symbols\nc p\np q\ngraph a\n"), ("g.adj", "1 2\n2 3\n3 1\n")],
)
def test_edge_lists_stay_edge_lists(imported, name, text):
    assert len(edges_of(imported(edges=(name, text)))) == 3
