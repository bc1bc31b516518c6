"""Whether a model may be published, and what becomes of a slice whose model may not.

Such a slice is undone. But where one after another fails, it may be the model that is behind: a young one, or one whose
data has changed for good. Then the trainer learns them, unpublished. Each new slice is first tried without them, and
they are published only if the gate cannot be passed in any other way.
"""

from collections.abc import Mapping
from statistics import fmean

from graphmill.stream.config import GateConfig
from graphmill.stream.ledger import GateState

_LOWER_IS_BETTER = ("loss", "mr", "rmse", "mae", "unknown")
_UNDONE_IN_A_ROW = 2


def objection(gate: GateConfig | None, state: GateState, metrics: Mapping[str, float], final: bool) -> str | None:
    """Why the model is held back, if it is. At a slice's end, `final`, the verdict is noted in `state`."""
    if gate is None:
        return None
    value = metrics.get(gate.metric)
    if value is None:  # Without evidence the last verdict stands.
        return None if final and not state.held else f"there is no {gate.metric} to judge it by"
    reason = _shortfall(gate, state, value)
    if reason and gate.max_held is not None and state.held >= gate.max_held:
        reason = None
        if final:  # The data has changed for good, and this is its new level.
            state.recent = []
    if final:
        state.held = state.held + 1 if reason else 0
        if not (reason or _shortfall(gate, state, value)):
            state.recent = [*state.recent, value][-gate.window :]
    return reason


def passes(gate: GateConfig | None, state: GateState, metrics: Mapping[str, float]) -> bool:
    """On its merits, or because the gate has held back as many slices as it may."""
    if gate and not state.recent and gate.metric in metrics:  # A young model needs all that it has learned.
        return not _shortfall(gate, state, metrics[gate.metric])
    return not objection(gate, state, metrics, final=False)


def objection_to_refit(gate: GateConfig, old: Mapping[str, float], new: Mapping[str, float]) -> str | None:
    """Both models have been scored on the same slice. One that is no worse than the old one always passes."""
    metric = next((name for name in new if name in old and f"_{gate.metric}".endswith(f"_{name}")), None)
    if metric is None or _sign(gate) * (new[metric] - old[metric]) >= 0:
        return None
    return _shortfall(gate, GateState([old[metric]]), new[metric])


def model_is_behind(state: GateState) -> bool:
    return state.held > _UNDONE_IN_A_ROW or not state.recent


def _sign(gate: GateConfig) -> int:
    lower = gate.better == "lower" if gate.better else gate.metric.rpartition("_")[2] in _LOWER_IS_BETTER
    return -1 if lower else 1


def _shortfall(gate: GateConfig, state: GateState, value: float) -> str | None:
    sign = _sign(gate)
    if gate.limit is not None and sign * value < sign * gate.limit:
        return f"{gate.metric} is {value:.4g}, past the limit of {gate.limit:g}"
    if gate.max_drop is not None and state.recent:
        usual = fmean(state.recent)
        if sign * (usual - value) > gate.max_drop * abs(usual):
            return f"{gate.metric} is {value:.4g}, over {gate.max_drop:.0%} worse than the recent {usual:.4g}"
    return None
