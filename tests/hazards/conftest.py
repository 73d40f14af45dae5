import pytest


@pytest.fixture(autouse=True)
def under_each_engine(engine):
    """Every hazard is met by both engines."""
