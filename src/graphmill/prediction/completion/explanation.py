"""`graphmill explain` for a search on triples: the paths that support an answer, and overall the best rules."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.rules import evidence
from graphmill.kernels.cpu.rules.adjacency import Queries
from graphmill.kernels.cpu.rules.paths import GRADES
from graphmill.models.completion.rules import confidences
from graphmill.prediction.completion.predictor import Choice, CompletionPredictor
from graphmill.prediction.kge.predictor import BLANK, PARTS
from graphmill.prediction.names import DisplayNames
from graphmill.sources.durations import format_time
from graphmill.support.errors import InputError
from graphmill.tasks.triple_evaluation import by_relation
from graphmill.tasks.triples import unseen_sample
from graphmill.training.completion.splits import filtered_ranks

_TRIPLES = 2000  # of the held-out split, that stand for all
_ROLES_TRIED = 8
_BETWEEN = "A", "B"


class Explainer:
    def __init__(self, predictor: CompletionPredictor, names: DisplayNames | None, top: int) -> None:
        self.predictor, self.names, self.top = predictor, names, top

    def overall(self) -> dict[str, Any]:
        """How well each of the commonest relations is predicted, and the rules that are most often right."""
        model, kept = self.predictor.model, self.predictor.search.kept
        graph = model.for_evaluation()
        split = next((name for name in ("test", "valid") if name in graph.held_out), "train")
        triples, _ = unseen_sample(graph, split, _TRIPLES, 0)
        relations = by_relation(graph, triples, filtered_ranks(model.evaluated, kept, graph, triples))
        return {"split": split, "examples": len(triples), "relations": relations[: self.top], "rules": self.rules()}

    def rules(self) -> list[dict[str, Any]]:
        """Those for tails that are both sure and well supported."""
        rules = self.predictor.model.evaluated.rules
        heads, sure = np.arange(len(rules.starts) - 1).repeat(np.diff(rules.starts)), confidences(rules)
        best = np.argsort(-(sure**2) * rules.counts[:, GRADES, 1] ** 0.5 * (heads % 2 == 0), kind="stable")[: self.top]
        return [
            {"rule": self._path_rule(heads[at], rules.bodies[at]), "confidence": float(sure[at])}
            | {"support": int(rules.counts[at, GRADES, 1])}
            for at in best.tolist()
        ]

    def of_entity(self, entity: int, time: float) -> dict[str, Any]:
        """Its likeliest new triple."""
        predictor, name = self.predictor, self._id(0, entity)
        _, _, triples, others, _, _ = predictor.likeliest(np.array([entity]), time, Choice(1), _ROLES_TRIED)
        if not len(triples):
            raise InputError(f"the entity {str(name)[:80]!r} has no triple to go by, or lacks none. Try another.")
        found = self._of_answer(triples[0], triples[0, 0] != entity, time)
        return {"id": name, **found, "prediction": self._id(0, others[0])}

    def of_triple(self, triple: Array, time: float) -> dict[str, Any]:
        """A part that is `BLANK` gets its best answer."""
        predictor, asked = self.predictor, (triple[None], np.array([time]), Choice(1))
        if not (triple == BLANK).any():
            return self._of_answer(triple, False, time)
        best = (predictor.best_relations if triple[1] == BLANK else predictor.best_entities)(*asked).best
        if not best.numbers.size or (answer := best.numbers[0, 0]) < 0:
            raise InputError("the query has no new answer of a type that fits. Give all three parts of a triple.")
        found = self._of_answer(np.where(triple == BLANK, answer, triple), triple[0] == BLANK, time)
        return found | {"prediction": self._id(int(np.argmin(triple)), answer)}

    def _of_answer(self, triple: Array, asks_head: bool, time: float) -> dict[str, Any]:
        """A known triple is hidden, so that its paths are those that would have predicted it."""
        predictor, end = self.predictor, 0 if asks_head else 2
        queries, answer = predictor.queries(np.where(np.arange(3) == end, BLANK, triple)[None], time), int(triple[end])
        known = predictor.completer.facts.answers(queries).ids
        if answer in known and not predictor.search.timed:
            queries = queries._replace(hidden=np.array([answer]))
        found: dict[str, Any] = {"triple": self._fact(*triple.tolist()), "known": bool(answer in known)}

        def read(_: int, row: Array) -> None:
            found.update(score=float(row[answer]), rank=1 + int(np.count_nonzero(row > row[answer])))

        predictor.each_row(queries, read)
        when = {"time": format_time(time, predictor.search.dated)} if np.isfinite(time) else {}
        return found | when | {"paths": self._paths(queries, answer)}

    def _paths(self, queries: Queries, answer: int) -> list[dict[str, Any]]:
        """Those of path rules come first, unless a rule with a constant is clearly surer."""
        anchor, head = int(queries.anchors[0]), int(queries.relations[0])
        completer = self.predictor.model.with_rules(head >> 1)
        traced, lines = completer.trace(queries, answer), []
        merit = traced[:, 1] * np.where(traced[:, 0] >= 0, 1.5, 1)
        for rule, confidence, *notes in traced[np.argsort(-merit, kind="stable")[: self.top]].tolist():
            first, second, count = map(int, notes)
            if rule >= 0:
                body = completer.rules.bodies[int(rule)]
                ends = [anchor, *(first, second)[: np.count_nonzero(body >= 0) - 1], answer]
                steps = list(zip(ends, body.tolist(), ends[1:], strict=False))
                line = {
                    "rule": self._path_rule(head, body),
                    "support": int(completer.rules.counts[int(rule), GRADES, 1]),
                }
            else:
                holder, constant = (anchor, answer) if rule == evidence.BY_ANCHOR else (answer, anchor)
                side, steps = head ^ (rule == evidence.BY_ANSWER), [(holder, first, second)]
                atoms = self._atom(side, "X", self._text(0, constant)), self._atom(first, "X", self._text(0, second))
                line, count = {"rule": " <- ".join(atoms), "support": count}, 1
            facts = [self._step(*step, queries.before[0]) for step in (steps[::-1] if head % 2 else steps)]
            lines.append(line | {"confidence": confidence, "instances": count, "path": facts})
        return lines

    def _step(self, entity: int, relation: int, neighbor: int, before: float) -> dict[str, Any]:
        """With the latest time at which it held."""
        fact = self._fact(*(entity, relation >> 1, neighbor)[:: -1 if relation % 2 else 1])
        if not (facts := self.predictor.completer.facts).timed:
            return fact
        edges = facts.edges_of(entity, relation, before)
        times = facts.adjacency.times[edges][facts.adjacency.neighbors[edges] == neighbor]
        return fact | {"time": format_time(times[-1], self.predictor.search.dated), "times": len(times)}

    def _fact(self, *numbers: int) -> dict[str, Any]:
        fact = {part: self._id(at, number) for at, (part, number) in enumerate(zip(PARTS, numbers, strict=True))}
        return fact | ({f"{part}_name": self.names.of([fact[part]])[0].as_py() for part in PARTS} if self.names else {})

    def _path_rule(self, head: int, body: Array) -> str:
        """From the triple's head X to its tail Y, whichever is asked for."""
        hops = [hop ^ head % 2 for hop in body[body >= 0].tolist()[:: -1 if head % 2 else 1]]
        ends = ["X", *_BETWEEN[: len(hops) - 1], "Y"]
        return f"{self._atom(head & ~1, 'X', 'Y')} <- {', '.join(map(self._atom, hops, ends, ends[1:]))}"

    def _atom(self, relation: int, start: str, end: str) -> str:
        return f"{self._text(1, relation >> 1)}({', '.join((start, end)[:: -1 if relation % 2 else 1])})"

    def _id(self, part: int, number: int) -> Any:
        return self.predictor.part_names[part].take(np.array([number]))[0].as_py()

    def _text(self, part: int, number: int) -> str:
        own = self._id(part, number)
        return str((self.names and self.names.of([own])[0].as_py()) or own)
