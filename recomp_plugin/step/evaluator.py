"""Attach to a model for its evaluation alone, as when a host tests it after training.

Invariant: nothing is planned, refused or taken over, and forwards with gradients run as they are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from torch import nn
from torch.optim import Optimizer

from recomp_plugin._torch.autograd import current_pass
from recomp_plugin._torch.compiler import compiled_among
from recomp_plugin.budget.guard import Guard
from recomp_plugin.config import Options
from recomp_plugin.errors import ConfigError
from recomp_plugin.model.layers import entry_points
from recomp_plugin.model.models import layers_of
from recomp_plugin.model.wrapper import Wrapper, owners_within
from recomp_plugin.parallel.notices import Notices
from recomp_plugin.parallel.parallelism import Parallelism
from recomp_plugin.planning.cache import PlanCache
from recomp_plugin.step.evaluation import Evaluation, widest_outside
from recomp_plugin.tape.known_kernels import KnownKernels
from recomp_plugin.tiles.need import Need


class Evaluator:
    compiler = None

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        optimizers: Callable[[], Sequence[Optimizer]],
        outermost: nn.Module,
    ) -> None:
        parallel = self._parallel = Parallelism(outermost, options)
        try:
            layers = parallel.fit_layers(model, layers_of(model, options.selectors))
            plans = PlanCache(options, 1)
            self._guard = Guard(model, options, optimizers, parallel, plans, Notices())
        except BaseException:
            parallel.close()
            raise
        tiles = Need(model, layers, options, KnownKernels(options.vouched))
        self.evaluation = Evaluation(self._guard, options, widest_outside(model, layers), tiles)
        self._wrappers = [
            *(Wrapper(module, name, True, self) for name, module in layers),
            *(Wrapper(module, name, False, self) for name, module in entry_points(model, layers)),
        ]

    def run(self, wrapper: Wrapper, args: Any, kwargs: Any) -> Any:
        self.evaluation.make_way()
        return wrapper.original(*args, **kwargs)

    def run_without_gradients(self, wrapper: Wrapper, args: Any, kwargs: Any) -> Any:
        if current_pass() != -1:
            return wrapper.original(*args, **kwargs)
        return self.evaluation.run(wrapper, False, *args, **kwargs)

    def remove(self) -> None:
        while self._wrappers:
            self._wrappers.pop().remove()
        self.evaluation.make_way()
        self._parallel.close()
        self._guard.close("An evaluation")


def evaluator_for(
    model: nn.Module,
    options: Options,
    optimizers: Callable[[], Sequence[Optimizer]],
    outermost: nn.Module,
) -> Evaluator | None:
    """None where the model is attached already, or is best evaluated as it is."""
    is_compiled = bool(compiled_among([model, *outermost.modules()]))
    if options.rules.recomputes and not (is_compiled or owners_within(model)):
        # What cannot be trained with the plugin can still be evaluated without it.
        with suppress(ConfigError):
            return Evaluator(model, options, optimizers, outermost)
    return None
