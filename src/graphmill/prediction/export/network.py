"""A network that graphmill has exported, in plain PyTorch. This file needs torch and safetensors, and nothing else.

    from network import load, load_inputs

    model, inputs = load("FOLDER"), load_inputs("FOLDER")
    outputs, embeddings = model(**inputs), model.embed(**inputs)

The layers have the names, arguments and parameters of PyG's, and `load("FOLDER", pyg=True)` uses those instead.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn


def load(folder: str | Path = Path(__file__).parent, pyg: bool = False) -> Network:
    """In evaluation mode. It has no dropout."""
    config = json.loads(Path(folder, "export.json").read_text("utf-8"))["network"]
    model = Network(config, pyg)
    model.load_state_dict(load_file(Path(folder, "weights.safetensors")))
    return model.eval()


def load_inputs(folder: str | Path = Path(__file__).parent) -> dict[str, Any]:
    """The graph as the network reads it, by the names of its arguments. Rows are in the order of the embeddings."""
    config = json.loads(Path(folder, "export.json").read_text("utf-8"))["network"]
    saved, x = load_file(Path(folder, "inputs.safetensors")), {}
    for at, (kind, own) in enumerate(config["inputs"].items()):
        if (rows := saved.get(f"x.{at}")) is None:
            rows = torch.zeros(own["rows"], own["width"])
            rows[tuple(saved[f"x.{at}.indices"])] = saved[f"x.{at}.values"]
        x[kind] = rows

    def by_type(values: dict[str, Tensor]) -> Any:
        return values if config["typed"] else next(iter(values.values()), None)

    def of_edges(name: str) -> Any:
        layers = [
            by_type(
                {
                    kind: saved[key]
                    for at, kind in enumerate(config["edge_types"])
                    if (key := f"{name}.{layer}.{at}") in saved
                }
            )
            for layer in range(len(config["layers"]) if config["sampled"] else 1)
        ]
        return layers if config["sampled"] else layers[0]

    inputs = {"x": by_type(x), "edge_index": of_edges("edge_index"), "edge_weight": of_edges("edge_weight")}
    return inputs | {name: saved[name] for name in ("batch", "context") if name in saved}


class Network(nn.Module):
    """`x` is [nodes, features]; `edge_index` is [2, edges] of sources and targets; `edge_weight` is [edges] or None.

    On a typed graph each is a dict by type. The last two may be lists, with the edges that each layer has sampled.
    """

    def __init__(self, config: dict[str, Any], pyg: bool = False) -> None:
        super().__init__()
        self.config, self.kinds, head = config, list(config["inputs"]), config["head"]
        self.scalers = nn.ModuleList(Scaler(one["width"], one["scaling"]) for one in config["inputs"].values())
        self.layers = nn.ModuleList(
            (TypedLayer if config["typed"] else Layer)(config, one, pyg) for one in config["layers"]
        )
        self.head = HEADS[head["kind"]](**head["args"]) if head else None
        self.input = nn.Linear(*config["input"]) if config["input"] else nn.Identity()

    def forward(self, x: Any, edge_index: Any = None, edge_weight: Any = None, **more: Any) -> Any:
        """Logits, or in a regression `(number - centre) / spread`, for each node of the labelled type.

        For edges and links, give `pairs` as [2, pairs], and for edges with features `edge_attr`. Without `pairs`,
        they give the embeddings. For whole graphs, give `batch` and `context`.
        """
        h = self._through(self.layers, x, edge_index, edge_weight)
        if self.head is None or (isinstance(self.head, EdgeHead | LinkHead) and "pairs" not in more):
            return h
        return self.head(*(h[kind] if self.config["typed"] else h for kind in self.config["head"]["types"]), **more)

    def embed(self, x: Any, edge_index: Any = None, edge_weight: Any = None, **more: Any) -> Any:
        layers = self.layers if self.head or len(self.layers) == 1 else self.layers[:-1]
        h = self._through(layers, x, edge_index, edge_weight)
        return self.head.embed(h, **more) if isinstance(self.head, GraphHead) else h

    def _through(self, layers: Any, x: Any, edge_index: Any, edge_weight: Any) -> Any:
        if self.config["typed"]:
            h = {kind: scaler(x[kind]) for kind, scaler in zip(self.kinds, self.scalers, strict=True)}
        else:
            h = self.input(self.scalers[0](x))
        for at, layer in enumerate(layers):
            h = layer(h, *(one[at] if isinstance(one, list) else one for one in (edge_index, edge_weight)))
        return h


class Scaler(nn.Module):
    centre: Tensor
    spread: Tensor
    limits: Tensor

    def __init__(self, width: int, scaling: str) -> None:
        super().__init__()
        self.scaling = scaling
        for name, shape in {"centre": (width,), "spread": (width,), "limits": (2, width)}.items():
            self.register_buffer(name, torch.zeros(shape) if scaling == "standard" else None)

    def forward(self, x: Tensor) -> Tensor:
        if self.scaling == "standard":
            return ((x - self.centre) / self.spread).clamp(self.limits[0], self.limits[1])
        return x / x.abs().sum(1, keepdim=True).clamp(min=1e-30) if self.scaling == "rows" else x


class Layer(nn.Module):
    """relu(norm(conv(x))) + x, as far as it has each."""

    def __init__(self, _: dict[str, Any], own: dict[str, Any], pyg: bool) -> None:
        super().__init__()
        self.own, self.conv, self.norm = (
            own,
            make_conv(own["conv"], own["args"], pyg),
            make_norm(own["norm"], own["width"]),
        )

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None) -> Tensor:
        if self.own["add_self_loops"]:  # Unlike PyG's own, they come beside any loops that the graph has.
            edge_index = torch.cat([edge_index, torch.arange(len(x), device=x.device).repeat(2, 1)], 1)
            edge_weight = None if edge_weight is None else torch.cat([edge_weight, x.new_ones(len(x))])
        z = self.conv(x, edge_index) if edge_weight is None else self.conv(x, edge_index, edge_weight=edge_weight)
        z = self.norm(z).relu() if self.own["relu"] else self.norm(z)
        return torch.add(z, x) if self.own["residual"] else torch.as_tensor(z)


class TypedLayer(nn.Module):
    """A node's own rows through `roots`, plus a conv for each type of edge into it."""

    def __init__(self, config: dict[str, Any], own: dict[str, Any], pyg: bool) -> None:
        super().__init__()
        self.own, self.edge_types, widths = own, config["edge_types"], own["in_widths"]
        self.roots = nn.ModuleList(nn.Linear(width, own["width"]) for width in widths.values())
        self.norms = nn.ModuleList(make_norm(own["norm"], own["width"]) for _ in widths)
        self.convs = nn.ModuleList(
            make_conv(own["conv"], own["args"] | {"in_channels": widths[source]}, pyg)
            for source, _ in self.edge_types.values()
        )

    def forward(self, x: dict[str, Tensor], edge_index: Any, edge_weight: Any) -> dict[str, Tensor]:
        out = {}
        for kind, root, norm in zip(self.own["in_widths"], self.roots, self.norms, strict=True):
            z = own = F.linear(x[kind], root.get_parameter("weight"))
            into = [
                (name, ends[0], conv)
                for (name, ends), conv in zip(self.edge_types.items(), self.convs, strict=True)
                if ends[1] == kind
            ]
            for name, source, conv in into:
                weights = {"edge_weight": edge_weight[name]} if name in (edge_weight or {}) else {}
                z = z + conv((x[source], own), edge_index[name], **weights) / (len(into) if self.own["mean"] else 1)
            z = norm(z + root.get_parameter("bias"))
            z = z.relu() if self.own["relu"] else z
            out[kind] = z + x[kind] if self.own["residual"] else z
        return out


