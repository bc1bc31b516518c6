"""When the training loop of a Kineto trace waits for its batch: from the loader's events, or else from gaps."""

import re

import numpy as np

from graphmill.profile.readers.timeline import Spans
from graphmill.profile.tables import Ints

GAP = "the gap before a step's first work"

# PyTorch's own names, Lightning's, Megatron's, and those that people give to `record_function`.
_LOADER = re.compile(
    r"enumerate\(Data(Loader|Pipe)\)|data_?loader_next|batch-generator"
    r"|^\W*(data[ _-]?load(er|ing)?|load[ _-]?(data|batch)|(get|next|fetch)[ _-]?batch)\W*$",
    re.IGNORECASE,
)
_FORWARD = re.compile(r"DataParallel\.forward|^FSDP::(root_)?pre_forward|^\W*forward\W*$", re.IGNORECASE)


def is_loader(name: str) -> bool:
    return bool(_LOADER.search(name))


def has_workers(name: str) -> bool:
    return "_MultiProcessingDataLoader" in name


def loader_events(annotations: Spans, steps: Spans) -> Spans:
    """Those on the loop's thread: a loader that works ahead on another holds nothing up."""
    found = annotations.named(is_loader)
    return found.take(np.isin(found.thread, steps.thread)) if len(steps) else found


def gaps(annotations: Spans, steps: Spans, work_start: Ints, work_end: Ints) -> Spans:
    """Around each step's start: from the last work before it to the first after it, both on the host's clock.

    A loader may run operators of its own, to collate or to copy. So where the forward pass is marked, the gap lasts
    until that.
    """
    start, end = np.sort(work_start), np.maximum.accumulate(work_end[np.argsort(work_start, kind="stable")])
    following = np.searchsorted(start, steps.start)
    kept = following < len(start)
    steps, following = steps.take(kept), following[kept]
    first = np.where(following > 0, end[following - 1], steps.start)
    forward = np.append(np.sort(annotations.named(_FORWARD.search).start), np.iinfo(np.int64).max)
    forward = forward[np.searchsorted(forward, steps.start)]
    last = np.where(forward < steps.end, np.maximum(forward, start[following]), start[following])
    return Spans([GAP] * len(steps), np.minimum(first, last), last, steps.thread)
