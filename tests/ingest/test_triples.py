"""Files of triples, their maps and their types."""

import gzip
import itertools
from datetime import datetime

import numpy as np
import pytest

import graphmill as gm
from graphmill.ingest.triples.files import import_triples
from graphmill.ingest.triples.folders import TripleFiles
from tests.ingest.helpers import relations_of, triples_of, tsv, types_of

TRAIN = [("ann", "knows", "bo"), ("cy", "likes", "ann"), ("bo", "knows", "cy"), ("ann", "likes", "bo")]
VALID, TEST = [("di", "knows", "ann")], [("cy", "hates", "ed"), ("ann", "knows", "cy")]
ENTITIES, RELATIONS = ["ed", "di", "cy", "bo", "ann", "unused"], ["likes", "hates", "knows"]
ALL = "--split", "none"


def numbered(rows):
    return [(ENTITIES.index(head), RELATIONS.index(relation), ENTITIES.index(tail)) for head, relation, tail in rows]


def in_order(rows, order):
    return [[row["hrt".index(letter)] for letter in order] for row in rows]


def test_one_vocabulary_in_the_order_of_first_appearance(imported):
    graph = imported(triples=tsv(TRAIN), valid=tsv(VALID), test=tsv(TEST))
    assert (graph.ids.tolist(), relations_of(graph)) == (["ann", "bo", "cy", "di", "ed"], ["knows", "likes", "hates"])
    assert [triples_of(graph, split) for split in ("train", "valid", "test")] == [sorted(TRAIN), VALID, TEST]
    keys = (
        "nodes",
        "edges",
        "relations",
        "entities_not_in_train",
        "relations_not_in_train",
        "valid_unseen",
        "test_unseen",
    )
    assert [imported.summary[key] for key in keys] == [5, 4, 3, 2, 1, 1, 1]
    assert imported.summary["held_out"] == {"valid": 1, "test": 2}
    assert "entities only in validation or test (kept" in imported.notices


@pytest.mark.parametrize("order", ["hrt", "htr", "rht", "rth", "thr", "trh"])
def test_every_order_of_columns(imported, order):
    graph = imported("--columns", order, triples=tsv(in_order(TRAIN, order)), test=tsv(in_order(TEST, order)))
    assert (triples_of(graph), triples_of(graph, "test"), graph.ids[0]) == (sorted(TRAIN), TEST, "ann")


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("head,relation,tail\n" + tsv(TRAIN, ","), ()),
        ("Subject;Object;Predicate\r\n" + tsv(in_order(TRAIN, "htr"), ";"), ()),
        ("My graph\n\n:START_ID|:TYPE|:END_ID\n" + tsv(TRAIN, "|"), ()),
        ("# source_id\tedge type\ttarget_id\n" + tsv(TRAIN), ()),
        (",h,r,t\n" + tsv([(number, *row) for number, row in enumerate(TRAIN)], ","), ()),
        (",a,r,b\n" + tsv([(number * 7, *row) for number, row in enumerate(TRAIN)], ","), ()),
        (",0,1,2\n" + tsv([(number, *row) for number, row in enumerate(TRAIN)], ","), ()),
        (tsv([(number, *row) for number, row in enumerate(TRAIN)], ","), ()),
        ("index,a,r,b\n" + tsv([(number, *row) for number, row in enumerate(TRAIN)], ","), ("--header",)),
        ("head_id:token\trelation_id:token\ttail_id:token\n" + tsv(TRAIN), ()),
        (tsv(TRAIN, "::"), ()),
        ("# made by hand\n\n" + tsv(TRAIN, "  "), ()),
        (tsv([[f'"{cell}"' for cell in row] for row in TRAIN]), ()),
        (tsv([(*row, "") for row in TRAIN]), ()),
        ("Facts,,,,More\nhead,relation,tail,note,page\n" + tsv([(*row, "n", 1) for row in TRAIN], ","), ()),
        ("4\n" + tsv(TRAIN), ()),
        (tsv(TRAIN).encode("utf-16"), ()),
        ("who,whom,how\n" + tsv(in_order(TRAIN, "htr"), ","), ("--columns", "who,how,whom")),
        ("who,how,whom\n" + tsv(TRAIN, ","), ("--header",)),
        (tsv(in_order(TRAIN, "trh")), ("--columns", "tail,relation,head")),
        (tsv(in_order(TRAIN, "rth")), ("--columns", "3,1,2")),
        (tsv([("x", *row) for row in TRAIN]), ("--columns", "xhrt")),
    ],
)
def test_a_file_as_people_save_it(imported, text, flags):
    assert triples_of(imported(*ALL, *flags, triples=text)) == sorted(TRAIN)


