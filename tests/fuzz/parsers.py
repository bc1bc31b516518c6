"""The parsers of what users write, each with sound inputs to start from.

Each takes bytes and a folder to work in. Whatever the bytes, it returns or raises `InputError`.
"""

import argparse
import io
import json
from contextlib import redirect_stderr, redirect_stdout, suppress

import yaml

from graphmill.cli.command import size
from graphmill.cli.gnn import typed_fanout
from graphmill.cli.import_ import fractions
from graphmill.cli.main import main
from graphmill.prediction.kge.query_files import read_names, read_queries
from graphmill.serve.access import read_token
from graphmill.sources.id_files import read_id_file
from graphmill.sources.ids import IdIndex
from graphmill.sources.vocabularies import Vocabulary
from graphmill.store import Text
from graphmill.stream.clock import Interval
from graphmill.stream.config import DataConfig, load_config
from graphmill.stream.executors.registry import build_steps
from graphmill.stream.feeds.feed import Feed
from graphmill.stream.feeds.reading import SliceReader
from graphmill.stream.ledger import Cursor
from graphmill.support.errors import InputError

EDGES = b"src,dst,when,amount\na,b,2024-01-02,1.5\nb,c,2024-01-03 10:00,2\nc,a,2024-02-13T01:02:03Z,0\n"
NODES = b"id,label,age,land,split\na,x,3,NO,train\nb,y,,NO,train\nc,x,5,DE,valid\nd,y,1.5,DE,test\nTotal,,9.5,,\n"
TRIPLES = b"a\tr\tb\nb\ts\tc\nc\tr\ta\na\ts\tc\n"
CONFIG = """out: published
data: {path: slices, kind: edges, start: 2014-11-01, end: 20141130/09, wait: 5m, late: 3, delimiter: tab}
interval: 1h
embedding: {decay: 0.9, min_count: 1, max_age: 2w}
store: {expire_after: 1y}
publish: {base_every: 1d}
gate: {metric: mrr, max_drop: 0.1}
executor:
  - {class: evaluate, examples: 10}
  - {class: kge, model: distmult, dim: 8, lr: 1e-1}
"""
SCHEMA = """nodes:
  user: {file: nodes.csv, label: label, categorical: [land], header: yes}
edges:
  - {file: edges.csv, source: user, relation: pays, target: user, time: when, weight: amount, delimiter: ","}
  - {file: edges.csv, source: user, target: shop, reverse: false, encoding: utf-8}
"""

PARSERS = {}


def parser(*samples):
    def register(function):
        PARSERS[function.__name__] = function, [one if isinstance(one, bytes) else one.encode() for one in samples]

    return register


def command(*words):
    """Its JSON."""
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()) as said:
        status = main([*map(str, words), "--json"])
    if status == 2:
        raise InputError(said.getvalue())
    assert status == 0, said.getvalue()
    return json.loads(printed.getvalue())


def saved(folder, content, name="input"):
    (folder / name).write_bytes(content)
    return folder / name


def _import(folder, *flags):
    command("import", folder / "store", "--force", *flags)


@parser(EDGES, EDGES.replace(b",", b";"), b'# FromNodeId\tToNodeId\n0\t1\n1 2\n"2"\t0\n', b"Title\n\nfrom|to\n1|2\n")
def edges(content, folder):
    _import(folder, "--edges", saved(folder, content))


@parser(EDGES, "a;b;13.01.2024 10:00;1,5\nb;c;Jan 3, 2024;2\n", "a b 1700000000 1\nb c 1.5e9 2\n")
def times_and_weights(content, folder):
    _import(folder, "--edges", saved(folder, content), "--time", 3, "--weight", 4)


@parser(NODES, NODES.replace(b",", b"\t"), ',name,label,0,1\n0,"a",1.5,"1,234.5",true\n1,"b",2.5,7,false\n')
def nodes(content, folder):
    _import(folder, "--edges", saved(folder, EDGES, "edges.csv"), "--nodes", saved(folder, content))


@parser('{"a": [0.5, 1], "b": [2, -3e2], "c": [0, 0]}', '{"a": [1, 5, 9], "b": [], "c": [2]}', "id,x,y\na,1,2\nb,3,4\n")
def features(content, folder):
    _import(folder, "--edges", saved(folder, EDGES, "edges.csv"), "--features", saved(folder, content))


