"""An executor of one's own: a count of each item's events that fades, published with the model."""

import numpy as np

import graphmill as gm


@gm.stream.register("popularity")
class Popularity(gm.stream.Executor):
    def __init__(self, half_life=24):
        self.half_life = half_life

    def start(self, context):
        context.model.table("popularity", width=2, scale=0)  # the count, and the slice in which it was last true

    def run(self, slice, context):
        items, counts = np.unique(slice.edges["target"].to_numpy(), return_counts=True)
        context.admit("popularity", items, counts)
        table, now = context.model.tables["popularity"], slice.index
        slots = table.find(items)
        slots, counts = slots[slots >= 0], counts[slots >= 0]
        before, then = table.gather(slots).T
        faded = before * 0.5 ** ((now - then) / self.half_life)
        table.write(slots, np.column_stack([faded + counts, np.full(len(slots), now)]))
        return {"items": len(items)}
