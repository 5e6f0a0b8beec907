"""Revisions, against a server on this machine that answers as the Hub does."""

import hashlib
import http.server
import threading
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_url

from jaxcl.errors import InputError
from jaxcl.models.pretrained import hub

OLD, NEW = "a" * 40, "b" * 40
FILES = "model.safetensors", "config.json", "preprocessor_config.json"


@pytest.fixture
def branches(monkeypatch, tmp_path):
    """The commit of each revision. A file's content is its commit and its name."""
    commits = {"main": NEW, "v1.0": OLD, "refs%2Fpr%2F1": OLD, OLD: OLD, NEW: NEW}

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            *_, revision, name = self.path.split("/")
            if revision not in commits:
                return self.send_error(404)
            content = f"{commits[revision]} {name}".encode()
            self.send_response(200)
            self.send_header("X-Repo-Commit", commits[revision])
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        assert hf_hub_url("me/net", "config.json").startswith(address)
        monkeypatch.delenv("JAXCL_OFFLINE")
        yield commits
        server.shutdown()


def contents(source):
    weights, beside = hub.locate(source, Path("data"))
    return [path.read_text() for path in (weights, *map(beside, FILES[1:]))]


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/1", OLD])
def test_all_files_come_from_the_revision_and_are_then_found_offline(
    revision, branches, monkeypatch
):
    expected = [f"{OLD} {name}" for name in FILES]
    assert contents("me/net") == [f"{NEW} {name}" for name in FILES]
    assert contents(f"me/net@{revision}") == expected
    monkeypatch.setenv("JAXCL_OFFLINE", "1")
    assert contents(f"me/net@{revision}") == expected


def test_a_branch_that_moves_between_two_files_mixes_none(branches):
    _, beside = hub.locate("me/net", Path("data"))
    branches["main"] = OLD
    assert beside(FILES[2]).read_text() == f"{NEW} {FILES[2]}"


def test_a_revision_that_is_not_there_is_not_replaced_by_main(branches):
    contents("me/net")
    with pytest.raises(InputError, match="of me/net@v2 from Hugging Face: the Hub answered 404"):
        contents("me/net@v2")
