import sys
from pathlib import Path

import jax
import pytest

from jaxcl.utils import compilation_cache


def mappings():
    return Path("/proc/self/maps").read_text().count("\n")


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
@pytest.mark.slow
def test_programs_are_dropped_only_when_their_mappings_near_the_limit(monkeypatch):
    function = jax.jit(lambda x: x.sum())
    for size in range(1, 20):
        function(jax.numpy.ones(size, device=jax.devices("cpu")[0]))
    before = mappings()
    monkeypatch.setattr(compilation_cache, "_most_mappings", lambda: 3 * before)
    compilation_cache.make_room()
    assert function._cache_size() == 19
    monkeypatch.setattr(compilation_cache, "_most_mappings", lambda: before)
    compilation_cache.make_room()
    assert function._cache_size() == 0 and mappings() < before - 19
