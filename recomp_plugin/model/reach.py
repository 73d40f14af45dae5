"""Notice that the layers that were found, or chosen, leave next to nothing to save."""

from __future__ import annotations

from recomp_plugin.planning.foreign import always_kept
from recomp_plugin.planning.planner import Prediction
from recomp_plugin.sizes import MIB, format_bytes

_LEAST_SAVING = 0.1
# A tensor after the last layer that is this much of the peak is taken for logits.
_LOGITS_SHARE = 0.125


def little_to_save(prediction: Prediction) -> str:
    """What to tell the user if so, and otherwise an empty string."""
    planner, plain = prediction.planner, prediction.plain
    peak, saved = int(plain.activations.max()), plain.at(planner.trace.backward_start)
    enough = (1 - _LEAST_SAVING) * peak
    # In a step this small, workspaces and weights' gradients set the peak, whatever the layers are.
    if saved < max(MIB, peak / 2) or prediction.bare_peak < enough:
        return ""
    lowest = planner.learning(prediction.costs, prediction.limits)
    # No choice of layers helps with what cannot be replayed, and the plan says why that is kept.
    kept = prediction.costs.sizes[list(always_kept(lowest))].sum()
    if lowest.bare_peak - kept < enough:
        return ""
    trace, back = planner.trace, planner.trace.backward_start
    late = [i for i, each in enumerate(trace.buffers) if trace.last_layer_end < each.born < back]
    if prediction.costs.sizes[late].max(initial=0) > _LOGITS_SHARE * peak:
        return ""
    if 2 * lowest.kept_bytes > saved:
        cause = (
            "Most of what backward needs lies outside the layers, or is their inputs. If the model "
            "has other blocks, or larger ones, name them with layers=..."
        )
    else:
        cause = (
            "Backward rebuilds a layer at a time, and one layer holds nearly all of it. If that "
            "layer has blocks inside, name them with layers=..."
        )
    return (
        f'Even policy="full" saves next to nothing here: activations peak at '
        f"{format_bytes(lowest.bare_peak)}, against {format_bytes(peak)} in plain training. {cause}"
    )
