"""From folders to the files of a report."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from graphmill.pages.blocks import COLOURS, Html, is_page, page
from graphmill.report import events
from graphmill.report.experiment import ExampleGroup, Experiment, ReportOptions
from graphmill.report.groups import bucket_name
from graphmill.report.runs import read_run
from graphmill.report.sections import curves, errors, maps, overview, searches, slices, verdicts
from graphmill.report.sections.common import keys_for
from graphmill.report.streams import read_stream
from graphmill.runtime.run_folder import REPORT, RunFolder
from graphmill.stream.ledger import is_stream
from graphmill.support.errors import InputError
from graphmill.support.files import not_ours, write_atomically, write_failed

log = logging.getLogger("graphmill")

_SECTIONS = {
    "Is it good?": verdicts.verdicts,
    "What was tried": searches.tried,
    "What matters": searches.what_matters,
    "Columns left out": searches.left_out,
    "Ranking, calibration and threshold": searches.curves,
    "Results": overview.results,
    "Learning curves": curves.learning,
    "By slice": slices.by_slice,
    "Throughput and time": curves.speed,
    "Errors": errors.errors,
    "Embedding map": maps.maps,
    "Settings": overview.settings,
}


def write_report(
    paths: Sequence[Path], out: Path | None, options: ReportOptions, *, tensorboard: Path | None, force: bool
) -> dict[str, Any]:
    """Returns what `--json` prints. A file that already holds the same is no obstacle."""
    named = _name(paths)
    out = out or (paths[0] if len(named) == 1 else Path())
    if out.is_dir():  # The name is then graphmill's choice, so --force does not speak of another's file.
        out /= REPORT
        if out.exists() and not is_page(out):
            raise not_ours(out)
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(
            f"{out}: a report is a web page. Give --out a name that ends in .html, or a folder that exists."
        )
    if tensorboard and find_spec("tensorboard") is None:
        raise InputError(
            "--tensorboard needs the package tensorboard. Install graphmill with that extra: in its folder, "
            "pip install '.[tensorboard]'"
        )
    if out.exists() and not (force or options.quick):  # Said now, since running a model may take minutes.
        log.info(f"{out}: is already there, and only --force replaces it with one that differs")
    experiments = [(read_stream if is_stream(path) else read_run)(name, path, options) for name, path in named.items()]
    files = {out: render(experiments).encode(errors="replace")}
    if tensorboard:
        files |= {
            tensorboard / experiment.name / events.FILE: events.event_log(experiment) for experiment in experiments
        }
    _write(files, force)
    if warning := verdicts.different_sets(experiments):
        log.warning(" ".join(warning))
    return {"out": str(out), "tensorboard": tensorboard and str(tensorboard), "runs": [*map(_fields, experiments)]}


def render(experiments: Sequence[Experiment]) -> Html:
    shown = dict(zip(keys_for(experiment.name for experiment in experiments).values(), experiments, strict=True))
    title = f"Report on {experiments[0].name}" if len(experiments) == 1 else f"{len(experiments)} runs side by side"
    return page(title, "", {name: section(shown) for name, section in _SECTIONS.items()})


def _name(paths: Sequence[Path]) -> dict[str, Path]:
    """Each different folder, by the end of its path that tells it from the others."""
    for path in paths:
        if not (is_stream(path) or RunFolder(path).exists()):
            cause = "is neither a run nor a stream's folder" if path.exists() else "does not exist"
            raise InputError(f"{path}: {cause}. Give the --out of `graphmill train`, or a stream's `out`.")
    places = {path.resolve(): path for path in paths}
    if len(places) > COLOURS:
        raise InputError(f"{len(places):,} runs are over the limit of {COLOURS} on a page. Compare fewer at a time.")
    for length in range(1, max(len(place.parts) for place in places) + 1):
        names = ["/".join(place.parts[1:][-length:]) for place in places]
        if len(set(names)) == len(places):
            break
    return dict(zip(names, places.values(), strict=True))


def _write(files: dict[Path, bytes], force: bool) -> None:
    changed = {path: content for path, content in files.items() if not path.is_file() or path.read_bytes() != content}
    for path in changed:
        if path.exists() and not force:
            raise InputError(f"{path}: is already there, and differs. Add --force to replace it, or write elsewhere.")
    for path, content in changed.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise write_failed(path, error) from error
        write_atomically(path, content)


def _fields(experiment: Experiment) -> dict[str, Any]:
    fields = {
        "name": experiment.name,
        "path": str(experiment.path),
        "seconds": experiment.stages,
        "notes": experiment.notes,
        "verdict": experiment.outcome and " ".join(verdicts.judge(experiment.outcome)[1:]),
    }
    if not (found := experiment.errors):
        return fields | {"errors": None}
    by = {
        name: [
            {
                "group": bucket_name(one.name) if isinstance(one.name, int) else one.name,
                "examples": one.examples,
                **one.metrics,
            }
            for one in (sorted(groups, key=_first_metric) if name in ("class", "relation") else groups)
        ]
        for name, groups in found.by.items()
    }
    confusions = [one._asdict() for one in found.confusions]
    return fields | {"errors": {"split": found.split, "examples": found.examples, "by": by, "confusions": confusions}}


def _first_metric(group: ExampleGroup) -> float:
    return next(iter(group.metrics.values())) or 0.0
