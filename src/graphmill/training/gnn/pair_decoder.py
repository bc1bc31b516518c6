"""Fitting `--decoder pair`, on training links that the encoder has not seen.

On those that it has, the dot product is far better than it will be on new ones, and would be trusted too much.
"""

from dataclasses import replace

import msgspec
import numpy as np
import torch

from graphmill.inference.base import InferenceOptions
from graphmill.ingest.edges import EDGE_SPLIT
from graphmill.ingest.splits import SPLITS
from graphmill.models.gnn.encoder_model import EncoderModel
from graphmill.models.gnn.pair_head import PairSignals
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.reranking import RETRIEVED
from graphmill.ranking.sharded import sweep_together
from graphmill.runtime.optimizer import Adam
from graphmill.settings.gnn import GnnSettings
from graphmill.sources.base import GraphSource
from graphmill.sources.edge_lists import TRAIN, kept_edges, without_copies
from graphmill.sources.sharding import total
from graphmill.store import Graph
from graphmill.support.errors import InputError
from graphmill.tasks.examples.link_splits import hold_out
from graphmill.tasks.examples.links import LinkExamples
from graphmill.tasks.links import NEVER, link_loss

_SHARE, _MOST_LINKS = 0.1, 8192  # of the training links
_UNIFORM = 28  # negatives for each, beside those that are retrieved
_BATCH, _EPOCHS, _LEAST_STEPS, _LR, _WEIGHT_DECAY = 128, 5, 100, 0.02, 1e-3


def for_encoder(links: LinkExamples, settings: GnnSettings) -> LinkExamples:
    """The training links, of which some are held out as "valid" in the manner of the split."""
    train, count = links.train, links.train.total()
    share = min(_SHARE, _MOST_LINKS / max(1, count))
    held = hold_out(train, links.manner, share, settings.seed + 1, either_way=links.one_type)
    if links.manner == "last":
        held &= train.hashes(settings.seed, either_way=False) <= 2**32 * share * count / max(
            1, total(train.ranks, held.sum())
        )
    if not 0 < total(train.ranks, held.sum()) < count:
        raise InputError(
            f"{links.whole.name}: has too few training links, or too few different times, to hold some out for "
            "--decoder pair. Leave that out."
        )
    edges = kept_edges(links.edges, links.trains)
    codes = np.where(held, SPLITS.index("valid"), TRAIN).astype(np.int8)
    edge_sets = {name: links.graph.edge_sets[name] for name in without_copies(links.whole, links.name).edge_sets}
    edge_sets[links.name] = replace(edges, columns=edges.columns | {EDGE_SPLIT: codes}, held_out={})
    known = Graph(links.whole.node_sets, edge_sets, links.whole.path)
    return LinkExamples.split(known, links.name, msgspec.structs.replace(settings, split="given"))


def fit_pair_head(model: EncoderModel, links: LinkExamples, source: GraphSource, options: InferenceOptions) -> None:
    """`links` are those `for_encoder`, and `source` has their graph. Every rank does the same."""
    head, settings = model.module.pair, model.settings
    assert head is not None
    random, keys = np.random.default_rng([settings.seed, 4]), np.unique(links.held_out["valid"].gathered().keys())
    chosen = np.sort(random.choice(keys, min(len(keys), _MOST_LINKS), replace=False))
    sources, targets, among = chosen >> 32, chosen & 0xFFFFFFFF, links.targets_for("valid")
    retriever = model.retriever(model.engine(source, options).tables(), links.graph)
    own = np.searchsorted(keys, [sources << 32, (sources + 1) << 32])
    answers = CandidateLists(own[0], own[1], keys & 0xFFFFFFFF)
    left_out = links.left_out(sources, known=not settings.repeats)
    retrieved = sweep_together(retriever, sources, source.ranks, k=RETRIEVED, exclude=left_out, among=among)[0].numbers
    negatives = np.hstack([retrieved, random.choice(among, (len(sources), _UNIFORM))])
    real = (negatives >= 0) & ~answers.contain(negatives) & ~left_out.contain(negatives)
    candidates = np.column_stack([targets, negatives.clip(0)])
    signals = PairSignals(retriever, links.graph, links.name)(sources.repeat(candidates.shape[1]), candidates.ravel())
    head.start(signals)
    signals = signals.reshape(*candidates.shape, -1)
    # In the softmax, a uniform negative stands for its share of all that was not retrieved.
    offsets = np.zeros(negatives.shape, np.float32)
    offsets[:, -_UNIFORM:] = np.log(len(among) / _UNIFORM)
    offsets[:, -_UNIFORM:][(negatives[:, -_UNIFORM:, None] == retrieved[:, None]).any(2)] = NEVER

    optimizer, steps = (
        Adam(head.requires_grad_(), _LR, _WEIGHT_DECAY),
        max(_LEAST_STEPS, _EPOCHS * len(sources) // _BATCH),
    )
    for step in range(steps):
        rows = random.integers(len(sources), size=_BATCH)
        logits = head(signals[rows].reshape(-1, signals.shape[2])).view(_BATCH, -1)
        positive, negative = logits[:, 0], torch.where(torch.from_numpy(real[rows]), logits[:, 1:], NEVER)
        ranking = torch.logaddexp(positive, (negative + torch.from_numpy(offsets[rows])).logsumexp(1)) - positive
        loss = ranking.sum() + link_loss(positive, negative[:, -_UNIFORM:], torch.zeros(()), "logistic")
        (loss / _BATCH).backward()
        optimizer.lr = _LR * (1 - step / steps)
        optimizer.step()
    head.requires_grad_(False)