def make_norm(kind: str | None, width: int) -> nn.Module:
    return nn.LayerNorm(width) if kind == "layer" else nn.BatchNorm1d(width) if kind == "batch" else nn.Identity()


def make_conv(name: str, args: dict[str, Any], pyg: bool) -> nn.Module:
    args, kind = dict(args), CONVS[name]
    weighted = args.pop("weighted", False)
    if pyg:
        import torch_geometric

        if not hasattr(torch_geometric.nn, name) or weighted:
            raise ValueError(
                f"PyG has no layer like this {name}{' with edge weights' * weighted}. Load it without pyg."
            )
        kind = getattr(torch_geometric.nn, name)
    if name == "GINConv":
        inputs, hidden, outputs = args.pop("widths")
        args["nn"] = nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))
    conv: nn.Module = kind(**args)
    return conv


def reduce(messages: Tensor, targets: Tensor, count: int, how: str = "sum") -> Tensor:
    """A row for each of `count` targets. One without messages gets zeros."""
    empty = messages.new_zeros(count, *messages.shape[1:])
    if how == "sum":
        return empty.index_add(0, targets, messages)
    index = targets.view(-1, *[1] * (messages.ndim - 1)).expand_as(messages)
    return empty.scatter_reduce(0, index, messages, {"max": "amax"}.get(how, how), include_self=False)


def weighted_sum(x: Tensor, edge_index: Tensor, weights: Tensor | None, count: int) -> Tensor:
    return reduce(x[edge_index[0]] if weights is None else x[edge_index[0]] * weights[:, None], edge_index[1], count)