def test_row_numbers_before_numbers_are_asked_about_and_shift_no_other_file(imported, refused):
    assert "--columns xhrt" in refused(triples=tsv((n, n % 5, n % 2, n % 7) for n in range(30)))
    indexed = ",a,r,b\n" + tsv([(number, *row) for number, row in enumerate(TEST)], ",")
    assert triples_of(imported(triples=tsv(TRAIN), test=indexed), "test") == TEST
    assert triples_of(imported(triples=indexed, test=tsv(TRAIN)), "test") == TRAIN
    assert "another order" in refused("--columns", "subject,predicate,object", triples="tail,relation,head\na,r,b\n")


def test_a_first_row_with_too_many_cells_is_reported(refused):
    assert "line 1: has 5 fields" in refused(triples="a\tr\t\tr\tb\n" + tsv(TRAIN))


def test_parquet_and_arrays(imported):
    columns = dict(zip(("subject", "object", "predicate"), zip(*in_order(TRAIN, "htr"), strict=True), strict=True))
    assert triples_of(imported(*ALL, triples=("t.parquet", columns))) == sorted(TRAIN)
    assert triples_of(imported(*ALL, triples=("t.npy", np.array(numbered(TRAIN))))) == sorted(numbered(TRAIN))


@pytest.mark.parametrize(
    "first",
    [
        ("head", "antonym", "tail"),
        ("user", "class", "item"),
        ("source", "r1", "target"),
        ("#tag", "r1", "e1"),
        ("#", "r1", "e1"),
        ("%20", "r1", "e1"),
        ("id", "name", "label"),
        ('"Weird" Al', "r1", '"quoted"'),
    ],
)
def test_a_file_without_a_header_keeps_its_first_row(imported, first):
    rows = [first, *((f"e{number}", f"r{number % 3}", f"e{number + 1}") for number in range(30)), ("#", "r1", "##s")]
    assert triples_of(imported(*ALL, triples=tsv(rows))) == sorted(rows)


def test_doubts_about_the_header_and_the_order_are_voiced(imported, refused):
    rows = [(f"e{number}", f"e{number + 1}", f"r{number % 3}") for number in range(30)]
    assert "--columns htr" in refused(triples=tsv(rows))
    imported("--columns", "htr", triples=tsv([("drug", "gene", "effect"), *rows]))
    assert "add --header" in imported.notices


def test_few_entities_with_many_relations_and_a_sorted_file_are_in_order(imported):
    assert imported(triples=tsv((n % 5, n % 40, n % 7) for n in range(280))).num_nodes == 7
    rows = [*((0, n % 40, n) for n in range(40_000)), *((n, 0, 0) for n in range(100))]
    assert len(imported(triples=tsv(rows)).edges.columns["relation"].names) == 40


def test_triples_that_are_marked_false_are_refused(imported, refused):
    rows = [(f"e{number}", "r", f"e{number + 1}", 1) for number in range(30_000)]
    marked = tsv([*rows, ("e0", "r", "e5", -1)])
    assert "mark false triples with -1" in refused(triples=marked)
    assert "test.csv, column 4" in refused(triples=tsv(row[:3] for row in rows[:9]), test=marked)
    assert "with 0" in refused(triples="head,relation,tail,label\na,r,b,1\nb,r,a,0\n")
    assert imported(*ALL, "--columns", "hrtx", triples=marked).num_edges == 30_001
    assert imported(*ALL, triples=tsv(rows[:9])).num_edges == 9


