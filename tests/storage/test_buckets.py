"""A work directory behind gs://, with fsspec's in-memory file system in the bucket's place."""

import os

import fsspec
import pytest
from etils import epath
from fsspec.implementations.memory import MemoryFileSystem

import jaxcl
from jaxcl.storage import files
from tests.support import assert_same, run, tiny, traces

URL = "gs://bucket/my work"


class Bucket(MemoryFileSystem):
    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("gs://"))


@pytest.fixture
def bucket(monkeypatch):
    system = Bucket(skip_instance_cache=True)
    monkeypatch.setenv("EPATH_USE_TF", "0")
    monkeypatch.setattr(fsspec, "get_filesystem_class", lambda name: Bucket)
    monkeypatch.setattr(type(epath.backend.fsspec_backend), "fs", lambda *_: system)
    yield system
    system.store.clear()


def test_a_sweep_stops_resumes_and_is_redone_in_a_bucket(bucket):
    config = tiny({"sweep": {"optimizer.learning_rate": [0.05, 0.1]}})
    for stop in 4, 9:
        run(config, URL, stop_after=stop)
    results = run(config, URL)
    assert not os.listdir() and str(results.workdir) == URL
    assert_same(traces(jaxcl.load(URL)), traces(run(config, "local")))
    assert len(files.entries(results.workdir / "checkpoints" / "er")) == 1
    assert not files.entries(results.workdir / "locks")
    assert not run(config, URL, redo=["er"], stop_after=1).rows
    (aside,) = files.entries(results.workdir / "set-aside")
    assert jaxcl.load(aside).rows == results.rows


def test_a_local_folder_named_like_a_scheme_is_local():
    assert str(files.locate("/gs/bs/work")) == os.path.abspath("/gs/bs/work")
