"""The module of an `EncoderModel`: an input for each type of node, graph layers, and a head."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from graphmill.kernels.cpu.jit import Array
from graphmill.layers.self_attention import SequenceEncoder
from graphmill.models.gnn.building import build_encoder, check_weight_count, seeded
from graphmill.models.gnn.columns import ColumnEncoder
from graphmill.models.gnn.edge_pooling import EdgePooling
from graphmill.models.gnn.heads import EdgeHead, LinkHead, NodeHead
from graphmill.models.gnn.inputs import Borrowed, NodeInput
from graphmill.models.gnn.known_labels import label_columns
from graphmill.models.gnn.pair_head import PairHead
from graphmill.models.spec import ModelSpec
from graphmill.runtime.run_folder import RunFolder, RunRecord
from graphmill.sampling import Block, Rows
from graphmill.sampling.tracing import untraced
from graphmill.settings.gnn import RECOMMENDERS, GnnSettings
from graphmill.support.errors import InputError


class Network(nn.Module):
    body: nn.Module | None
    run: tuple[RunFolder, RunRecord] | None = None  # where `load_model` found it

    def __init__(self, spec: ModelSpec, settings: GnnSettings, held: Mapping[str, int] | None = None) -> None:
        """On a partition, `held` is this rank's number of nodes of each type."""
        super().__init__()
        width, recommends = settings.hidden, settings.model in RECOMMENDERS
        has_layers = not recommends and settings.model != "node2vec"
        self.node_types, dim = list(spec.nodes), settings.embedding_dim if has_layers else width
        widest = max(dim, *(kind.features for kind in spec.nodes.values()))
        check_weight_count(settings, widest, width + spec.outputs, len(spec.edges))
        with seeded(settings):
            self.pooling = pooling = EdgePooling(spec.pooled, settings.is_strict)
            self.inputs = nn.ModuleList()
            for name, kind in spec.nodes.items():
                more = pooling.width(name) + label_columns(spec, name)
                encoder = ColumnEncoder(name, kind, settings, more) if kind.columns else None
                own = dim if kind.rows and not encoder else width
                self.inputs.append(
                    NodeInput(kind, own, held[name] if held else None, more, encoder, projects=recommends)
                )
            widths = {name: one.width for name, one in self.named_inputs()}
            self.body, self.is_typed = build_encoder(settings, spec.edges, widths) if has_layers else (None, True)
            if settings.model == "sasrec":
                self.body = SequenceEncoder(width, settings.layers, settings.fanout[0], settings.dropout)
            self.head: NodeHead | EdgeHead | LinkHead
            if spec.head == "node":
                self.head = NodeHead(width, spec.outputs, settings.dropout, settings.encode_columns)
            elif spec.head == "edge":
                self.head = EdgeHead(width, spec.edge_features, spec.outputs, settings.dropout, settings.encode_columns)
            else:
                self.head = LinkHead(width, spec.directed and settings.model != "sasrec")
            self.pair = PairHead() if settings.decoder == "pair" else None

    def named_inputs(self) -> Iterator[tuple[str, NodeInput]]:
        return zip(self.node_types, self.inputs, strict=True)  # type: ignore[arg-type]

    @untraced
    def forward(self, blocks: Sequence[Block], features: dict[str, Rows]) -> dict[str, Tensor]:
        """The embeddings of the last block's output nodes, by type."""
        if self.pooling.kinds:
            raise InputError("this model reads the features of edges. Use gm.predict.")
        if any(one.encoder for _, one in self.named_inputs()):
            raise InputError("this model reads more of the graph than its features. Use gm.infer or gm.predict.")
        if self.body is None or isinstance(self.body, SequenceEncoder):
            raise InputError("this model reads no blocks. Use gm.infer or gm.predict.")
        x = self.input_rows(blocks[0], features, {}, {})
        return dict(self.body(blocks, x)) if self.is_typed else {kind: self.body(blocks, x[kind]) for kind in x}

    def input_rows(
        self, block: Block, features: Mapping[str, Rows], pooled: Mapping[str, Array], borrowed: Mapping[str, Borrowed]
    ) -> dict[str, Any]:
        """What the first layer reads. `borrowed` has what came from other ranks, besides the features."""
        return {
            name: one(block.hop.numberings[name], features.get(name), pooled.get(name), borrowed.get(name))
            for name, one in self.named_inputs()
        }