def attend(scores: Tensor, values: Tensor, targets: Tensor, count: int) -> Tensor:
    """`scores` are [edges, heads], and `values` [edges, heads, width]."""
    powers = (scores - reduce(scores.detach(), targets, count, "max")[targets]).exp()
    return reduce(values * (powers / reduce(powers, targets, count)[targets])[:, :, None], targets, count)


class SAGEConv(nn.Module):
    def __init__(
        self, in_channels: int, out_channels: int, aggr: str, root_weight: bool = True, bias: bool = True
    ) -> None:
        super().__init__()
        self.aggr, self.lin_l = aggr, nn.Linear(in_channels, out_channels, bias)
        self.lin_r = nn.Linear(in_channels, out_channels, False) if root_weight else None

    def forward(self, x: Any, edge_index: Tensor, edge_weight: Tensor | None = None) -> Any:
        sources, own = x if isinstance(x, tuple) else (x, x)
        if edge_weight is None:
            pooled = reduce(sources[edge_index[0]], edge_index[1], len(own), self.aggr)
        else:
            totals = reduce(edge_weight, edge_index[1], len(own))[edge_index[1]].clamp(min=1e-37)
            pooled = weighted_sum(sources, edge_index, edge_weight / (totals if self.aggr == "mean" else 1), len(own))
        return self.lin_l(pooled) + (self.lin_r(own) if self.lin_r else 0)


class GCNConv(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, normalize: bool, add_self_loops: bool = False) -> None:
        super().__init__()
        self.normalize, self.lin = normalize, nn.Linear(in_channels, out_channels, False)
        self.bias = nn.Parameter(torch.zeros(out_channels))

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        weights = x.new_ones(edge_index.shape[1]) if edge_weight is None else edge_weight
        if self.normalize:
            weights = weights * reduce(weights, edge_index[1], len(x)).rsqrt()[edge_index].prod(0)
        return weighted_sum(self.lin(x), edge_index, weights, len(x)) + self.bias


class GINConv(nn.Module):
    eps: Tensor

    def __init__(self, nn: nn.Module) -> None:
        super().__init__()
        self.nn = nn
        self.register_buffer("eps", torch.zeros(1))

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Any:
        return self.nn((1 + self.eps) * x + weighted_sum(x, edge_index, edge_weight, len(x)))


class _Attention(nn.Module):
    def __init__(
        self, out_channels: int, heads: int, concat: bool, negative_slope: float, add_self_loops: bool
    ) -> None:
        super().__init__()
        self.shape, self.concat, self.slope, self.loops = (heads, out_channels), concat, negative_slope, add_self_loops
        self.bias = nn.Parameter(torch.zeros(out_channels * (heads if concat else 1)))

    def ends(self, edge_index: Tensor, count: int) -> tuple[Tensor, ...]:
        if self.loops:
            own = torch.arange(count, device=edge_index.device).repeat(2, 1)
            edge_index = torch.cat([edge_index[:, edge_index[0] != edge_index[1]], own], 1)
        return edge_index.unbind()

    def joined(self, heads: Tensor) -> Tensor:
        return (heads.flatten(1) if self.concat else heads.mean(1)) + self.bias


class GATConv(_Attention):
    def __init__(self, in_channels: int, out_channels: int, heads: int, **options: Any) -> None:
        super().__init__(out_channels, heads, **options)
        self.lin = nn.Linear(in_channels, heads * out_channels, False)
        self.att_src, self.att_dst = (nn.Parameter(torch.zeros(1, heads, out_channels)) for _ in range(2))

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        h, (sources, targets) = self.lin(x).unflatten(1, self.shape), self.ends(edge_index, len(x))
        scores = (h * self.att_src).sum(2)[sources] + (h * self.att_dst).sum(2)[targets]
        return self.joined(attend(F.leaky_relu(scores, self.slope), h[sources], targets, len(x)))


class GATv2Conv(_Attention):
    def __init__(self, in_channels: int, out_channels: int, heads: int, **options: Any) -> None:
        super().__init__(out_channels, heads, **options)
        self.lin_l, self.lin_r = (nn.Linear(in_channels, heads * out_channels) for _ in range(2))
        self.att = nn.Parameter(torch.zeros(1, heads, out_channels))

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        sources, targets = self.ends(edge_index, len(x))
        values, own = self.lin_l(x).unflatten(1, self.shape)[sources], self.lin_r(x).unflatten(1, self.shape)[targets]
        return self.joined(attend((F.leaky_relu(values + own, self.slope) * self.att).sum(2), values, targets, len(x)))