@parser(
    TRIPLES,
    "3\n0 1 0\n1 2 1\n2 0 0\n",
    "head,relation,tail,date,split\na,r,b,2020-01-01,train\nb,r,a,2021-01-01,test\n",
)
def triples(content, folder):
    _import(folder, "--triples", saved(folder, content))


@parser('<a> <r> <b> .\n# remark\n_:x <r> "text"@en .\n<b\\u00e9> <s> _:x <g> .\n')
def n_triples(content, folder):
    _import(folder, "--triples", saved(folder, content, "input.nt"), "--split", "none")


@parser(
    '{"id": "a", "label": "x", "v": [1, 2.5]}\n{"id": "b", "label": "y", "v": [3, 4], "n": null}\n',
    'node_id,label,train_mask,test_mask,feat\na,0,True,False,"0.5, 1"\nb,1,False,True,"1.5, 2"\n',
    ":ID,age:int,v:float[],:LABEL\na,\\N,1;2,P\nb,3,3;4,P\n",
    "#id;x;y\na;1.200;0,5\n#b;35;1 234,5\nc;$7;2\n",
    "id::label\na::x::1\nb::y::2\n",
)
def exported_nodes(content, folder):
    """Alone, and as a part."""
    (folder / "parts/day=1").mkdir(parents=True, exist_ok=True)
    saved(folder, content, "parts/day=1/part-1"), saved(folder, content[: len(content) // 2], "parts/day=1/part-2")
    with suppress(InputError):
        _import(folder, "--edges", folder / "parts")
    _import(folder, "--edges", saved(folder, EDGES, "edges.csv"), "--nodes", saved(folder, content))


@parser(SCHEMA, json.dumps(yaml.safe_load(SCHEMA)))
def schema(content, folder):
    saved(folder, EDGES, "edges.csv"), saved(folder, NODES, "nodes.csv")
    _import(folder, "--from", saved(folder, content, "schema.yaml"))


@parser(CONFIG, json.dumps(yaml.safe_load(CONFIG), default=str))
def stream_config(content, folder):
    build_steps(load_config(saved(folder, content)))


@parser(NODES, EDGES)
def stream_slice(content, folder):
    reader = SliceReader(DataConfig(path="", kind="edges"))
    for name, one in ("nodes", content), ("edges", content), ("nodes", NODES), ("nodes", content):
        with suppress(InputError):
            reader.read_slice([saved(folder, one, name)])


@parser(EDGES, "src,dst,time\na,b,20140101\nb,c,20140301\n", "src,dst,time\na,b,1.4e9\nb,c,1400090000\n")
def replayed_table(content, folder):
    data = {"path": str(saved(folder, content)), "kind": "edges", "time": 3, "settle": 0}
    interval = [7, "1s", "1d", "1w", "1mo", "500y"][len(content) % 6]
    config = json.dumps({"out": "out", "data": data, "interval": interval, "executor": ["gnn"]})
    with Feed(load_config(saved(folder, config.encode(), "config")), Cursor(), None) as feed:
        while feed.next(60):
            pass


@parser("15m 20141101/0930", "1.5GiB", "1mo dt=2014-11/day=9", "7 -12", "1w 9999-12-31", "buys=10,-1", "0.8/0.1/0.1")
def words(content, folder):
    """Sizes, shares, fanouts, intervals and the labels of slices."""
    text = content.decode(errors="surrogateescape")
    for parse in size, fractions, typed_fanout:
        with suppress(argparse.ArgumentTypeError):
            parse(text)
    length, _, label = text.partition(" ")
    interval = Interval.parse(length)
    index = interval.index(interval.required_span(label, "--until").start)
    assert interval.index(interval.required_span(interval.label(index), "the label").start) == index


@parser("user,item\na,b\nb,c\n", "a\nb\n", ",id,name\n0,a,Ann\n")
def lists_of_ids(content, folder):
    users, items = (IdIndex(Text.of(["a", "b", "c"]), name) for name in ("user", "item"))
    read_id_file(saved(folder, content), ["user", "item"], items, users)


@parser("head,relation\na,r\nb,s\n", "a\tr\t?\n?\ts\tc\n", "name\na\nb\n")
def queries(content, folder):
    entities, relations = Vocabulary("entity", Text.of(["a", "b", "c"])), Vocabulary("relation", Text.of(["r", "s"]))
    with suppress(InputError):
        read_names(saved(folder, content), entities)
    read_queries(folder / "input", [entities, relations, entities], None)


@parser("k3J9x_Qw-7ZpL2mN8vB4tR6y\n")
def token(content, folder):
    read_token(saved(folder, content))
