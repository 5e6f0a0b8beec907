import jax
import pytest


@pytest.fixture
def unoptimised():
    """Optimising a program takes far longer than its few steps do.

    It may round differently, so this is only for tests whose programs no other file is handed.
    """
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
