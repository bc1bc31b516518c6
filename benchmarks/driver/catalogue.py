"""Each benchmark of docs/benchmarks.md, by the name in its markers there.

In a command, WORK, PEERS and DATA stand for the folders of generated graphs, of the peers' environments and of the
public graphs. SHARED is the folder of outside data, which holds DATA.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Benchmark:
    command: str  # It prints the figures as Markdown, or as flat JSON objects, one on a line.
    before: tuple[str, ...] = ()  # commands that make its inputs
    peers: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    needs_gpu: bool = False


_GNN_PEERS, _KGE_PEERS = ("graphbolt", "pyg"), ("dglke", "pbg", "pykeen")
_SAMPLING_CPU = "python benchmarks/sampling_cpu.py --peers PEERS --work WORK"
_KGE_CPU = "python benchmarks/kge_cpu.py --data DATA/kg/fb15k-237 --peers PEERS --work WORK"
_RANKS = "python benchmarks/distributed.py --work WORK/ranks"
# Small models of every kind. The server only reads them.
_SERVED = "nodes/attention typed/tastes links/recommender links/detector knowledge/run stream_of_triples/published"

BENCHMARKS = {
    "gnn_cpu": Benchmark("python benchmarks/gnn_cpu.py --peers PEERS --work WORK", peers=_GNN_PEERS),
    "gnn_quality": Benchmark("python benchmarks/gnn_quality.py --peers PEERS --work WORK", peers=_GNN_PEERS),
    "many_cores": Benchmark("python benchmarks/many_cores.py --data DATA/kg/fb15k-237 --work WORK"),
    "sampling_cpu": Benchmark(f"{_SAMPLING_CPU} --lines typed weighted temporal recent labor loader", peers=_GNN_PEERS),
    "layers_cpu": Benchmark(f"{_SAMPLING_CPU} --lines gat gatv2 link --rounds 2", peers=_GNN_PEERS),
    "whole_graphs": Benchmark("python benchmarks/whole_graphs.py --lines step"),
    "whole_graphs_quality": Benchmark("python benchmarks/whole_graphs.py --lines quality"),
    "kge_cpu": Benchmark(_KGE_CPU, peers=_KGE_PEERS),
    "kge_quality": Benchmark(f"{_KGE_CPU} --lines quality", peers=_KGE_PEERS),
    "kge_agreement": Benchmark(
        "python benchmarks/kge_agreement.py --data DATA/kg/umls --peers PEERS --work WORK", peers=("pykeen",)
    ),
    "kge_scale": Benchmark("python benchmarks/kge_scale.py --data DATA/kg/fb15k-237 --work WORK"),
    "kge_accuracy": Benchmark(
        "python benchmarks/kge_accuracy.py DATA/kg --only fb15k-237:complex fb15k-237:rotate fb15k-237:transe_l2 "
        "wn18rr:rotate codex-m umls umls:distmult umls:rotate umls:transe_l2 umls:transe_l1 --seeds 5"
    ),
    "completion": Benchmark("python benchmarks/completion.py DATA --peers PEERS", peers=("pykeen",)),
    "best_answer": Benchmark("python benchmarks/best_answer.py DATA"),
    "recommenders": Benchmark("python benchmarks/recommenders.py DATA --peers PEERS", peers=("implicit",)),
    "recommender_growth": Benchmark("python benchmarks/recommenders.py DATA --growth"),
    "graph_features": Benchmark("python benchmarks/graph_features.py --work WORK"),
    "accuracy": Benchmark("python benchmarks/accuracy.py DATA/graphs"),
    "accuracy_tasks": Benchmark("python benchmarks/accuracy_tasks.py DATA"),
    "control_variates": Benchmark("python benchmarks/control_variates.py accuracy DATA/graphs"),
    "control_variates_time": Benchmark("python benchmarks/control_variates.py time DATA/graphs --seeds 3"),
    "first_run": Benchmark("python benchmarks/first_run.py --work WORK/first-run --warmup"),
    "import_scaling": Benchmark("python benchmarks/import_scaling.py --work WORK/import"),
    "larger_than_memory": Benchmark("python benchmarks/larger_than_memory.py --work WORK"),
    "shared_memory": Benchmark(
        "python benchmarks/shared_memory.py WORK/shared",
        before=("graphmill generate WORK/shared --like products --scale 0.1 --force",),
    ),
    "distributed": Benchmark(
        f"{_RANKS} --triples WORK/ranks/fb15k-237 --rounds 5",
        before=("graphmill import WORK/ranks/fb15k-237 --from DATA/kg/fb15k-237 --force",),
    ),
    "link_scaling": Benchmark(f"{_RANKS} --only link_scaling --steps 10 --rounds 3"),
    "link_memory": Benchmark(f"{_RANKS} --only link_memory"),
    "gpu": Benchmark("python benchmarks/gpu.py", needs_gpu=True),
    "stream": Benchmark("python benchmarks/stream.py --data DATA --work WORK"),
    "stream_tasks": Benchmark("python benchmarks/stream_tasks.py DATA"),
    "serve": Benchmark(
        "python benchmarks/serve.py lookups WORK/served/run --seconds 6 --index",
        before=(
            "graphmill generate WORK/served/store --like products --force",
            "graphmill gnn train WORK/served/store --out WORK/served/run --epochs 1 --no-eval --force",
        ),
        programs=("wrk",),
    ),
    "serve_swaps": Benchmark("python benchmarks/serve.py swaps", programs=("wrk",)),
    "serve_schemathesis": Benchmark(
        "python benchmarks/serve.py schemathesis --examples 50 "
        + " ".join(f"tests/released/0.1.0/{model}" for model in _SERVED.split())
    ),
    "report": Benchmark("python benchmarks/report.py --work WORK"),
    "profile_speed": Benchmark(
        "python benchmarks/profile_speed.py --shared SHARED --work WORK/profile "
        "--msprof PEERS/msprof/bin/msprof-analyze --hta-python PEERS/hta/bin/python",
        peers=("msprof", "hta"),
    ),
    "profile_detection": Benchmark("python benchmarks/profile_detection.py --shared SHARED --clusters 300"),
    "profile_faults": Benchmark("python benchmarks/profile_faults.py --repeats 2"),
    "profile_overhead": Benchmark(
        "python benchmarks/profile_overhead.py WORK/small --batch-size 256 --hidden 64 --fanout 10,10 --max-steps 6000",
        before=("graphmill generate WORK/small --like products --scale 0.02 --force",),
    ),
}
