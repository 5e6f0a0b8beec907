import gc
import os
import subprocess
import sys

import pytest
import threadpoolctl

from jaxcl.utils import runtime


def threads():
    """Map whether a BLAS is NumPy's own to its threads."""
    found = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
    return {"numpy" in each["filepath"]: each["num_threads"] for each in found}


def test_only_jaxs_lapack_is_limited_and_only_until_the_last_training_ends():
    first, second = runtime.training(), runtime.training()
    runtime._lapack()
    if len(threads()) < 2:
        pytest.skip("NumPy and SciPy do not each have their own BLAS here")
    with threadpoolctl.threadpool_limits(2):
        first.__enter__()
        with second:
            assert threads() == {True: 2, False: 1}
        assert threads() == {True: 2, False: 1}
        first.__exit__(None, None, None)
        assert threads() == {True: 2, False: 2}


def test_the_callers_garbage_collection_is_restored_after_an_error():
    before = gc.get_threshold()
    with pytest.raises(KeyError), runtime.training():
        raise KeyError
    assert gc.get_threshold() == before


_SERVING = """
import jax, jaxcl, numpy
jax.numpy.ones(3).sum()  # JAX has compiled before jaxcl gives it a cache.
x = numpy.random.default_rng(0).normal(size=(8, 3))
jaxcl.Learner(x, 2, "er").observe(x, numpy.arange(8) % 2)
"""
_RUNNING = """
import jaxcl
jaxcl.run(jaxcl.load_config("digits", {"methods": "er", "seeds": "0"}), stop_after=1, redo=["er"])
"""


@pytest.mark.slow
@pytest.mark.parametrize(("script", "program"), [(_SERVING, "step"), (_RUNNING, "chunk")])
def test_a_second_process_finds_the_compiled_step(script, program, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    options = {"env": os.environ | {"JAX_LOG_COMPILES": "1"}, "capture_output": True, "check": True}
    logs = [subprocess.run([sys.executable, "-c", script], **options).stderr for _ in range(2)]
    assert [f"cache hit for 'jit_{program}'".encode() in log for log in logs] == [False, True]
