"""`dglke_train`: the trainer and the loop of `graphmill.kge`, with DGL-KE's schedule, lines and files."""

import time
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np

from graphmill.dglke.data import DataFiles
from graphmill.dglke.evaluation import SplitEvaluator, metric_lines, rank_test
from graphmill.dglke.options import DataOptions, ModelOptions, RankingOptions, TrainingOptions
from graphmill.dglke.saved import SavedModel, names_digest, new_folder, save
from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.scores.registry import built_in
from graphmill.runtime.hardware import HardwareRequest
from graphmill.runtime.loop import Loop, Schedule, StepTotals
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import RunFolder
from graphmill.runtime.signals import StopRequest
from graphmill.runtime.trace import NO_RECORDER
from graphmill.sources.triples import KnowledgeGraph
from graphmill.strategies.kge.placement import place_training
from graphmill.strategies.kge.trainer import KgeTrainer
from graphmill.support.errors import Interrupted
from graphmill.tasks.metrics import RANK_METRICS


class _WithoutCheckpoints(RunFolder):
    """DGL-KE's commands cannot resume, and its folder holds nothing but the last model."""

    def write_checkpoint(self, *_: object, **__: object) -> None:
        pass


class _ReportingTrainer(KgeTrainer):
    """Its validations are only printed: they neither choose the model nor stop the run."""

    if_diverged = "Train again with a lower --lr, or a higher --regularization_coef."

    def __init__(
        self, graph: KnowledgeGraph, embeddings: Embeddings, options: TrainingOptions, say: Callable[[str], None]
    ) -> None:
        super().__init__(graph, embeddings)
        self.options, self.say = options, say
        self.ranker: SplitEvaluator | None = None
        self.validations: list[dict[str, float]] = []
        self._taken, self._since_line, self._line_at = 0, np.zeros(2), time.perf_counter()  # loss, examples

    def steps(self, first: int, last: int, request: StopRequest) -> Generator[StepTotals, None, None]:
        every = self.options.log_interval * self.options.num_proc
        self._taken, self._line_at = first, self._line_at if first else time.perf_counter()
        while self._taken < last:
            for advance in super().steps(self._taken, min(last, (self._taken // every + 1) * every), request):
                self._taken += advance.steps
                self._since_line += advance.loss_sum, advance.examples
                if self._taken % every == 0:
                    self._report_loss()
                yield advance

    def validate(self) -> None:
        step, extra = divmod(self._taken, self.options.num_proc)
        if self.ranker and not extra and step % self.options.eval_interval == 0:
            started = time.perf_counter()
            self.validations.append({"step": step, **self.ranker.figures(self.embeddings)})
            self.say("\n".join(metric_lines(self.validations[-1], "Valid")))
            self.say(f"[proc 0]validation take {time.perf_counter() - started:.3f} seconds:")

    def _report_loss(self) -> None:
        options, (loss, examples), now = self.options, self._since_line.tolist(), time.perf_counter()
        self.say(
            f"[proc 0][Train]({self._taken // options.num_proc}/{options.max_step}) average loss: {loss / examples}"
        )
        self.say(f"[proc 0][Train] {options.log_interval} steps take {now - self._line_at:.3f} seconds")
        self._since_line[:], self._line_at = 0, now


def train(
    where: DataOptions,
    model: ModelOptions,
    options: TrainingOptions,
    ranking: RankingOptions,
    seed: int,
    say: Callable[[str], None],
    hardware_request: HardwareRequest,
) -> dict[str, Any]:
    """`say` gets the lines that DGL-KE prints while it trains."""
    started, settings, data = time.perf_counter(), options.settings(model, seed), DataFiles.find(where)
    for split in ("valid", "test"):
        if getattr(options, split):
            data.require(split)
    if options.whole_batch != options.batch_size:
        say(f"The batch size becomes {options.whole_batch}, a multiple of the negative sample size.")
    with data.opened() as graph:
        say(f"|Train|: {len(graph.train)}")
        if options.test:
            graph.split("test")  # An empty file should show now, not after the training.
        embeddings = Embeddings.create(built_in(settings), graph.entities, graph.relations)
        embeddings.randomize()
        trainer = _ReportingTrainer(graph, embeddings, options, say)
        trainer.ranker = SplitEvaluator(graph, "valid", ranking, seed) if options.valid else None
        trainer.use(place_training(hardware_request, trainer.model, graph, False))
        trainer.compile()
        folder = new_folder(options.save_path, model.model_name, where.dataset)
        saved = SavedModel(folder, where.dataset, model, embeddings, names_digest(graph) if data.is_raw else None)
        try:
            escaped = data.leave_maps(graph, saved.folder)
            say(f"Total initialize time {time.perf_counter() - started:.3f} seconds")
            results = _run(trainer, saved, data, asdict(where) | asdict(ranking) | {"seed": seed})
        except BaseException:
            with suppress(OSError):  # If it is empty, so that the next try gets its number.
                saved.folder.rmdir()
            raise
        tested = rank_test(graph, trainer.embeddings, ranking, seed) if options.test else {}
        return results | {"escaped": escaped} | tested


def _run(trainer: _ReportingTrainer, saved: SavedModel, data: DataFiles, flags: dict[str, Any]) -> dict[str, Any]:
    options = trainer.options
    steps, round_ = options.max_step * options.num_proc, options.eval_interval * options.num_proc
    schedule = Schedule(-(-steps // trainer.steps_per_epoch), steps, 0, round_ if options.valid else steps + 1)
    loop = Loop(trainer, schedule, _WithoutCheckpoints(saved.folder), Ranks(), NO_RECORDER)
    position = loop.position

    def keep() -> None:
        if not options.no_save_emb:
            taken = {"max_step": position.step // options.num_proc, "batch_size": options.whole_batch}
            trainer.to_host()
            trainer.say(f"Save model to {saved.folder}")
            save(saved, flags | asdict(options) | taken, data.map_names)

    try:
        loop.run()
    except Interrupted as stop:
        keep()
        fate = "nothing is saved" if options.no_save_emb else f"the model so far is in {saved.folder}"
        raise Interrupted(f"stopped after step {position.step // options.num_proc:,}; {fate}", stop.signal) from None
    trainer.say(f"proc 0 takes {position.seconds:.3f} seconds\ntraining takes {position.seconds} seconds")
    keep()
    return {
        "model_path": None if options.no_save_emb else str(saved.folder),
        **dict.fromkeys([*RANK_METRICS, "eval_seconds"]),
        "validations": trainer.validations,
        "steps": position.step,
        "train_seconds": position.seconds,
        "triples_per_second": position.all_examples / position.step_seconds,
    }
