"""`graphmill stream`: the loop that every rank runs. Each rank has the whole model, and they keep it the same."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import msgspec

from graphmill.runtime.modes import TIMEOUT
from graphmill.runtime.ranks import Ranks, run_job
from graphmill.runtime.signals import StopRequest, deferred_stop
from graphmill.sources.segment_reader import SegmentReader
from graphmill.store.records import Records
from graphmill.stream.config import Config, load_config
from graphmill.stream.executors.base import Context, Slice, Stopped
from graphmill.stream.executors.registry import PipelineStep, build_steps
from graphmill.stream.leader import Command, Leader, leading
from graphmill.stream.ledger import STORE, CheckpointEntry, LogEntry, is_stream, read_ledger
from graphmill.stream.model import ModelState
from graphmill.stream.summary import summarise_stream
from graphmill.support.errors import InputError
from graphmill.support.systems import refuse_on_windows
from graphmill.support.threads import set_threads

log = logging.getLogger("graphmill")


class _Request(msgspec.Struct):
    config: Path
    until: str | None
    seed: int | None
    threads: int | None


def run(
    config: str | Path,
    *,
    until: str | int | None = None,
    seed: int | None = None,
    threads: int | None = None,
    procs: int = 1,
    rank_timeout: float = TIMEOUT,
) -> dict[str, Any]:
    """Learn slices as `graphmill stream` does, and return what its `--json` prints.

    It goes on where the last call on the same folder ended, up to and with the slice `until`. Without one, it ends
    with its table, or follows its folders until SIGTERM. `seed` and `threads` take the place of the config's.
    """
    refuse_on_windows("a stream")
    request = _Request(Path(config), None if until is None else str(until), seed, threads)
    return run_job(_stream, request, procs=procs, timeout=rank_timeout)


def _stream(ranks: Ranks, request: _Request) -> dict[str, Any]:
    with deferred_stop() as stop:
        config = load_config(request.config, request.seed)
        until = _last_slice(config, request.until)
        ranks.require_equal({"the config": repr(config.file.values), "--until": request.until, "--seed": request.seed})
        if threads := request.threads or config.written.train_thread_num:
            set_threads(threads)
        steps = build_steps(config)
        model, history = ModelState(config.limits, config.written.seed), SegmentReader(config.out / STORE)
        if ranks.rank == 0 and not is_stream(config.out):  # What an executor refuses then leaves no folder.
            _start(steps, Context(config, model, history, ranks, stop))
        with leading(config, until, model, history) if ranks.rank == 0 else nullcontext() as leader:
            StreamTrainer(steps, Context(config, model, history, ranks, stop), leader).run()
    return summarise_stream(config.out) if ranks.rank == 0 else {}


class StreamTrainer:
    def __init__(self, steps: list[PipelineStep], context: Context, leader: Leader | None) -> None:
        self._steps, self._context, self._leader = steps, context, leader
        self._ranks, self._model, self._out = context.ranks, context.model, context.config.out

    def run(self) -> None:
        context, leader = self._context, self._leader
        resumes = bool(leader and leader.ledger.versions)
        if leader:
            if resumes:
                self._restore(leader.ledger.checkpoints)
                context.history.show(leader.ledger.store, verify=True)
            leader.recover()
            if resumes:
                _start(self._steps, context)
            leader.begin()
        # On a network's file system, the ledger that another rank reads may be an older one.
        known = leader and (leader.ledger.identity, leader.ledger.checkpoints)
        identity, checkpoints = self._ranks.broadcast_json(known, tuple[str, list[CheckpointEntry]])
        if not leader:
            if not is_stream(self._out) or read_ledger(self._out).identity != identity:
                raise InputError(
                    f"{self._out}: is not rank 0's folder. Put `out` on a file system that all ranks share."
                )
            self._restore(checkpoints)
            _start(self._steps, context)
        while (order := self._next_order(context.stop)).what not in ("finish", "stop"):
            if order.what == "restore":
                if not leader:
                    self._restore(order.checkpoints)
                _start(self._steps, context)
            elif order.what == "learn":
                try:
                    self._learn(order)
                except Stopped:
                    log.info("stopped in the middle of a slice, which the next start takes up")
                    return

    def _next_order(self, stop: StopRequest) -> Command:
        if self._ranks.size > 1:  # It also keeps rank 0 from retiring files that another rank is still reading.
            stop.signal = max(self._ranks.all_gather_json(stop.signal))
        order = self._leader.next_order(stop) if self._leader else None
        return order if order and self._ranks.size == 1 else self._ranks.broadcast_json(order, Command)

    def _restore(self, checkpoints: list[CheckpointEntry]) -> None:
        self._model.restore(self._out, checkpoints, checkpoints[-1].number)

    def _learn(self, order: Command) -> None:
        context, entry = self._context, order.entry
        assert entry and order.store
        context.history.show(order.store)
        own = [segment.records for segment in context.history.segments if segment.file.name == order.segment]
        piece = Slice(entry.label, entry.index, own[0] if own else Records(), order.schema, order.reading)
        for position, step in list(enumerate(self._steps))[order.executors_done :]:
            started = time.perf_counter()
            context.begin(piece, step.position)
            entry.metrics |= _checked(step, step.executor.run(piece, context))
            self._model.check(step.place)
            entry.admitted += context.admitted
            self._ranks.barrier()
            entry.seconds[step.name] = entry.seconds.get(step.name, 0) + time.perf_counter() - started
            if step.publishes and position + 1 < len(self._steps):
                self._commit(entry, position + 1, final=False)
        entry.evicted = self._model.evict(entry.index)
        self._commit(entry, len(self._steps), final=True)

    def _commit(self, entry: LogEntry, executors_done: int, final: bool) -> None:
        if self._leader:
            self._leader.commit(entry, executors_done, final)
        else:
            self._model.take_version(everything=False)  # Or its list of deleted ids would grow without end.
        self._ranks.barrier()


def _start(steps: list[PipelineStep], context: Context) -> None:
    for step in sorted(steps, key=lambda step: step.starts_last):
        step.executor.start(context)
        context.model.check(step.place)


def _last_slice(config: Config, until: str | None) -> int | None:
    if until is None:
        return config.end
    index = config.interval.index(config.interval.required_span(until, "--until").stop - 1)
    return index if config.end is None else min(index, config.end)


def _checked(step: PipelineStep, metrics: Mapping[str, float] | None) -> dict[str, float]:
    try:
        numbers = {
            step.prefix + str(name): float(value) for name, value in (metrics or {}).items() if value is not None
        }
    except (AttributeError, TypeError, ValueError):
        raise InputError(
            f"{step.place}: its `run` returned {metrics!r:.80}. Return numbers by name, or None."
        ) from None
    if wrong := [name for name, value in numbers.items() if not math.isfinite(value)]:
        raise InputError(f"{step.place}: its {wrong[0]} is not a finite number, so nothing of the slice was kept.")
    return numbers
