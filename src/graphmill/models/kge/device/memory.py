"""Whether a model can use the GPU, and how much of its memory each mode would take. It imports no torch."""

from graphmill.models.kge.embeddings import table_shapes
from graphmill.models.kge.scores.base import ENTITIES, ScoreFunction
from graphmill.models.kge.scores.registry import BUILT_IN
from graphmill.runtime.hardware import MemoryEstimate, MemoryEstimates
from graphmill.runtime.modes import COPYING, PINNED, RESIDENT
from graphmill.sources.triples import KnowledgeGraph

RANKING_FLOATS = 1 << 26  # of scores, and of rows, at one time


def step_bytes(model: ScoreFunction, entities: int) -> int:
    settings = model.settings
    chunks = -(-settings.batch_size // settings.chunk_size)
    candidates = entities if settings.negatives == "all" else settings.negatives + 2 * settings.chunk_size
    rows = (2 * settings.batch_size + chunks * candidates) * settings.dim
    rows += (chunks if model.one_relation else settings.batch_size) * sum(model.widths().values())
    return 4 * 6 * (rows + settings.batch_size * candidates)


def estimates(
    model: ScoreFunction, graph: KnowledgeGraph, step: int = 0, obstacle: str | None = None
) -> MemoryEstimates:
    if graph.ranks.size > 1:
        obstacle = "several ranks divide the tables, which is the CPU's work"
    elif type(model) not in BUILT_IN.values():
        obstacle = "a score function of your own runs on the CPU"
    elif graph.entities >= 2**31:
        obstacle = "the GPU numbers up to 2^31 entities"
    if obstacle:
        return dict.fromkeys([RESIDENT, PINNED, COPYING], obstacle)
    shapes = table_shapes(model, graph.entities, graph.relations)
    held = sum(4 * count * (width + 2) for count, width in shapes.values()) + 4 * 4 * RANKING_FLOATS
    apart = held - 4 * graph.entities * shapes[ENTITIES][1]
    return {
        RESIDENT: MemoryEstimate(held, step),
        PINNED: MemoryEstimate(apart, step),
        COPYING: "the GPU reads a table's rows itself",
    }
