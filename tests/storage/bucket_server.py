"""As much of Google Cloud Storage's and S3's protocols as gcsfs and s3fs need, on the loopback."""

import email
import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

_TIME = "2026-01-01T00:00:00.000Z"


class Server(ThreadingHTTPServer):
    """It has one bucket, of any name."""

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.downloads, self.after_request = {}, [], lambda: None

    def listing(self, prefix="", delimiter="", **_):
        """Keys with their contents, and the folders beside them."""
        found = {k: v for k, v in sorted(self.objects.copy().items()) if k.startswith(prefix)}
        deeper = {key for key in found if delimiter and "/" in key[len(prefix) :]}
        folders = {prefix + key[len(prefix) :].partition("/")[0] + "/" for key in deeper}
        return {k: v for k, v in found.items() if k not in deeper}, sorted(folders)


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def respond(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content = self.answer(url.path, dict(parse_qsl(url.query)), body)
        self.server.after_request()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", version(content))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond

    def download(self, key):
        content = self.server.objects[key]
        self.server.downloads += [key] * (self.command == "GET")
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        return 200, content[int(first) : int(last or len(content)) + 1]

    def log_message(self, *_):
        pass


def version(content):
    return str(int(hashlib.sha256(content).hexdigest()[:12], 16))


class Google(_Handler):
    def answer(self, path, query, body):
        objects, (bucket, _, key) = self.server.objects, path.partition("/b/")[2].partition("/o")
        key = unquote(key.removeprefix("/"))

        def about(key, content):
            size, generation = str(len(content)), version(content)
            return {"bucket": bucket, "name": key, "size": size, "generation": generation}

        if self.command == "POST":
            head = f"Content-Type: {self.headers['Content-Type']}\n\n".encode()
            boundary = email.message_from_bytes(head).get_boundary().encode()
            first, second = body.split(b"\n--" + boundary)[:2]
            key = json.loads(first.partition(b"\n\n")[2])["name"]
            objects[key] = content = second.partition(b"\n\n")[2]
            return 200, json.dumps(about(key, content)).encode()
        if not key:
            found, folders = self.server.listing(**query)
            items = [about(*each) for each in found.items()]
            return 200, json.dumps(
                {"kind": "storage#objects", "items": items, "prefixes": folders}
            ).encode()
        if (content := objects.get(key)) is None:
            return 404, b"{}"
        if self.command == "DELETE":
            del objects[key]
            return 204, b""
        if query.get("alt") == "media":
            return self.download(key)
        return 200, json.dumps(about(key, content)).encode()


class S3(_Handler):
    def answer(self, path, query, body):
        objects, key = self.server.objects, unquote(path[1:].partition("/")[2])
        if self.command == "PUT":
            objects[key] = body
            return 200, b""
        if self.command == "DELETE":
            objects.pop(key, None)
            return 204, b""
        if self.command == "POST":  # Deleting many at once.
            for name in ElementTree.fromstring(body).iterfind(".//{*}Key"):
                objects.pop(name.text, None)
            return 200, b"<DeleteResult/>"
        if key:
            missing = 404, b"<Error><Code>NoSuchKey</Code></Error>"
            return self.download(key) if key in objects else missing
        found, folders = self.server.listing(**query)
        lines = [
            f"<Contents><Key>{escape(key)}</Key><Size>{len(content)}</Size>"
            f"<ETag>{version(content)}</ETag><LastModified>{_TIME}</LastModified></Contents>"
            for key, content in found.items()
        ]
        lines += [f"<CommonPrefixes><Prefix>{escape(f)}</Prefix></CommonPrefixes>" for f in folders]
        count = f"<KeyCount>{len(lines)}</KeyCount>"
        return 200, f"<ListBucketResult>{count}{''.join(lines)}</ListBucketResult>".encode()
