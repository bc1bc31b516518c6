"""Text tables as people really save them."""

import bz2
import csv
import gzip
import io
import lzma
import zipfile

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.ingest.helpers import edges_of, features_of, labels_of, typed_edges_of

CLEAN = "src,dst\n1,2\n2,30\n30,1\n"
EDGES = [(1, 2), (2, 30), (30, 1)]


def zipped(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("edges.csv", content)
    return buffer.getvalue()


SPELLINGS = {
    **{repr(mark): CLEAN.replace(",", mark) for mark in ("\t", ";", "|", " ", "   ", " \t", ", ", " , ", "\t ")},
    **{repr(end): CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", ",\n", " \n", "\n,\n", "\n \n", "\n  ")},
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")},
    "gzip": ("e.csv.gz", CLEAN),
    "bzip2": ("e.BZ2", bz2.compress(CLEAN.encode())),
    "xz": ("e.xz", lzma.compress(CLEAN.encode())),
    "zstd": ("e.zst", pa.compress(CLEAN.encode(), "zstd", asbytes=True)),
    "zip": ("e.zip", zipped(CLEAN)),
    "two colons": CLEAN.replace(",", "::"),
    "two colons, no header": CLEAN[8:].replace(",", "::"),
    "units": CLEAN.replace("dst\n", "dst\n-,-\n"),
    "two rows of names": "Ends,,Amounts\nsrc,dst,w\n1,2,5\n2,30,5\n30,1,5\n",
    "copied from a chat": f"```csv\n{CLEAN}```\n",
    "hive": CLEAN[8:].replace(",", "\x01"),
    "header behind a hash": "#to,from\n2,1\n30,2\n#to,from\n1,30\n",
    "a column called #": "#,a,b\n1,1,2\n2,2,30\n3,30,1\n",
    "short header": "dst,src\n2,1,7,8\n30,2,7,8\ndst,src\n1,30,7,8\n",
    "row names of R": '"a" "b"\n"1" 1 2\n"2" 2 30\n"3" 30 1\n',
    "a remark with a comma": "src,dst\n1,2\n#note,unchecked\n2,30\n# 5,6\n30,1\n",
    "no header": CLEAN[8:],
    "no last line end": CLEAN[:-1],
    "unknown names": CLEAN.replace("src,dst", "who,whom"),
    "other order": "Target,Source\n2,1\n30,2\n1,30\n",
    "edge ids first": "id,from,to\n7,1,2\n8,2,30\n9,30,1\n",
    "pandas index": ",a,b\n0,1,2\n1,2,30\n2,30,1\n",
    "quoted": '"src","dst"\n"1","2"\n"2", "30"\n"30","1"\n',
    "title": "Friendships, as of May, by id\n\n" + CLEAN,
    "padded title": "Friendships,\n,\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "joined files": "src,dst\n1,2\nsrc,dst\n2,30\n30,1\n",
    "snap": "# Directed graph: x.txt\n# Nodes: 3 Edges: 3\n# ToNodeId\tFromNodeId\n2\t1\n30\t2\n1\t30\n",
    "comments among rows": '% friends\n1 2\n# a "note\n#5 6\n2 30\n30 1\n#end\n',
    "matrix market": "%%MatrixMarket matrix coordinate real general\n30 30 3\n1 2 .5\n2 30 .5\n30 1 .5\n",
    "line breaks in a field": 'src,dst,note\n1,2,"a\n# b, ""c"""\n2,30,5" disk\n30,1,\n',
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_of_one_edge_list(imported, spelling):
    assert edges_of(imported(edges=SPELLINGS[spelling])) == EDGES


@pytest.mark.parametrize("header", ["src,dst\n", ""])
def test_ids_come_back_as_written(imported, header):
    ids = ["nan", "NA", "null", "007", "7", "1e5", "true", "1" * 20, "-0", "+1", "0x1F", "1.0", "#tag", "é", "a b"]
    pairs = list(zip(ids, ids[1:] + ids[:1], strict=True))
    assert edges_of(imported(edges=header + "".join(f"{u},{v}\n" for u, v in pairs))) == sorted(pairs)


def test_integer_ids_to_the_end_of_their_range(imported):
    assert imported(edges=f"{2**63 - 1},-5\n0,-5\n").ids.tolist() == [-5, 0, 2**63 - 1]
    assert imported(edges=f"{2**63},-5\n0,-5\n").ids.tolist() == ["-5", "0", str(2**63)]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.text("a1 ,;\t\"'#\\%é\n", min_size=1, max_size=5), min_size=2, max_size=8, unique=True),
    st.sampled_from(",;\t"),
)
def test_whatever_a_csv_writer_quotes_comes_back(imported, ids, delimiter):
    pairs = [(f"x{u}", v + "y") for u, v in zip(ids, ids[1:], strict=False)]  # noqa: RUF007
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows([("src", "dst"), *pairs])
    assert edges_of(imported(edges=text.getvalue())) == sorted(pairs)


def test_a_first_row_of_names_is_data_unless_told(imported):
    text = "alice,bob\ncarol,dave\n"
    assert len(edges_of(imported(edges=text))) == 2
    assert "--header edges" in imported.notices
    assert edges_of(imported("--header", edges=text)) == [("carol", "dave")]
    assert edges_of(imported("--src", "bob", edges=text)) == [("dave", "carol")]
    assert len(edges_of(imported("--no-header", "edges", edges=CLEAN))) == 4


def test_ids_that_start_like_comments(imported):
    assert edges_of(imported(edges="# tags\n#a,#b\n#b,c\nc,d\n")) == [("#a", "#b"), ("#b", "c"), ("c", "d")]


def test_quotation_marks_as_text_between_tabs(imported):
    assert edges_of(imported(edges='src\tdst\n"Big" Al\tx, y\n')) == [('"Big" Al', "x, y")]


def test_another_encoding_is_asked_for(imported, refused):
    text = "src,dst\na,b\nb,José\n".encode("cp1252")
    assert "line 3: is not UTF-8" in refused(edges=text)
    assert imported("--encoding", "cp1252", edges=text).ids.tolist() == ["José", "a", "b"]


def test_decimal_commas(imported, refused):
    graph = imported(edges=CLEAN, nodes="id;x;y\n1;0,5;TRUE\n2;-1,25;false\n30;1,234;0\n")
    assert features_of(graph).tolist() == [[0.5, 1], [-1.25, 0], [pytest.approx(1.234), 0]]
    assert "line 3, column 'x': in '1,234'" in refused(edges=CLEAN, nodes="id;x\n1;5\n2;1,234\n30;7\n")


@pytest.mark.parametrize(
    "number", ["1,234.5", "1 234,5", "1\u00a0234.5", "1'234.5", "1.234,5", "$1,234.50", "1234,5 €"]
)
def test_marks_between_thousands(imported, number):
    graph = imported(edges=CLEAN, nodes=f"id;x;born\n1;{number};15.01.2020\n2;7;01.02.2021\n30;8;02.02.2021\n")
    assert features_of(graph).tolist() == [[1234.5], [7], [8]]


@pytest.mark.parametrize("memory", ["1M", "1G"])
def test_a_point_between_thousands(imported, refused, memory):
    def weights(*flags, rows, filler=0, mark=";"):
        text = "".join(f"a;b;{row}\n" for row in [rows[0], *["35;1"] * filler, *rows[1:]])
        edges = f"source;target;weight;share\n{text}".replace(";", mark)
        return {
            edge[2]
            for edge in edges_of(imported("--weight", "weight", "--memory", memory, *flags, edges=edges), "weight")
        }

    assert weights(rows=["1.200;0,5", "35;0,25", "2.400;0,75"]) == {1200, 35, 2400}
    assert weights(rows=["1.200;1", "2.400;0,75"], filler=40_000) == {1200, 35, 2400}
    assert weights(rows=["1.200;1", "0,5;1", "1.000,5;1", "1.000.000;1"], filler=5000, mark="\t") == {
        1200,
        35,
        0.5,
        1000.5,
        1e6,
    }
    assert weights(rows=["1.250;0,5", "0.5;1"]) == {1.25, 0.5}
    assert weights(rows=["1.250;1", "2.125;1"], mark="\t") == {1.25, 2.125}
    assert weights("--decimal", "comma", rows=["1.250;1", "2,125;1"]) == {1250, 2.125}
    assert weights("--decimal", "point", rows=["1.250;0,5", "2,125;1"]) == {1.25, 2125}
    for edges in "s\tt\tw\ttags\na\tb\t1.250\t3,7\n", "s;t;w\na;b;1.250\nb;c;35\n":
        assert "line 2, column 'w': in '1.250', it is not clear what the point" in refused("--weight", "w", edges=edges)


def test_features_with_points_between_thousands(imported):
    graph = imported(
        edges=CLEAN, nodes="id;x;y\n1;1.200;0,5\n2;35;\\N\n30;2.400;1,5\n", features="id;x;y\n1;1.200;0,5\n2;35;1\n"
    )
    assert features_of(graph).tolist() == [[1200, 0.5], [35, 1], [0, 0]]
    assert features_of(imported(edges=CLEAN, nodes="id;x;y\n1;1.200;0,5\n2;35;1\n30;7;2\n"))[:, 0].tolist() == [
        1200,
        35,
        7,
    ]


def test_rows_that_start_with_a_hash_among_numbers(imported):
    text = "source,target\n1,2\n#3,1\n# note\n2,3\n"
    assert edges_of(imported("--hash-rows", "ids", edges=text)) == [("#3", "1"), ("1", "2"), ("2", "3")]
    assert edges_of(imported(edges=text.replace("#3", '"#3"'))) == [("#3", "1"), ("1", "2"), ("2", "3")]
    assert edges_of(imported("--hash-rows", "comments", edges=text)) == [(1, 2), (2, 3)]


def test_a_header_behind_a_hash_above_words(imported):
    graph = imported(
        "--weight", "combined_score", edges="#node1\tnode2\tcombined_score\nAAA1\tBBB2\t0.5\nBBB2\tCCC3\t1\n"
    )
    assert edges_of(graph, "weight") == [("AAA1", "BBB2", 0.5), ("BBB2", "CCC3", 1)]
    assert imported(edges="#node1\tnode2\tscore\nAAA1\tBBB2\t0.9\nBBB2\tCCC3\t0.7\n").num_nodes == 3
    assert imported(edges="#protein1 protein2\n9606.E1 9606.E2\n").num_nodes == 2


def test_two_colons_divide_movielens_and_no_names(imported):
    graph = imported(
        "--two-sided", edges=("ratings.dat", "1::10::5::978300760\n1::11::3::978302109\n2::10::4::978301968\n")
    )
    assert typed_edges_of(graph, "source:to:target") == [(1, 10), (1, 11), (2, 10)]
    movies = '1::"Toy" Story (1995)::Animation|Comedy\n2::Jumanji, Part I (1995)::Drama\n30::Heat (1995)::Drama\n'
    assert labels_of(imported("--label", "3", edges=CLEAN, nodes=movies)) == ["Animation|Comedy", "Drama", "Drama"]
    for mark in ",\t ":
        graph = imported(edges=f"Gene::1{mark}Gene::2\nGene::2{mark}Drug::1\n", nodes="Gene::2\nGene::1\nDrug::1\n")
        assert graph.ids.tolist() == ["Gene::2", "Gene::1", "Drug::1"]
    assert imported(edges="2001::1,2001::2\n2001::2,2001::3\n").num_nodes == 3


def test_a_databases_null_is_a_gap(imported):
    graph = imported(edges=CLEAN, nodes='id,height,label,note\n1,1.5,a,"x,\\N"\n2,\\N,b,y\n30,1.7,\\N,z\n')
    assert (imported.summary["missing_values"], labels_of(graph)) == (1, ["a", "b", None])
    assert imported(edges='src,dst\n"\\N",C:\\N\n').ids.tolist() == ["C:\\N", "\\N"]


def test_a_short_header_names_the_first_columns(imported):
    graph = imported(edges=CLEAN, nodes="id,label,features\n1,a,1,2,3\n2,b,4,5,6\n30,a,7,8,9\n")
    assert (labels_of(graph), sorted(features_of(graph)[1])) == (["a", "b", "a"], [4, 5, 6])
    assert edges_of(imported("--weight", "3", edges="src,dst\n1,2,3\n2,3,4\n"), "weight") == [(1, 2, 3), (2, 3, 4)]


def test_a_spreadsheets_error_is_not_a_comment(imported):
    assert edges_of(imported(edges="#N/A,1\n1,2\n#DIV/0!,2\n")) == [("#DIV/0!", "2"), ("#N/A", "1"), ("1", "2")]


def test_the_nodes_settle_whether_edges_have_a_header(imported):
    nodes = "id\nann\nbob\ncy\ndee\n"
    assert edges_of(imported(edges="payer,payee\nann,bob\n", nodes=nodes)) == [("ann", "bob")]
    assert edges_of(imported(edges="cy,dee\nann,bob\n", nodes=nodes)) == [("ann", "bob"), ("cy", "dee")]


def test_a_row_called_total_that_sums_nothing_is_kept_and_pointed_out(imported):
    assert labels_of(imported(edges=CLEAN, nodes="id,label\n1,a\n2,b\n30,\nTotal,b\n")) == ["a", "b", None, "b"]
    assert "'Total', sums no column, so it is a node" in imported.notices


@pytest.mark.parametrize("last", ["Total,,", "Grand Total:,,60.0\n\n,,", '"TOTAL",2,', "Sum,3,", 'total,2,"60,0"'])
def test_a_row_of_totals_is_no_node(imported, last):
    graph = imported(edges=CLEAN + "Total,\n", nodes=f"id,label,age\n1,1,10\n2,0,20\n30,1,30\n{last}\n")
    assert (graph.ids.tolist(), edges_of(graph)) == ([1, 2, 30], EDGES)
    assert (labels_of(graph), features_of(graph).ravel().tolist()) == ([1, 0, 1], [10, 20, 30])
    assert "nodes.csv, line 5: is a row of totals" in imported.notices


def test_the_id_is_the_first_column_unless_that_cannot_be_one(imported):
    assert imported("--split", "random", edges=CLEAN, nodes="split,who\ntrain,30\ntest,2\nval,1\n").ids.tolist() == [
        30,
        2,
        1,
    ]
    assert imported(edges=CLEAN, nodes="spend,customer_id\n1.5,30\n2.5,2\n7,1\n").ids.tolist() == [30, 2, 1]
    assert imported(edges=CLEAN, nodes="plan,UserID\npro,30\npro,2\nfree,1\n").ids.tolist() == [30, 2, 1]
    assert imported(edges=CLEAN, nodes="member,parent_id\n1,30\n2,1\n30,2\n").ids.tolist() == [1, 2, 30]


def test_triples_that_are_given_as_edges_are_refused(imported, refused):
    triples = "".join(f"h{n},r{n % 2},t{n}\n" for n in range(60))
    assert "with --triples" in refused(edges=triples)
    assert imported("--src", "1", "--dst", "2", edges=triples).num_nodes == 62
    imported(edges="".join(f"h{n},t{n},r{n % 2}\n" for n in range(60)))
    assert "--triples" not in imported.notices


def test_a_row_called_total_is_data_wherever_a_block_ends(imported):
    rows = "".join(f"total,{node}\n" for node in range(1, 9000))
    assert imported("--memory", "1M", edges="src,dst\n" + rows).num_edges == 8999


def test_fields_with_line_breaks_across_blocks(imported):
    rows = "".join(f'{node},"one\ntwo, ""{node}""\n",c{node % 3}\n' for node in range(4000))
    graph = imported("--memory", "1M", edges=CLEAN, nodes="id,note,label\n" + rows)
    assert labels_of(graph) == [f"c{node % 3}" for node in range(4000)]


def test_odd_paths_and_column_names(imported):
    name = 'it\'s "a", b; --'
    graph = imported("--src", name, edges=("a'[*]?{x} %20.csv", 'x,"it\'s ""a"", b; --"\n1,2\n'))
    assert edges_of(graph) == [(2, 1)]


LONG = "src,dst\n" + "1,2\n" * 30_000 + "\n# note\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "edges.csv: is empty"),
        ("1\n2\n", "needs two columns"),
        ("src,dst\n1,2\n3\n", "edges.csv, line 3: has 1 field, and the header has 2"),
        ("src,dst,w\n1,2\n4,5\n", "line 2: has 2 fields, and the header has 3"),
        ("src,dst\n1,2,3\n4,5,6\n7,8\n", "line 4: has 2 fields, and other rows have 3"),
        ("source,target\n1,2\n#3,1\n2,3\n", "line 3: starts with '#3', which may be an id"),
        ("src,dst\n1E+00,2\n2E+00,1\n", "column 'src': has the id '1E+00' where"),
        ('src,dst\n"1,300",2\n2,1300\n', "has the id '1,300' where"),
        ("target,when\na,2024-01-02\n", "none seems to hold the edges' sources"),
        (",5\n1,2\n2,3\n", "line 1, column 1: the id is blank"),
        ("#3,1\n1,2\n2,3\n", "line 1: starts with '#3'"),
        (LONG + "#tag,2\n", "line 30004: starts with '#tag'"),
        ("src,dst\n1,2\n\\N,3\n", "line 3, column 'src': the id is blank"),
        ("src,dst\n1,2\n1.23457E+17,3\n", "line 3, column 'src': 1.23457E+17 is a float"),
        ("src,dst\n1.0,2\n9007199254740992.0,3\n", "line 3, column 'src': 9007199254740992.0 is a float"),
        (gzip.compress(CLEAN.encode()), "give it its usual ending"),
        ("1\n2,3\n4,5\n6,7\n", "line 1: has 1 field, and other rows have 2"),
        (LONG + "1,2,3\n", "line 30004: has 3 fields"),
        (LONG + ",\n1,\n", "line 30005, column 'dst': the id is blank"),
        ('src,dst\n1,2\n3,"4\n5,6\n', "line 3: a quotation mark"),
        ('src,dst\n1,"2\n3,4\n5,"6\n', "line 2: a quotation mark"),
        ('[{"src": 1, "dst": 2}]', "is JSON"),
        (b"\x00\x01\x02\xff" * 9, "is not UTF-8"),
        (("e.gzip", gzip.compress(LONG.encode())[:-30]), "truncated or damaged"),
        (("e.xz", b"src,dst"), "is no .xz file"),
    ],
    ids=lambda value: ascii(value)[-20:],
)
def test_faults_are_named_with_their_place(refused, text, message):
    assert message in refused("--memory", "1M", edges=text)
