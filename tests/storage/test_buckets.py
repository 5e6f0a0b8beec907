"""Work directories and data in buckets, with the real clients and servers on the loopback."""

import io
import os
import threading
from pathlib import Path

import fsspec
import numpy as np
import pytest
from etils import epath

import jaxcl
from jaxcl.errors import InputError
from jaxcl.storage import files
from tests.storage.bucket_server import S3, Google, Server
from tests.support import assert_same, load, run, tiny, traces


@pytest.fixture(params=["gs", "s3"])
def bucket(request, monkeypatch):
    """With an endpoint and no search for credentials, neither client looks for another host."""
    server = Server(Google if request.param == "gs" else S3)
    server.root = f"{request.param}://bucket"
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # It would ask Google.
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, own in ("gcs", {"token": "anon"}), ("s3", {"anon": True}):
        monkeypatch.setitem(fsspec.config.conf, name, {"endpoint_url": server.url, **own})
    # With TensorFlow installed, epath would use its client.
    kind = type(epath.Path(server.root))
    usual = kind._backend.fget
    only_local = property(lambda path: None if "://" in str(path) else usual(path))
    monkeypatch.setattr(kind, "_backend", only_local)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    "bucket", ["gs", pytest.param("s3", marks=pytest.mark.slow)], indirect=True
)
def test_a_sweep_stops_resumes_and_is_redone_in_a_bucket(bucket):
    url = f"{bucket.root}/my work"
    config = tiny({"sweep": {"optimizer.learning_rate": [0.05, 0.1]}})
    for stop in 4, 9:
        run(config, url, stop_after=stop)
    results = run(config, url)
    assert not os.listdir() and str(results.workdir) == url
    assert_same(traces(jaxcl.load(url)), traces(run(config, "local")))
    assert len(files.entries(results.workdir / "checkpoints" / "er")) == 1
    assert not files.entries(results.workdir / "locks")
    assert not run(config, url, redo=["er"], stop_after=1).rows
    (aside,) = files.entries(results.workdir / "set-aside")
    assert jaxcl.load(aside).rows == results.rows


def test_a_file_that_another_host_keeps_replacing_is_read_whole(bucket):
    def replace():
        bucket.objects["trace"] = bucket.objects["trace"][:-1] + b"-longer."

    bucket.objects["trace"], bucket.after_request = b"whole.", replace
    assert files.read(files.locate(f"{bucket.root}/trace")).endswith(b".")


def test_a_listing_has_neither_markers_of_folders_nor_names_that_only_start_alike(bucket):
    bucket.objects |= dict.fromkeys(["a/", "a/b", "a/c/d", "ab/e"], b"")
    root = files.locate(bucket.root)
    assert [entry.name for entry in files.entries(root / "a")] == ["b", "c"]
    assert not files.entries(root / "a/b") and not files.entries(root / "none")
    assert files.read(root / "none") is None


def arrays(fill):
    x, y = np.arange(240, dtype="f4").reshape(60, 4) + fill, np.arange(60) % 2
    return {"x_train": x, "y_train": y, "x_test": -1 - x, "y_test": y}


def saved(save, *args, **named):
    save(content := io.BytesIO(), *args, **named)
    return content.getvalue()


def test_data_is_copied_once_and_again_where_it_has_changed(bucket):
    bucket.objects |= {f"d/mine/{k}.npy": saved(np.save, a) for k, a in arrays(0).items()}
    bucket.objects["d/mine2/other.npy"] = b"Not part of it."
    for source, folder in ("mine", f"{bucket.root}/d/"), (f"{bucket.root}/d/mine", None):
        np.testing.assert_array_equal(load(source, folder).train.x, arrays(0)["x_train"])
    assert len(bucket.downloads) == 4 and not list(Path().glob("*:*"))
    bucket.objects["d/mine/x_train.npy"] = saved(np.save, arrays(1)["x_train"])
    del bucket.objects["d/mine/x_test.npy"], bucket.objects["d/mine/y_test.npy"]
    with pytest.warns(UserWarning, match="no test set"):
        assert np.min(load("mine", f"{bucket.root}/d").train.x[:]) >= 1
    assert len(bucket.downloads) == 5


def test_one_file_a_missing_one_and_a_name_that_leaves_its_folder(bucket):
    bucket.objects |= {"mine.npz": saved(np.savez, **arrays(0)), "odd/../../x.npy": b""}
    assert load(f"{bucket.root}/mine.npz").classes == 2
    for missing in f"{bucket.root}/none.npz", bucket.root:
        with pytest.raises(InputError, match="no file or folder in a bucket"):
            load(missing)
    with pytest.raises(InputError, match="cannot be a file's name"):
        load(f"{bucket.root}/odd")


def test_a_local_folder_named_like_a_scheme_is_local():
    assert str(files.locate("/gs/bs/work")) == os.path.abspath("/gs/bs/work")
