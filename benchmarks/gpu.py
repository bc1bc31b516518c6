"""Every figure of the GPU path, beside an eager PyG pipeline on the same card. It generates its own graphs.

python benchmarks/gpu.py [--lines step modes inference kge] [--triples FB15K_237]
"""

import argparse
import gc
import statistics
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from gnn_peers import eager_pyg
from kge_peers.driving import training_flags

import graphmill as gm
from graphmill.cli.main import build_parser
from graphmill.kernels import gpu
from graphmill.runtime.modes import GPU_PRECISIONS
from graphmill.sampling import Neighborhoods

FB15K_237 = {"entities": 14_541, "relations": 237, "train": 272_115, "valid": 17_535, "test": 20_466}


class Bench:
    def __init__(self, options, work):
        self.options, self.work, self.device = options, work, torch.device(gpu.KIND, 0)
        self.store = work / "products"
        if {"step", "modes", "inference"} & set(options.lines):
            command("generate", self.store, "--scale", options.scale)
            self.graph = graph = gm.open(self.store)
            whole, labels = Neighborhoods.of_range(graph, 0, graph.num_nodes), graph.columns["label"]
            self.arrays = {"indptr": whole.offsets, "indices": whole.neighbors, "features": graph.columns["feat"]}
            self.arrays |= {"labels": labels.codes.astype(np.int64), "train": graph.splits["train"].astype(np.int64)}
            hidden = [options.hidden] * (len(options.fanout) - 1)
            self.widths = [graph.columns["feat"].shape[1], *hidden, len(labels.names)]

    def step(self):
        header("Step, ms", "graphmill", "Eager PyG", "Ratio", "PyG's model alone, compiled", "Ratio", "Validation, %")
        for precision in GPU_PRECISIONS:
            ours = self._train("cuda-cuda", precision, epochs=self.options.epochs, patience=self.options.epochs)
            eager = self._peer_ms(self._peer_batches("cuda-cuda"), precision)
            alone = self._peer_ms(cycle(list(islice(self._peer_batches("cuda-cuda"), 8))), precision, compiled=True)
            step = ours["step_ms"]
            row(
                precision,
                step,
                eager,
                f"{eager / step:.1f}x",
                alone,
                f"{alone / step:.1f}x",
                100 * ours["valid_accuracy"],
            )

    def modes(self):
        header("Step in TF32, ms", "graphmill", "Eager PyG", "Ratio")
        tenth = self.arrays["features"].nbytes // 10
        caches = {
            "pinned-cuda": {"": None, ", a tenth of the rows cached": tenth, ", no cache": 0},
            "cpu-cuda": {"": None},
        }
        for mode, sizes in caches.items():
            eager = self._peer_ms(self._peer_batches(mode), "tf32")
            for name, cache in sizes.items():
                step = self._train(mode, "tf32", epochs=2, evaluate=False, cache=cache)["step_ms"]
                row(f"`{mode}`{name}", step, eager, f"{eager / step:.1f}x")

    def inference(self):
        """With the graph already on the GPU, for both."""
        header("Seconds", "graphmill", "PyG", "Ratio")
        run = self._train("cuda-cuda", "fp32", max_steps=1, evaluate=False)["run"]
        model = gm.load_model(run).to(self.device)
        ours = median_seconds(lambda: gm.infer(model, self.graph))
        theirs = median_seconds(eager_pyg.whole_graph_inference(self.arrays, self.widths, self.device))
        row(f"Inference over {self.graph.num_nodes:,} nodes", ours, theirs, f"{theirs / ours:.1f}x")

    def kge(self):
        store, run = self.work / "triples", self.work / "kge"
        if self.options.triples:
            command("import", store, "--from", self.options.triples)
        else:
            like_fb15k_237(self.options.scale).save(store)
        header(
            "ComplEx on " + ("the given triples" if self.options.triples else "FB15k-237's shape"),
            "On the GPU",
            "On the CPU",
            "Ratio",
        )
        results = {}
        for mode, steps in ("cuda-cuda", 200), ("pinned-cuda", 50), ("cpu-cpu", 10):
            flags = training_flags("complex", steps * self.options.steps)
            results[mode] = command("kge", "train", store, "--out", run, "--mode", mode, *flags)
            check_mode(results[mode], mode)
        on_cpu = results.pop("cpu-cpu")["triples_per_second"]
        for mode, result in results.items():
            rate = result["triples_per_second"]
            row(f"Triples a second, `{mode}`", f"{rate:,.0f}", f"{on_cpu:,.0f}", f"{rate / on_cpu:.1f}x")
        model, seconds = gm.kge.load(run), []
        for mode in "cuda-cuda", "cpu-cpu":
            seconds.append(
                statistics.median(check_mode(model.evaluate(mode=mode), mode)["eval_seconds"] for _ in range(3))
            )
        row("Filtered test ranking, s", *seconds, f"{seconds[1] / seconds[0]:.1f}x")

    def _train(self, mode, precision, **settings):
        options = self.options
        settings |= {"fanout": options.fanout, "hidden": options.hidden, "batch_size": options.batch_size}
        settings |= {
            "model": "sage",
            "dropout": 0.5,
            "lr": 1e-3,
            "scaling": "none",
            "mode": mode,
            "precision": precision,
        }
        free_memory()
        return check_mode(gm.train(self.store, self.work / "run", force=True, **settings), mode)

    def _peer_batches(self, mode):
        free_memory()
        return eager_pyg.batches(self.arrays, mode, self.device, self.options.batch_size, self.options.fanout)

    def _peer_ms(self, source, precision, compiled=False):
        return eager_pyg.step_ms(source, self.widths, self.device, precision, self.options.steps, compiled)


def like_fb15k_237(scale):
    """Random triples of its sizes, with a skew of popular entities and relations."""
    random, sizes = np.random.default_rng(0), {name: max(2, int(size * scale)) for name, size in FB15K_237.items()}

    def triples(count):
        limits = [sizes["entities"], sizes["relations"], sizes["entities"]]
        return (random.random((count, 3)) ** 2 * limits).astype(np.int64)

    return gm.from_triples(triples(sizes["train"]), valid=triples(sizes["valid"]), test=triples(sizes["test"]))


def command(*words):
    options = build_parser().parse_args(
        [str(word) for word in words], argparse.Namespace(json=True, threads=None, seed=None)
    )
    return options.run_command(options).fields


def check_mode(result, mode):
    """A run that fell back to another mode must not be reported as this one."""
    return result if result["mode"] == mode else sys.exit(f"{mode} ran as {result['mode']}")


def median_seconds(work):
    """Of three runs, after one."""
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


def header(*names):
    print()
    row(*names)
    print("|---" * len(names) + "|")


def row(*cells):
    print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else cell for cell in cells), "|", flush=True)


def main():
    lines = ["step", "modes", "inference", "kge"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lines", nargs="+", choices=lines, default=lines)
    parser.add_argument("--triples", type=Path, help="a folder of FB15k-237; by default, random triples of its sizes")
    parser.add_argument("--scale", type=float, default=1.0, help="of the generated graphs")
    parser.add_argument("--fanout", type=int, nargs="+", default=[10, 10, 10])
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--epochs", type=int, default=10, help="before the validation accuracy is taken")
    parser.add_argument("--steps", type=int, default=50, help="in each of the peer's rounds")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(options, Path(work))
        for line in options.lines:
            getattr(bench, line)()


if __name__ == "__main__":
    main()
