"""Whether a model can use the GPU, and how much of its memory each mode would take. It imports no torch."""

from graphmill.models.kge.embeddings import table_shapes
from graphmill.models.kge.scores.base import ENTITIES, ScoreFunction
from graphmill.models.kge.scores.registry import BUILT_IN
from graphmill.runtime.hardware import NO_ROOM_TO_PIN, MemoryEstimate, MemoryEstimates, is_worthwhile
from graphmill.runtime.modes import COPYING, PINNED, RESIDENT
from graphmill.sources.triples import KnowledgeGraph
from graphmill.support.memory import machine_memory

RANKING_FLOATS = 1 << 26  # of scores, and of rows, at one time


def step_bytes(model: ScoreFunction, entities: int) -> int:
    """Twice over, since the graph of one step and that of several each have their own."""
    settings, candidates = model.settings, _candidates(model, entities)
    chunks = -(-settings.batch_size // settings.chunk_size)
    rows = (2 * settings.batch_size + chunks * candidates) * settings.dim
    rows += (chunks if model.one_relation else settings.batch_size) * sum(model.widths().values())
    return 2 * 4 * 6 * (rows + settings.batch_size * candidates)


def training_work(model: ScoreFunction, graph: KnowledgeGraph) -> float:
    """In multiplications. Reading and updating an example's rows takes as long as some hundred candidates."""
    settings, examples = model.settings, 2 * graph.graph.num_edges * model.settings.epochs
    if settings.max_steps:
        asked = settings.max_steps * settings.batch_size
        examples = min(examples, asked) if settings.epochs_given else asked
    return 3.0 * examples * settings.dim * (_candidates(model, graph.entities) + 100)


def ranking_work(model: ScoreFunction, graph: KnowledgeGraph) -> float:
    return 2.0 * max(map(len, graph.held_out.values()), default=0) * graph.entities * model.dim


def _candidates(model: ScoreFunction, entities: int) -> int:
    settings = model.settings
    return entities if settings.negatives == "all" else settings.negatives + 2 * settings.chunk_size


def estimates(
    model: ScoreFunction, graph: KnowledgeGraph, work: float, step: int = 0, obstacle: str | None = None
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
    can_pin = not step or held - apart < machine_memory() // 2  # Ranking copies the rows instead.
    return {
        RESIDENT: MemoryEstimate(held, step, is_worthwhile(work)),
        PINNED: MemoryEstimate(apart, step, is_worthwhile(work)) if can_pin else NO_ROOM_TO_PIN,
        COPYING: "the GPU reads a table's rows itself",
    }
