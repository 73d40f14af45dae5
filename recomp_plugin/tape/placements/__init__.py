"""The placements between keeping a value and recomputing it."""

from __future__ import annotations

from recomp_plugin.planning.placement import Placement
from recomp_plugin.tape.placements.base import StoredForm
from recomp_plugin.tape.placements.packed import PackedMask

# The planner is offered the first of these that suits a value.
STORED_FORMS: dict[Placement, StoredForm] = {
    PackedMask.placement: PackedMask(),
}