def test_ids_are_opaque(imported):
    ids = ["nan", "NA", "null", "007", "7", "1e5", "true", "9" * 20, 'a "b", c', '"open', "Zoë"]
    rows = [(head, tail, tail) for head, tail in itertools.pairwise(ids)]
    graph = imported(*ALL, triples=tsv(rows))
    assert (graph.ids.tolist(), relations_of(graph)) == (ids, ids[1:])


def test_numbers_from_zero_are_kept_and_others_are_ids(imported):
    dense, sparse = [(2, 1, 0), (1, 0, 2)], [(50, 3, 7), (7, 1, 2)]
    graph = imported(*ALL, triples=tsv(dense))
    assert (graph.nodes.ids, relations_of(graph), triples_of(graph)) == (None, [0, 1], sorted(dense))
    assert imported(*ALL, "--named", triples=tsv(dense)).ids.tolist() == [2, 0, 1]
    assert imported(*ALL, triples=tsv(sparse)).ids.tolist() == [50, 7, 2]
    graph = imported(*ALL, "--numbered", triples=tsv(sparse))
    assert (graph.num_nodes, len(relations_of(graph)), triples_of(graph)) == (51, 4, sorted(sparse))
    assert imported.summary["entities_without_triples"] == 48


def test_further_columns(imported):
    dated = [(*row, f"2014-01-0{day}") for day, row in enumerate(TRAIN, 1)]
    graph = imported(triples=tsv(dated[:3]), test=tsv(dated[3:]))
    assert triples_of(graph, "test", "time") == [(*TRAIN[3], datetime(2014, 1, 4))]
    assert "column 4 is taken as the time" in imported.notices
    assert list(imported("--columns", "hrtx", triples=tsv(dated), test=tsv(TEST)).edges.columns) == ["relation"]

    scored = [(*row, number + 0.5, number) for number, row in enumerate(TRAIN)]
    assert list(imported(triples=tsv(scored)).edges.columns) == ["relation"]
    assert "column 4 is left out. To keep it, add --weight 4" in imported.notices
    for flags, header in (
        (["--columns", "hrtwd"], ""),
        (["--weight", 4, "--time", 5], ""),
        ([], "h\tr\tt\tweight\tyear\n"),
    ):
        assert triples_of(imported(*ALL, *flags, triples=header + tsv(scored)), "train", "weight", "time") == sorted(
            scored
        )
    graph = imported("--columns", "hrtw", triples=tsv(scored), valid=tsv(VALID))
    assert triples_of(graph, "valid", "weight") == [(*VALID[0], 1)]


def test_each_file_is_read_by_its_own_header(imported):
    train = "head,relation,tail,weight\n" + tsv([(*row, 2) for row in TRAIN], ",")
    valid = "tail,head,relation,note\nann,di,knows,5\n"
    graph = imported(triples=train, valid=valid, test=tsv(TEST))
    assert (triples_of(graph, "valid", "weight"), triples_of(graph, "test")) == ([(*VALID[0], 1)], TEST)


def test_duplicates_are_the_same_triple_at_the_same_time(imported):
    rows = [("a", "p", "b", 1, 5), ("a", "q", "b", 1, 5), ("a", "p", "b", 2, 5), ("a", "p", "b", 4, 6)]
    assert imported(*ALL, triples=tsv(rows)).num_edges == 4
    assert imported.summary["duplicates"] == 2
    graph = imported(*ALL, "--columns", "hrtwd", "--duplicates", "merge", triples=tsv(rows))
    assert triples_of(graph, "train", "weight", "time") == [("a", "p", "b", 3, 5), rows[3], rows[1]]
    assert imported.summary["duplicates"] == 1


