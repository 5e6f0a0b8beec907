"""Against a loopback server that follows a script of failures."""

import hashlib
import http.server
import importlib.util
import tarfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from jaxcl import InputError
from jaxcl.data.downloads import Download
from jaxcl.data.readers.benchmarks import BENCHMARKS
from jaxcl.main import main
from tests.data.writers import write_cifar, write_mnist
from tests.support import load

FIRST, MNIST = "t10k-images-idx3-ubyte.gz", Path("data/mnist")


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.server.visible.append({file.name for file in MNIST.glob("*.gz")})
        fault = self.server.script.pop(0) if self.server.script else None
        if fault == "hangs up":
            return
        content = Path("served", Path(self.path).name).read_bytes()
        self.send_response(503 if fault == "busy" else 200)
        if fault != "ends early":
            self.send_header("Content-Length", len(content))
        self.end_headers()
        damaged = {"cut": content[:-9], "ends early": content[:-9], "changed": content[::-1]}
        self.wfile.write(damaged.get(fault, content))

    def log_message(self, *_):
        pass


def sha256(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


@pytest.fixture
def server(monkeypatch):
    write_mnist(Path("served"))
    sums = {file.name: sha256(file) for file in sorted(Path("served").iterdir())}
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.asked, server.visible = [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        download = Download((f"{server.url}/one/", f"{server.url}/two/"), sums, 1)
        monkeypatch.setitem(BENCHMARKS, "mnist", BENCHMARKS["mnist"]._replace(download=download))
        monkeypatch.setattr(
            time, "sleep", lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.02))
        )
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in "JAXCL_OFFLINE", "JAXCL_MIRROR":
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_first_use_downloads_and_later_use_does_not(server, capsys):
    assert main(["data", "download", "mnist"]) == 0
    assert f"Downloading {server.url}/one/{FIRST}" in capsys.readouterr().err
    assert load("mnist").fingerprint == load("served").fingerprint
    assert len(server.asked) == 4


def test_failures_are_retried_then_the_next_host_is_and_no_part_of_a_file_shows(server):
    server.script += ["busy", "cut", "hangs up", "changed", "ends early"]
    assert load("mnist").fingerprint == load("served").fingerprint
    assert server.asked[:6] == [f"/one/{FIRST}"] * 3 + [f"/two/{FIRST}"] * 3
    assert server.visible[:7] == [set()] * 6 + [{FIRST}]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("busy", "answered 503"),
        ("cut", "cut short"),
        ("hangs up", "could not be reached"),
        ("changed", "checksum is wrong"),
    ],
)
def test_a_lasting_failure_is_named_and_keeps_what_has_come(server, fault, message):
    server.script += [None] + [fault] * 6
    with pytest.raises(InputError, match=f"(?s)t10k-labels.*{message}.*--data-dir"):
        load("mnist")
    assert [file.name for file in MNIST.iterdir()] == [FIRST]
    load("mnist")
    assert server.asked.count(f"/one/{FIRST}") == 1


def test_a_mirror_replaces_the_hosts_and_offline_asks_nobody(server, monkeypatch):
    monkeypatch.setenv("JAXCL_OFFLINE", "1")
    with pytest.raises(InputError, match="JAXCL_OFFLINE forbids"):
        load("mnist")
    monkeypatch.setenv("JAXCL_OFFLINE", "0")
    monkeypatch.setenv("JAXCL_MIRROR", f"{server.url}/ours/")
    load("mnist")
    assert (len(server.asked), server.asked[0]) == (4, f"/ours/mnist/{FIRST}")


def test_a_data_folder_that_cannot_be_made(server):
    Path("data").write_text("a file")
    with pytest.raises(InputError, match="Cannot write to"):
        load("mnist")


def test_cifar_is_read_from_the_archive_that_was_downloaded(server, monkeypatch):
    train, _ = write_cifar(Path("cifar-100-python"), ["train", "test"], "meta", "fine_label")
    (name,) = BENCHMARKS["cifar100"].download.sha256
    with tarfile.open(archive := Path("served", name), "w:gz") as file:
        file.add("cifar-100-python")
    download = Download((f"{server.url}/",), {name: sha256(archive)}, 1)
    monkeypatch.setitem(BENCHMARKS, "cifar100", BENCHMARKS["cifar100"]._replace(download=download))
    assert np.array_equal(load("cifar100").train.x, train) and server.asked == [f"/{name}"]


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist"])
def test_addresses_and_checksums_are_those_that_tfds_records(name):
    package = Path(importlib.util.find_spec("tensorflow_datasets").origin).parent
    lines = (package / "url_checksums" / f"{name}.txt").read_text().splitlines()
    hosts, sums, _ = BENCHMARKS[name].download
    assert {hosts[0] + file: value for file, value in sums.items()} == {
        url: value for url, _, value, _ in map(str.split, lines)
    }
