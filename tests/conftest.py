import gc
import os
from pathlib import Path

import hypothesis
import jax
import pytest

from jaxcl.errors import InputError
from jaxcl.models.pretrained import hub, sentences
from jaxcl.utils import runtime
from jaxcl.utils.machine import make_room_for_programs
from tests.models import peers
from tests.models.sentences import ENCODERS

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30)
hypothesis.settings.load_profile("quick")

# Most of the tests' time is compilation, which XLA's older code generator halves. An unknown flag
# is fatal, hence the version. test_accuracy.py also runs what users get. Skipping LLVM's
# optimisation would save more, but programs that should agree then differ in the last bit.
if jax.__version_info__ < (0, 11):
    faster = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {faster}"

gc.set_threshold(100_000)  # As the command does.

# A command would otherwise take a device a core, and round differently from this process.
os.environ["JAX_NUM_CPU_DEVICES"] = "1"


@pytest.fixture(scope="session")
def compilation_cache(tmp_path_factory):
    """A new one for each session, which its workers and their child processes share."""
    base = tmp_path_factory.getbasetemp()
    folder = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled")
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    return folder


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, compilation_cache):
    """No test reads the user's data, downloads any, or writes into the checkout."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXCL_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("JAXCL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setenv("JAXCL_OFFLINE", "1")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", compilation_cache)


@pytest.fixture(autouse=True)
def as_in_training():
    """A wave that a test drives itself must round as a run does, with one thread for LAPACK."""
    with runtime._lapack().limit(limits=1):
        yield


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    make_room_for_programs()


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("JAXCL_TEST_DATA"):
        pytest.skip("JAXCL_TEST_DATA does not name a folder with the real data sets")
    return Path(os.environ["JAXCL_TEST_DATA"])


@pytest.fixture
def downloaded(monkeypatch):
    """The only downloads of the tests, which stay in Hugging Face's cache."""

    def download(name):
        with monkeypatch.context() as online:
            online.delenv("JAXCL_OFFLINE")
            try:
                _, beside = hub.locate(name, Path())
                if name in ENCODERS.values():
                    sentences.load(name, Path())
                elif not name.startswith("timm/"):
                    beside("preprocessor_config.json")
            except InputError as error:
                pytest.skip(str(error))
        return name

    return download


@pytest.fixture
def real_weights(downloaded):
    return downloaded(peers.REAL)


@pytest.fixture
def sentence_encoder(downloaded):
    return downloaded(ENCODERS["bert"])


@pytest.fixture
def compilations():
    """Every program that XLA compiles, however small."""
    events = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
