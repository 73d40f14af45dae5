"""What is measured: each case is a workload at one size, with its peers and plugin settings."""

from dataclasses import dataclass

from benchmarks.gpu_models import GPU_MODELS
from benchmarks.peers import EAGER
from benchmarks.workloads import MAIN, size_of


@dataclass(frozen=True)
class Case:
    """One table of the report. The plugin always runs at its defaults and at each peer's peak."""

    name: str
    suite: str
    workload: str
    peers: tuple[str, ...]
    layers: int | None = None
    sequence: int | None = None
    batch: int | None = None
    # Further plugin settings: a budget that plain training fits, a share of full checkpointing's
    # peak as the budget, and a threshold other than the default.
    idle: bool = False
    below_full: float | None = None
    max_rho: float | None = None
    # Whether ``policy="full"`` is measured too.
    full_policy: bool = False
    # Whether plain training and the plugin have their layers compiled, as the peers then do.
    is_compiled: bool = False
    rounds: int = 9


def _grown(workload: str, dimension: str, factor: int) -> Case:
    size = {dimension: factor * getattr(size_of(workload), dimension)}
    return Case(f"{workload}-{factor}x-{dimension}", "growth", workload, ("full",), **size)


_GPU_PEERS = ("full", "every-2", "sac-matmul", "sac-half")
_COMPILED_PEERS = ("compile-0.5", "compile-0.2", "compile-0")
_CASES = [
    *(Case(name, "main", name, (*EAGER, "compile-0.5", "compile-0.1")) for name in MAIN),
    # With no peers, there is time for the many rounds that a difference of 2% takes to show.
    *(Case(f"{name}-alone", "overhead", name, (), idle=True) for name in MAIN),
    Case("large-vocab", "limits", "large-vocab", tuple(EAGER), below_full=0.75),
    *(
        Case(name, "limits", name, tuple(EAGER), idle=True, max_rho=8, full_policy=True)
        for name in ("host-bound", "host-bound-autocast")
    ),
    Case("distilgpt2", "pretrained", "distilgpt2", ("full", "sac-matmul"), below_full=0.75),
    _grown("llama-flash", "layers", 10),
    _grown("llama-flash", "sequence", 4),
    *(Case(name, "gpu", name, _GPU_PEERS, rounds=5) for name in GPU_MODELS),
    *(
        Case(f"{name}-compiled", "compiled", name, _COMPILED_PEERS, is_compiled=True, rounds=3)
        for name in ("llama-1b", "vit-large")
    ),
]
CASES = {case.name: case for case in _CASES}
GPU_SUITES = ("gpu", "compiled")
SUITES = tuple(dict.fromkeys(case.suite for case in _CASES))
