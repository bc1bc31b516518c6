"""Whether a model may be published."""

from collections.abc import Mapping
from statistics import fmean

from graphmill.stream.config import Gate
from graphmill.stream.ledger import GateState

_LOWER_IS_BETTER = ("loss", "mr")


def objection(gate: Gate | None, state: GateState, metrics: Mapping[str, float], final: bool) -> str | None:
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
        state.recent = state.recent if reason else [*state.recent, value][-gate.window :]
    return reason


def _shortfall(gate: Gate, state: GateState, value: float) -> str | None:
    lower = gate.better == "lower" if gate.better else gate.metric.rpartition("_")[2] in _LOWER_IS_BETTER
    sign = -1 if lower else 1
    if gate.limit is not None and sign * value < sign * gate.limit:
        return f"{gate.metric} is {value:.4g}, past the limit of {gate.limit:g}"
    if gate.max_drop is not None and state.recent:
        usual = fmean(state.recent)
        if sign * (usual - value) > gate.max_drop * abs(usual):
            return f"{gate.metric} is {value:.4g}, over {gate.max_drop:.0%} worse than the recent {usual:.4g}"
    return None
