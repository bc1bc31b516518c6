"""What `graphmill warmup` runs for each kind of task: real commands, on the small tables of `warmup.samples`.

A run's name is also that of its job in `kernels/compiler/jobs.txt`, which lists the kernels that it used.
"""

_DENSE = "import dense --edges edges.csv --nodes nodes.csv --features dense.npy --undirected"
_SPARSE = "import sparse --edges edges.csv --nodes nodes.csv --features sparse.npz --undirected"
_TIMED = "import timed --edges edges.csv --nodes dated.csv --features dense.npy --time when --as-of seen"
_BUYS = "import buys --edges buys.csv --two-sided"
_TRIPLES = "import triples --triples triples.tsv"
_DISTANCES = "transe_l2", "transe_l1", "rotate"


def _gnn(store: str, run: str, flags: str = "", predict: str = "") -> list[str]:
    train = f"gnn train {store} --out {run} --max-steps 3 {flags}"
    return [train, f"gnn predict {run} --out {run}.parquet {predict}"]


def _kge(run: str, flags: str = "") -> list[str]:
    train = f"kge train triples --out {run} --max-steps 3 {flags}"
    return [train, f"kge predict {run} --head n0 --relation r0 --exclude-known"]


def _large_kge(model: str, run: str) -> list[str]:
    """Large enough for its ranking to be screened."""
    generate = "generate many --like freebase --scale 0.003 --force"
    return [generate, f"kge train many --out {run} --model {model} --max-steps 3"]


KINDS = {
    "nodes": [
        _DENSE,
        *_gnn("dense", "gnn", "--preset small"),
        *_gnn("dense", "gnn-few", "--preset few-labels"),
        "gnn predict gnn --out few.csv --ids ids.csv --embeddings",
        "report gnn --out report.html",
        *_gnn("dense", "gnn-large", "--preset large"),
        *_gnn("dense", "gnn-gcn", "--model gcn"),
        *_gnn("dense", "gnn-gin", "--model gin"),
        *_gnn("dense", "gnn-fp32", "--precision fp32"),
        _SPARSE,
        *_gnn("sparse", "gnn-sparse", "--preset few-labels"),
        *_gnn("sparse", "gnn-sparse-small", "--preset small"),
        f"{_DENSE} --feature-type float16 --force",
        *_gnn("dense", "gnn-float16"),
    ],
    "attention": [
        _DENSE,
        *_gnn("dense", "gnn-gat", "--model gat"),
        *_gnn("dense", "gnn-gatv2", "--model gatv2"),
        *_gnn("dense", "gnn-max", "--aggregation max"),
    ],
    "samplers": [
        _DENSE,
        *_gnn("dense", "gnn-labor", "--sampler labor"),
        *_gnn("dense", "gnn-gcn_cv", "--model gcn_cv"),
        f"{_DENSE} --weight amount --force",
        *_gnn("dense", "gnn-weighted", "--weighted"),
        _TIMED,
        *_gnn("timed", "gnn-timed"),
        *_gnn("timed", "gnn-recent", "--temporal recent"),
    ],
    "typed": [
        "import typed --from schema.yaml",
        *_gnn("typed", "gnn-typed"),
        *_gnn("typed", "gnn-rgcn", "--model rgcn"),
    ],
    "links": [
        _BUYS,
        *_gnn("buys", "gnn-link", "--task link"),
        f"{_BUYS} --time when --force",
        *_gnn("buys", "gnn-later", "--task link"),
        *_gnn("buys", "gnn-lightgcn", "--model lightgcn --decoder pair"),
        *_gnn("buys", "gnn-sasrec", "--model sasrec"),
        _DENSE,
        *_gnn("dense", "gnn-pairs", "--task link"),
        *_gnn("dense", "gnn-embed", "--task embed"),
        *_gnn("dense", "gnn-node2vec", "--model node2vec"),
    ],
    "recommenders": [
        f"{_BUYS} --time when",
        "train buys --out recommender --task link --budget 30s",
        "predict recommender --out recommender.parquet",
    ],
    "edges": [
        "import payments --edges edges.csv --edge-label fraud --time when",
        *_gnn("payments", "gnn-edge"),
    ],
    "graphs": [
        "generate molecules --like molecules --scale 0.1",
        "import graphs --edges molecules/bonds.csv --nodes molecules/atoms.csv --graphs molecules/molecules.csv "
        "--graph-id molecule --label active --undirected",
        "train graphs --out whole --budget 10s",
        "predict whole --out whole.parquet",
    ],
    "kge": [
        _TRIPLES,
        *_kge("kge"),
        *_large_kge("complex", "kge-large"),
        "kge train triples --out long --max-steps 400 --batch-size 64",
        "kge similar kge --entity n0",
        "report kge --out report.html",
        *(command for model in ("distmult", "simple") for command in _kge(f"kge-{model}", f"--model {model}")),
        *_kge("kge-deterministic", "--deterministic"),
        *_kge("kge-fp32", "--precision fp32"),
    ],
    "completion": [
        _TRIPLES,
        "train triples --out completion --budget 1m",
        "predict completion --head n0 --relation r0",
    ],
    "kge-distances": [
        _TRIPLES,
        *(step for model in _DISTANCES for step in _kge(f"kge-{model}", f"--model {model}")),
        *(step for model in _DISTANCES for step in _large_kge(model, f"kge-large-{model}")),
        *(f"kge train triples --out {model} --model {model} --max-steps 400 --batch-size 64" for model in _DISTANCES),
    ],
    "databases": [
        "generate shop --like shop --scale 0.1",
        "import database --from shop",
        "train database --out best --for customers --target count(*)=0 --over orders --window 30d --budget 30s",
        "predict best --out best.parquet",
        _DENSE,
        "features dense --out features.parquet",
    ],
    "streams": ["stream triples.yaml --until 20240103", "stream edges.yaml --until 20240103"],
    "stores": [
        "generate generated --scale 0.001",
        "generate knowledge --like freebase --scale 0.001",
        _DENSE,
        "partition dense --parts 2 --out parts",
        _TRIPLES,
        "partition triples --parts 2 --out triple-parts",
        "gnn train parts --out ranks --procs 2 --max-steps 3",
        "kge train triple-parts --out triple-ranks --procs 2 --max-steps 3",
    ],
}