@pytest.mark.parametrize("convert", [list, numbered])
@pytest.mark.parametrize(
    "save",
    [
        lambda names: tsv(reversed(list(enumerate(names)))),
        lambda names: f"{len(names)}\n" + tsv((name, number) for number, name in enumerate(names)),
        lambda names: "id,name\n" + tsv(enumerate(names), ","),
        lambda names: "\n".join(names),
    ],
)
def test_maps_give_the_numbers(imported, save, convert):
    maps = {"entity-names": save(ENTITIES), "relation-names": save(RELATIONS)}
    graph = imported(triples=tsv(convert(TRAIN)), test=tsv(convert(TEST)), **maps)
    assert (graph.ids.tolist(), relations_of(graph)) == (ENTITIES, RELATIONS)
    assert (triples_of(graph), triples_of(graph, "test")) == (sorted(TRAIN), TEST)


def test_maps_of_other_kinds(imported, refused):
    def read(names, triples, *flags):
        return triples_of(imported(*ALL, *flags, triples=triples, **{"entity-names": names}))

    assert read("10\tten\n5\tfive\n", "5\tr\t10\n") == [("five", "r", "ten")]
    assert read("New York\nParis, Texas\n", "1\tr\t0\n") == [("Paris, Texas", "r", "New York")]
    assert read("700\t1\n900\t0\n", "0\tr\t1\n") == [(900, "r", 700)]
    assert read("0.0\ta\n1.0\tb\n", "1.000e+00 r 0.000e+00\n") == [("b", "r", "a")]
    assert read("1\t001\n0\t002\n", "001\tr\t002\n") == [("001", "r", "002")]
    both = "0\t1\n1\t0\n"
    assert "--named or --numbered" in refused(triples="0\tr\t1\n", **{"entity-names": both})
    assert (read(both, "0\tr\t1\n", "--named"), read(both, "0\tr\t1\n", "--numbered")) == ([(0, "r", 1)], [(1, "r", 0)])


@pytest.mark.parametrize(
    ("names", "ending", "order", "convert"),
    [
        (("train", "dev", "test"), ".tsv.gz", "hrt", list),
        (("kg-train", "kg-val", "kg-test"), ".txt", "hrt", list),
        (("train", "valid", "test", "entities.dict", "relations.dict"), ".txt", "hrt", list),
        (("train", "valid", "test", "entity2id.txt", "relation2id.txt"), ".txt", "htr", list),
        (("train2id", "valid2id", "test2id", "entity2id.txt", "relation2id.txt"), ".txt", "htr", numbered),
    ],
)
def test_folders(imported, write, names, ending, order, convert):
    openke = convert is numbered
    for name, rows in zip(names, (TRAIN, VALID, TEST), strict=False):
        text = tsv(in_order(convert(rows), order), " " if openke else "\t")
        folder = write(f"kg/{name}{ending}", f"{len(rows)}\n" * openke + text).parent
    for name, known in zip(names[3:], (ENTITIES, RELATIONS), strict=False):
        pairs = [pair if name.endswith("dict") else pair[::-1] for pair in enumerate(known)]
        write(f"kg/{name}", f"{len(pairs)}\n" * openke + tsv(pairs))
    graph = imported("--from", folder)
    assert [triples_of(graph, split) for split in ("train", "valid", "test")] == [sorted(TRAIN), VALID, TEST]
    assert (graph.ids.tolist() == ENTITIES) == (len(names) == 5)


def test_types_from_a_table(imported):
    types = "kind,id\nperson,ann\ndog,bo\ncat,bo\nfish,nemo\n,cy\n"
    graph = imported(*ALL, triples=tsv(TRAIN), types=types)
    assert types_of(graph) == {"ann": "person", "bo": "dog", "cy": None}
    keys = "entities_without_type", "entities_with_several_types", "types_without_entity"
    assert [imported.summary[key] for key in keys] == [1, 1, 1]
    assert types_of(imported(*ALL, triples="2 0 0\n1 0 2\n", types="0\ta\n2\tb\n")) == {0: "a", 1: None, 2: "b"}


