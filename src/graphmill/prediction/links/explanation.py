"""Which signals move a recommender's scores, overall or for one source."""

import re
from typing import Any

import numpy as np
import pyarrow as pa

from graphmill.features.planning import sample_of
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.paths.products import Csr
from graphmill.models.recommender import RANKER
from graphmill.prediction.effects import largest, mean_effects, own_effects
from graphmill.prediction.links.predictor import Choice, LinkPredictor
from graphmill.prediction.links.reasons import relation_to_target
from graphmill.retrieval.plan import Path
from graphmill.support.errors import InputError

_SOURCES, _UNIT = 50, "a target's score, against the source's other candidates"
_COMPARED = 20  # candidates


class _Effects:
    """For the `k` best of each source. Only differences within a list rank it, so each is from its list's mean."""

    def __init__(self, predictor: LinkPredictor, sources: Array, k: int, target: int | None = None) -> None:
        """A lone source's `target` takes the place of its best."""
        signals, model = predictor.signals(sources, Choice()), predictor.counts.model
        lists = model.rank(signals, None).best
        step = np.maximum(1, lists.sizes // _COMPARED)[lists.rows()]
        pairs = lists.where((lists.places() < k) | (lists.places() % step == 0))
        if target is not None:
            targets = np.append(target, pairs.columns[pairs.columns != target])
            pairs = Csr.of(np.array([len(targets)]), targets, np.zeros(len(targets)))
        self.signals, self.best = signals, pairs.head(k)
        self.names, values, start = model.features(signals, pairs)
        effects = model.trees.contributions(values)[:, 0] if model.trees else np.zeros(values.shape)
        effects[:, self.names.index("fused")] += start
        if own := model.correction:
            terms = own.inputs(values, model.boosted(values, start)) * own.weights
            effects = effects * (1 + own.weights[-1] / own.spreads[-1]) + terms[:, :-1]
        blend, scores = model.spec.blend, model.member_scores(signals, pairs)
        effects = np.column_stack([blend[RANKER] * effects, *(blend[name] * scores[name] for name in model.networks)])
        means = np.column_stack([pairs.sums(one) for one in effects.T]) / np.maximum(pairs.sizes, 1)[:, None]
        best = pairs.places() < k
        self.names += list(model.networks)
        self.values = np.column_stack([values, *(scores[name] for name in model.networks)])[best]
        self.effects = model.spec.calibration[0] * (effects - means[pairs.rows()])[best]

    def of_groups(self) -> dict[str, Array]:
        groups = np.array([_group(name) for name in self.names])
        return {str(name): self.effects[:, groups == name].sum(1) for name in np.unique(groups)}


def _group(signal: str) -> str:
    """A path's or a table's signals belong together, however they weigh the history."""
    return signal if re.search(" of the (source|target)$", signal) else re.split(r" \(|[,:]", signal)[0]


def explain_overall(predictor: LinkPredictor, top: int) -> dict[str, Any]:
    linked = np.flatnonzero(predictor.counts.index.csr(predictor.plan.history.key).sizes)
    found = _Effects(predictor, linked[sample_of(len(linked), _SOURCES)], 10)
    sizes = np.abs(found.effects).sum(0) / max(1, len(found.effects))
    features = [
        {"feature": name, "column": _group(name), "effect": float(size), "direction": ""}
        for name, size in zip(found.names, sizes, strict=True)
    ]
    return {
        "effect_on": _UNIT,
        "examples": len(found.effects),
        "columns": mean_effects(found.of_groups(), top) if len(found.effects) else [],
        "features": largest(features, top),
        "left_out": predictor.search.left_out,
    }


def explain_one(predictor: LinkPredictor, source: Array, top: int, target: int | None = None) -> dict[str, Any]:
    """The signals of a `target`, by default its best, and its `top` best with their reasons. `source` is one number."""
    listed = pa.concat_tables(predictor.top_tables(predictor.sources.ids.take(source), source, Choice(top))).to_pylist()
    if not listed and target is None:
        raise InputError(f"{predictor.sources.ids[source[0]]}: is linked to every target already. Explain another id.")
    (answer,) = listed[:1] if target is None else predictor.pair_table(source, np.array([target]), 1).to_pylist()
    found = _Effects(predictor, source, 1, target)
    features = [
        {"feature": name, "value": None if np.isnan(value) else float(f"{value:.6g}"), "effect": float(effect)}
        for values, effects in zip(found.values, found.effects, strict=True)
        for name, value, effect in zip(found.names, values, effects, strict=True)
    ]
    return {key: value for key, value in answer.items() if key != "rank"} | {
        "time": None,
        "effect_on": _UNIT,
        "columns": own_effects(found.of_groups(), top) if features else [],
        "features": largest(features, top),
        "rows": [],
        "through": _through(predictor, found)[:top],
        "recommendations": [{key: value for key, value in line.items() if key != "id"} for line in listed],
    }


def _through(predictor: LinkPredictor, found: _Effects) -> list[dict[str, Any]]:
    """The source's neighbours that lead to the target: of each path, the one that counts most."""
    lines: dict[tuple[str, int], dict[str, Any]] = {}
    weights, retrievers = predictor.counts.model.spec.retrievers, found.signals.retrievers()
    for retriever in (retrievers[name] for name in sorted(retrievers, key=lambda name: -weights.get(name, 0))):
        if isinstance(path := retriever.source, Path) and path.step != "itself" and path.first.way != "column":
            middles, kind = found.signals.through(retriever, found.best), path.first.end
            for node in middles[middles >= 0].tolist():
                own = predictor.index(kind).ids[node : node + 1]
                name = predictor.names.of(own, kind)[0].as_py() if predictor.names else None
                line = {"table": kind, "id": own[0].as_py(), "name": name, "relation": relation_to_target(path)}
                lines.setdefault((kind, node), line | {"edge_type": path.first.name})
    return [*lines.values()]