class RelationAttention(nn.Module):
    """Of one type of edge. Its targets' rows have been through their type's own weight."""

    def __init__(self, in_channels: int, out_channels: int, heads: int, v2: bool) -> None:
        super().__init__()
        self.lin, self.v2 = nn.Linear(in_channels, heads * out_channels, False), v2
        self.att = nn.Parameter(torch.zeros(2 - v2, heads, out_channels))

    def forward(self, x: tuple[Tensor, Tensor], edge_index: Tensor) -> Tensor:
        values, own = (
            rows.unflatten(1, self.att.shape[1:])[end]
            for rows, end in zip((self.lin(x[0]), x[1]), edge_index, strict=True)
        )
        if self.v2:
            scores = (F.leaky_relu(values + own, 0.2) * self.att[0]).sum(2)
        else:
            scores = F.leaky_relu((values * self.att[0] + own * self.att[1]).sum(2), 0.2)
        return attend(scores, values, edge_index[1], len(x[1])).flatten(1)


class MeanConv(nn.Module):
    """A layer of gcn_ns, gcn_cv or graphsage_cv. The last has a `root_weight`, and `more` after it."""

    def __init__(
        self, widths: list[int], root_weight: bool, self_loop: bool, without_own: bool, skip: bool, last: bool
    ) -> None:
        super().__init__()
        self.self_loop, self.without_own, self.skip = self_loop, without_own, skip
        self.lin_l, self.lin_r = (
            nn.Linear(widths[0], widths[1]),
            nn.Linear(widths[0], widths[1], False) if root_weight else None,
        )
        more = [nn.LayerNorm(widths[1]), nn.ReLU(), nn.Linear(widths[1], widths[2]), nn.LayerNorm(widths[2]), nn.ReLU()]
        self.more = nn.Sequential(*more[: (3 if last else 5) * root_weight])

    def forward(self, x: Tensor, edge_index: Tensor) -> Any:
        counted = (edge_index[0] != edge_index[1]).to(x) if self.without_own else None
        sums = weighted_sum(x, edge_index, counted, len(x)) + x * (self.self_loop and not self.without_own)
        counts = torch.bincount(edge_index[1], minlength=len(x)) + self.self_loop
        z = self.more(self.lin_l(sums / counts.clamp(min=1)[:, None]) + (self.lin_r(x) if self.lin_r else 0))
        return torch.cat([z, z.relu()], 1) if self.skip else z


class NodeHead(nn.Module):
    def __init__(self, width: int, outputs: int, norm: bool) -> None:
        super().__init__()
        self.norm, self.out = nn.LayerNorm(width) if norm else nn.ReLU(), nn.Linear(width, outputs)

    def forward(self, h: Tensor) -> Any:
        return self.out(self.norm(h))


class EdgeHead(nn.Module):
    def __init__(self, width: int, outputs: int, features: int, norm: bool) -> None:
        super().__init__()
        self.norm, self.ends, self.out = (
            make_norm("layer" if norm else None, width),
            nn.Linear(3 * width, width),
            nn.Linear(width, outputs),
        )
        self.own = nn.Linear(features, width) if features else None

    def forward(self, sources: Tensor, targets: Tensor, pairs: Tensor, edge_attr: Tensor | None = None) -> Any:
        u, v = self.norm(sources[pairs[0]]), self.norm(targets[pairs[1]])
        return self.out((self.ends(torch.cat([u, v, u * v], 1)) + (self.own(edge_attr) if self.own else 0)).relu())


class LinkHead(nn.Module):
    def __init__(self, width: int, directed: bool) -> None:
        super().__init__()
        self.bias, self.turn = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.eye(width)) if directed else None

    def forward(self, sources: Tensor, targets: Tensor, pairs: Tensor) -> Tensor:
        queries = sources[pairs[0]] if self.turn is None else sources[pairs[0]] @ self.turn
        return (queries * targets[pairs[1]]).sum(1) + self.bias


class GraphHead(nn.Module):
    """`batch` has each node's graph, and `context` a row for each graph."""

    usual_size: Tensor

    def __init__(self, width: int, outputs: int, context: int) -> None:
        super().__init__()
        self.hidden, self.out = nn.Linear(3 * width + context, width), nn.Linear(width, outputs)
        self.register_buffer("usual_size", torch.ones(1))

    def embed(self, h: Tensor, batch: Tensor, context: Tensor) -> Any:
        mean, largest, total = (reduce(h, batch, len(context), how) for how in ("mean", "max", "sum"))
        return self.hidden(torch.cat([mean, largest, total / self.usual_size, context], 1)).relu()

    def forward(self, h: Tensor, batch: Tensor, context: Tensor) -> Any:
        return self.out(self.embed(h, batch, context))


CONVS: dict[str, Any] = {
    kind.__name__: kind for kind in (SAGEConv, GCNConv, GINConv, GATConv, GATv2Conv, RelationAttention, MeanConv)
}
HEADS: dict[str, Any] = {"node": NodeHead, "edge": EdgeHead, "link": LinkHead, "graph": GraphHead}