def test_types_from_a_prefix(imported):
    rows = "Gene::7\tGNBR::E\tSide Effect::C1::x\nGene::9\tr\tGene::7\n"
    assert types_of(imported(triples=rows)) == {
        "Gene::7": "Gene",
        "Side Effect::C1::x": "Side Effect",
        "Gene::9": "Gene",
    }
    assert "so those are their types" in imported.notices
    assert imported("--type-prefix", "", triples=rows).columns == imported(triples=rows + "x\tr\ty\n").columns == {}
    assert types_of(imported("--type-prefix", "/", triples="a/1\tr\tb\n")) == {"a/1": "a", "b": None}


def test_ntriples(imported):
    text = (
        '# c\n<http://a> <http://p> <http://b#x> .\n\n<http://a> <http://n> "A \\" > ."@en .\n_:b1 <http://p> _:b2.\n'
    )
    graph = imported(*ALL, triples=("g.nt.gz", text))
    assert triples_of(graph) == [("_:b1", "http://p", "_:b2"), ("http://a", "http://p", "http://b#x")]
    assert imported.summary["literals"] == 1


MAP = tsv(enumerate(ENTITIES))


@pytest.mark.parametrize(
    ("flags", "files", "message"),
    [
        ("", {"triples": ""}, "triples.csv: has no triples"),
        ("", {"triples": "head,relation,tail\n"}, "has no triples"),
        ("", {"triples": "a\tb\nb\tc\n"}, "a triple needs three columns"),
        ("", {"triples": tsv(TRAIN) + "a\tb\n"}, "line 5: has 2 fields"),
        ("", {"triples": "a\tb\n" + tsv(TRAIN)}, "line 1: has 2 fields"),
        ("", {"triples": tsv(TRAIN) + "a\t\tb\n"}, "line 5, column 2: the id is blank"),
        ("", {"triples": "9\n" + tsv(TRAIN)}, "says that 9 rows follow, and 4 do"),
        ("", {"triples": ("g.nt", "<a> <p> <b> .\n@prefix a: <b> .\n")}, "line 2: is not an N-Triples statement"),
        ("", {"triples": "a\tr\tb\t2020-01-01\n", "test": "a\tr\tc\n"}, "test.csv: has 3 columns, and lacks the times"),
        ("", {"triples": "a\tr\tb\t01/02/2020\n"}, "may have the day or the month first"),
        ("--time 4", {"triples": "a\tr\tb\t2020-01-01\n", "test": "a\tr\tc\t5\n"}, "dates in one file and numbers"),
        ("", {"triples": "h,r,t,weight\na,b,c,1\na,b,d,\n"}, "line 3, column 'weight': the weight is missing"),
        ("--numbered", {"triples": "0 0 1\n0 0 1.5\n"}, "line 2, column 3: '1.5' is not a number from 0"),
        ("", {"entity-names": "nan\tzed\n" + MAP}, "line 1, column 1: 'nan' is not a whole number"),
        ("--columns hrr", {}, "is not an order of columns"),
        ("--columns hrtw", {}, "too few for --columns hrtw"),
        ("--columns a,b,cc", {}, "has no column 'a'"),
        ("--weight 2", {}, "column 2 is given two meanings"),
        ("--weight 4", {"triples": "a\tr\tb\t1\na\tr\tc\t-2\n"}, "line 2, column 4: the weight -2 is negative"),
        ("--numbered", {}, "line 1, column 1: 'ann' is not a number"),
        ("--numbered", {"triples": "0\t99999999\t1\n"}, "100,000,000 relations, and the limit"),
        ("--undirected", {}, "--undirected: applies only"),
        ("--src 1", {}, "--src: applies only together with --edges"),
        ("--split random", {"test": tsv(TEST)}, "in separate files already"),
        ("--split time", {}, "the triples have no times"),
        ("--split 4", {"triples": "a\tr\tb\ttrain\na\tr\tc\ttset\n"}, "line 2, column 4: 'tset' is not a split"),
        ("--split 4", {"triples": "a\tr\tb\ttest\n"}, "leaves no triple for training"),
        ("--type-prefix ::", {}, "no entity has a type"),
        ("", {"types": "x,a\ny,b\n"}, "none of its ids, such as 'x'"),
        ("", {"entity-names": MAP, "test": "bo\tknows\tzed\n"}, "line 1, column 3: 'zed' is not among the names"),
        ("", {"entity-names": MAP, "triples": "0\tr\t6\n"}, "column 3: '6' is not among the numbers"),
        ("", {"entity-names": MAP + "6\tbo\n"}, "the name 'bo' stands twice"),
        ("", {"entity-names": MAP + "5\tzed\n"}, "the number 5 is given to"),
        ("", {"entity-names": MAP + "six\tzed\n"}, "line 7, column 1: 'six' is not a whole number"),
        ("", {"entity-names": MAP + "6\n"}, "line 7: has 1 field"),
        ("", {"entity-names": ""}, "is empty"),
    ],
)
def test_bad_input(refused, flags, files, message):
    assert message in refused(*flags.split(), **{"triples": tsv(TRAIN), **files})


