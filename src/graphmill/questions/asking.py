"""From a command's flags to a question, its examples, and the earlier labels that they may read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from graphmill.features.tables import Tables
from graphmill.features.tracking import future_columns
from graphmill.ingest.options import Options
from graphmill.ingest.splits import SPLITS, scramble, split_in_order
from graphmill.kernels.cpu.jit import Array
from graphmill.questions.base import Aggregate, Labelled, Question, log, split_by_time
from graphmill.questions.files import read_examples
from graphmill.questions.staleness import data_end
from graphmill.settings.auto import NEVER, QuestionFlags
from graphmill.sources.durations import format_duration, format_time, parse_duration
from graphmill.sources.examples import ExampleRows, KnownLabels, Subject
from graphmill.sources.ids import id_hashes, subject_ids
from graphmill.support.errors import InputError, spelled, suggest


def entity_table(tables: Tables, named: str | None) -> str:
    kinds = list(tables.graph.node_sets)
    found = [kind for kind in kinds if kind == named] or [
        one for one in kinds if one.casefold() == (named or one).casefold()
    ]
    if named is None and len(found) > 1:
        raise InputError(
            f"{tables.graph.name}: has the tables {', '.join(kinds)}. Name the one to predict for with --for."
        )
    if len(found) != 1:
        raise InputError(f"--for {named}: is no table of {tables.graph.name}. {suggest(str(named), kinds)}")
    return found[0]


def ask(tables: Tables, flags: QuestionFlags, seed: int, most: int) -> tuple[Question, Labelled]:
    """`most` limits the examples that are made."""
    flags.check()
    window = None if flags.window is None else parse_duration(flags.window, "--window", tables.dated)
    if window == 0:
        raise InputError(f"--window {flags.window}: is empty. Give a length of time, such as 30d.")
    if flags.target is not None:
        assert window
        question, made = _about_the_future(tables, flags, window, most)
    elif flags.examples is not None:
        question, made = _from_file(tables, flags, window, seed)
    else:
        question, made = _of_store(tables, flags, seed)
    question.dated, question.seed = tables.dated, seed
    if flags.label_delay is not None:
        never = str(flags.label_delay).strip().lower() == NEVER
        if not (never or question.timed):
            raise InputError("--label-delay: the examples have no times of their own. Give `never`, or leave it out.")
        delay = None if never else parse_duration(flags.label_delay, "--label-delay", tables.dated)
        question.label_delay = delay if delay is None else delay + (window or 0)
    return question, made


def _about_the_future(tables: Tables, flags: QuestionFlags, window: float, most: int) -> tuple[Question, Labelled]:
    from graphmill.questions.future import FutureLabels, path_to

    subject = Subject("node", entity_table(tables, flags.table))
    active = None if flags.active is None else parse_duration(flags.active, "--active", tables.dated)
    path = path_to(tables, subject.name, str(flags.over))
    maker = FutureLabels(tables, subject, Aggregate(str(flags.target), path, window, active or None)).with_dates()
    own = maker.aggregate
    question = Question(subject, "target", timed=True, aggregate=own, label_delay=window)
    question.split_fractions = flags.split_fractions or question.split_fractions
    made = maker.examples(maker.aggregate.dates_in(-np.inf, own.anchor), most, question.split_fractions)
    if flags.label_kind == "numbers":
        made = made.with_classes([], f"--target {own.sql[:200]!r}")
    elif flags.label_kind and not made.classes:
        made = made.with_classes(
            [int(one) if one % 1 == 0 else one for one in np.unique(made.outputs()).tolist()], None
        )
    log.info(
        f"an example is one of the {subject.name} at a date, and its label is {own.sql} over its {path[-1].table} "
        f"in the next {format_duration(window, tables.dated)}; the dates are "
        f"{format_duration(own.step, tables.dated)} apart, and the last window ends with the data, at "
        f"{format_time(own.anchor + window, tables.dated)}"
    )
    return question, made


def _from_file(tables: Tables, flags: QuestionFlags, window: float | None, seed: int) -> tuple[Question, Labelled]:
    subject, path = Subject("node", entity_table(tables, flags.table)), Path(str(flags.examples))
    options = Options(label_kind=flags.label_kind, encoding=flags.encoding, time_format=flags.time_format)
    file = read_examples(path, tables.graph, subject.name, options)
    made, question = file.labelled(path), Question(subject, "examples", timed=file.examples.times is not None)
    question.split_fractions = fractions = flags.split_fractions or question.split_fractions
    times = made.examples.times
    if times is not None and tables.span is None:
        raise InputError(
            f"{path}: has times, and {tables.graph.name} has none. Import it with them, or remove the column."
        )
    _refuse_repeats(tables, subject, made.examples, path)
    if times is None:
        if tables.span:
            log.info(f"{path}: has no column `time`, so its labels hold after all the data")
        draws = scramble(id_hashes(tables.graph, subject, made.examples.rows), seed)
        return question, made if file.split is not None else replace(made, split=split_in_order(draws, fractions))
    # If the newest label is that old when the data ends, it takes that long for one to be known.
    delay = window or data_end(tables, subject.name) - float(times.max())
    question.label_delay = delay if delay > 0 else None
    if file.split is None:
        if not window and (window := _likely_overlap(made.examples, delay)):
            log.info(
                f"{path}: its labels may look {format_duration(window, tables.dated)} ahead, so examples that close "
                "to the next split are dropped. Say how far they do with --window"
            )
        made = replace(made, split=split_by_time(times, window or 0, fractions))
    return question, made


def _likely_overlap(examples: ExampleRows, delay: float) -> float:
    """The labels' window at most, if an entity's examples are closer than that. Trees would learn their shared part."""
    assert examples.times is not None
    order = np.lexsort((examples.times, examples.rows))
    steps = np.diff(examples.times[order])[np.diff(examples.rows[order]) == 0]
    window = min(delay, float(np.ptp(examples.times)) / 4)
    return window if len(steps) > len(order) / 10 and window > 1.5 * np.median(steps) else 0.0


def _refuse_repeats(tables: Tables, subject: Subject, examples: ExampleRows, path: Path) -> None:
    times = np.zeros(len(examples)) if examples.times is None else examples.times
    order = np.lexsort((times, examples.rows))
    if len(again := order[1:][(np.diff(examples.rows[order]) == 0) & (np.diff(times[order]) == 0)]):
        name = spelled(str(subject_ids(tables.graph, subject, examples.rows[again[:1]])[0])[:80])
        when = "" if examples.times is None else f" at {format_time(times[again[0]], tables.dated)}"
        raise InputError(f"{path}: has the id {name}{when} twice, and {len(again):,} repeats in all. Keep one of each.")


def _of_store(tables: Tables, flags: QuestionFlags, seed: int) -> tuple[Question, Labelled]:
    from graphmill.questions.own_labels import at_own_times, own_labelled, own_question, own_rows

    given = {"as_of": flags.as_of, "task": flags.task, "split": flags.split, "split_fractions": flags.split_fractions}
    question, graph = own_question(tables.graph, flags.table, given), tables.graph
    if question.subject.kind == "node" and (flags.split or flags.split_fractions):
        raise InputError("--split, --split-fractions: the nodes were split by import. Give it the flag instead.")
    question.seed = seed
    if (made := own_labelled(graph, question)) is None or not len(made):
        raise InputError(f"{graph.name}: every label of {question.subject.name} is blank. Import it again with some.")
    if flags.task == "regression" or flags.label_kind == "numbers":
        made = made.with_classes([], graph.name)
    if question.timed and made.examples.times is not None and made.arrived is None:
        last, times = float(made.examples.times.max()), at_own_times(graph, question, own_rows(graph, question)).times
        assert times is not None and tables.span
        if len(waiting := np.minimum(times[times > last], max(tables.span[1], last)) - last) and np.median(waiting) > 0:
            question.label_batches = last, float(min(2 * np.median(waiting), waiting.max()))
        elif not question.subject.strict:
            question.label_delay = max(0.0, data_end(tables, question.subject.name) - last)
    return question, made


def check_splits(made: Labelled, where: object) -> None:
    for name, members in made.splits.items():
        if not len(members) and name != SPLITS[2]:
            raise InputError(
                f"{where}: no example is in the {name} split, and models are chosen by their validation. Give examples "
                "for both: with more dates, a shorter --window, or other splits."
            )


def as_known(question: Question, made: Labelled) -> KnownLabels | None:
    """Each example's label, and when it was known."""
    if question.label_delay is None:
        return None
    if not question.timed or made.examples.times is None:
        return KnownLabels(made.examples.rows, made.outputs())
    times = made.examples.times + question.label_delay
    if question.label_batches:
        last, period = question.label_batches
        times = np.where(times <= last, np.maximum(times, last - (last - times) // period * period), times)
    if made.arrived is not None:
        times = np.maximum(times, made.arrived)
    if not question.subject.strict:  # An example sees its own time, and never its own label.
        times = np.maximum(times, np.nextafter(made.examples.times, np.inf))
    return KnownLabels(made.examples.rows, made.outputs(), times)


def own_past(
    tables: Tables, question: Question, classes: Sequence[object], examples: ExampleRows, together: bool = False
) -> KnownLabels | None:
    """Of a question about the future: what its aggregate was for these entities at earlier dates."""
    from graphmill.questions.future import FutureLabels

    assert question.aggregate and examples.times is not None
    if question.label_delay is None:
        return None
    maker = FutureLabels(tables, question.subject, question.aggregate)
    dates = maker.aggregate.dates_in(-np.inf, float(examples.times.max(initial=question.aggregate.anchor)))
    made = maker.labels(np.unique(examples.rows), dates, active=False, together=together)
    return as_known(question, made.with_classes(classes, None))


def readable(made: Labelled, question: Question) -> Array:
    """The examples whose labels a finished model reads. No test label, unless time keeps it from those before it."""
    times, splits = made.examples.times, made.splits
    if question.timed and made.arrived is not None:  # A stream has no test, but for what is yet to come.
        return np.arange(len(made))
    if question.timed and times is not None:
        ordered = [times[members] for members in splits.values() if len(members)]
        if all(first.max() <= second.min() for first, second in pairwise(ordered)):
            return np.arange(len(made))
    return np.flatnonzero((made.split == 0) | (made.split == 1))


def describe_examples(made: Labelled, question: Question) -> str:
    parts = []
    for name, members in made.splits.items():
        parts.append(f"{len(members):,} {name}")
        if question.timed and made.examples.times is not None and len(members):
            first, last = (format_time(pick(made.examples.times[members]), question.dated) for pick in (np.min, np.max))
            parts[-1] += f" ({first}{f' to {last}' * (last != first)})"
    return ", ".join(parts)


def columns_to_leave_out(
    tables: Tables, question: Question, train: ExampleRows, keep: Sequence[str]
) -> dict[str, dict[str, str]]:
    """Those that tell the future, which are named. `keep` has TABLE.COLUMN for any that the user vouches for."""
    known = [f"{name}.{column}" for name, table in tables.items() for column in table.columns]
    if wrong := [name for name in keep if name not in known]:
        raise InputError(f"--keep-column {wrong[0]}: is no TABLE.COLUMN of the store. {suggest(wrong[0], known)}")
    left_out: dict[str, dict[str, str]] = {}
    for table, reasons in future_columns(tables, question.subject, train).items():
        for column, why in reasons.items():
            if f"{table}.{column}" not in keep:
                log.warning(f"{table}.{column} is left out: it {why}, so it would tell the future (see --keep-column)")
                left_out.setdefault(table, {})[column] = why
    return left_out
