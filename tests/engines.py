"""Run a test under a chosen engine, and hold it to that."""

from contextlib import contextmanager

import recomp_plugin

_runs = []


@contextmanager
def using(name):
    """Every plan within the block must name this engine, and the other must have run no layer."""
    _runs.append((name, []))
    try:
        yield
    finally:
        _, plans = _runs.pop()
    for plan in filter(None, (reporter.plan for reporter in plans)):
        if plan.to_dict()["policy"] != "none":
            assert plan.engine == name
            assert name == "native" or not plan.to_dict()["native_layers"]


def current():
    return _runs[-1][0] if _runs else "auto"


def attach(*args, **options):
    handle = recomp_plugin.attach(*args, **{"engine": current(), **options})
    if _runs:
        _runs[-1][1].append(handle._reporter)
    return handle


def assert_ran(plan, left_to_python=None):
    """The last step's layers ran on the current engine, but for those with the given reason."""
    report = plan.to_dict()
    assert report["engine"] == current()
    if current() == "python":
        assert not report["native_layers"]
    elif left_to_python is None:
        assert not report["python_layers"], report["python_layers"]
        assert report["native_layers"], "no layer was recorded"
    else:
        assert report["python_layers"]
        assert all(left_to_python in why for why in report["python_layers"].values())