def test_flags_and_folders_that_do_not_fit(refused, write):
    assert "--named: applies only together with --triples" in refused("--named", edges="a,b\n")
    write("kg/train.txt", tsv(TRAIN))
    assert "has both train.csv and train.txt" in refused("--from", write("kg/train.csv", tsv(TRAIN)).parent)


def test_files_as_dglke_reads_them(write, tmp_path):
    rows = [("head", "relation", "tail", 2), ("# a", '"r"', "T::1", 0.5), ("3", "r", "1", 1)]
    train = write("train.txt", tsv([(head, tail, relation, weight) for head, relation, tail, weight in rows], "|"))
    graph = import_triples(tmp_path / "raw", TripleFiles(train), columns="htrw", delimiter="|")
    assert (triples_of(graph, "train", "weight"), graph.edges.held_out) == (sorted(rows), {})
    assert graph.ids.tolist() == ["head", "tail", "# a", "T::1", "3", "1"]

    lines = write("lines.txt", "any\ntext\nat\nall")
    files = TripleFiles(
        write("n.txt", "2\t1\t0\n"), test=write("t.txt", "0\t0\t1\n"), entity_names=lines, relation_names=lines
    )
    graph = import_triples(tmp_path / "udd", files, numbered=True)
    assert (graph.num_nodes, relations_of(graph), triples_of(graph)) == (4, [0, 1, 2, 3], [(2, 1, 0)])
    write("t.txt", "0\t0\t4\n")
    with pytest.raises(gm.InputError, match="line 1, column 3: '4' is not a number from 0 to 3, one for each line"):
        import_triples(tmp_path / "udd", files, numbered=True, force=True)


@pytest.mark.parametrize(
    ("folder", "counts"),
    [
        ("kg/umls", (135, 46, 5216, 652, 661, 0)),
        ("kg/wn18rr", (40_943, 11, 86_835, 3034, 3134, 384)),
        ("kg/fb15k-237", (14_541, 237, 272_115, 17_535, 20_466, 36)),
        ("kg/codex-m", (17_050, 51, 185_584, 10_310, 10_311, 0)),
        ("temporal/icews14", (7128, 230, 74_845, 8514, 7371, 512)),
    ],
)
def test_public_sets(imported, shared, folder, counts):
    graph = imported("--from", shared / "data" / folder)
    found = imported.summary
    sizes = found["nodes"], found["relations"], found["edges"], found["held_out"]["valid"], found["held_out"]["test"]
    assert (*sizes, found["entities_not_in_train"]) == counts
    lines = gzip.decompress((shared / "data" / folder / "test.tsv.gz").read_bytes()).decode().splitlines()
    assert triples_of(graph, "test") == [tuple(line.split("\t")[:3]) for line in lines]
    assert ("time" in graph.edges.columns) == ("icews" in folder)
