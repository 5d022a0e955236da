"""The part of Cloud Storage's JSON API that gcsfs and TensorStore use, for one bucket in memory."""

import email
import http.server
import itertools
import json
import re
import threading
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET = "lab"


class Server(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.uploads, self.numbers, self.lock = {}, {}, itertools.count(1), threading.Lock()
        self.address = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def described(self, name):
        generation, content = self.objects[name]
        times = dict.fromkeys(("updated", "timeCreated"), "2026-01-01T00:00:00.000Z")
        sizes = {"size": str(len(content)), "generation": str(generation), "metageneration": "1"}
        return {"kind": "storage#object", "bucket": BUCKET, "name": name} | sizes | times

    def stored(self, name, content):
        self.objects[name] = next(self.numbers), content
        return 200, self.described(name)

    def listed(self, prefix, delimiter):
        names = sorted(name for name in self.objects if name.startswith(prefix))
        deeper = {name for name in names if delimiter and delimiter in name[len(prefix) :]}
        folders = sorted({name[: name.index(delimiter, len(prefix)) + 1] for name in deeper})
        items = [self.described(name) for name in names if name not in deeper]
        return 200, {"kind": "storage#objects", "items": items, "prefixes": folders}


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, content, *headers = self.answer(body)
        if status >= 400:
            content = {"error": {"code": status, "message": content}}
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for header in (*headers, ("Content-Length", len(content))):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def answer(self, body):
        server, address = self.server, urlsplit(self.path)
        query, match = dict(parse_qsl(address.query)), re.search("/b/([^/]+)(/o)?/?(.*)", address.path)
        if match is None or match[1] != BUCKET:
            return 404, "The specified bucket does not exist."
        name = unquote(match[3]) or query.get("name")
        generation, content = server.objects.get(name, (0, None))
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return 412, "Precondition Failed"
        if query.get("ifGenerationNotMatch") == str(generation) and generation:
            return 304, b""
        if "uploadType" in query:
            return self.upload(name, query, body)
        if not match[2]:
            return 200, {"kind": "storage#bucket", "name": BUCKET}
        if name is None:
            return server.listed(query.get("prefix", ""), query.get("delimiter"))
        if content is None:
            return 404, "No such object"
        if self.command == "DELETE":
            del server.objects[name]
            return 204, b""
        if query.get("alt") != "media":
            return 200, server.described(name)
        version = "x-goog-generation", generation
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, version
        start, end = int(wanted[1]), min(int(wanted[2] or len(content)), len(content) - 1)
        return 206, content[start : end + 1], version, ("Content-Range", f"bytes {start}-{end}/{len(content)}")

    def upload(self, name, query, body):
        server = self.server
        if query["uploadType"] == "media":
            return server.stored(name, body)
        if query["uploadType"] == "multipart":
            message = email.message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body)
            about, content = (part.get_payload(decode=True) for part in message.get_payload())
            return server.stored(json.loads(about)["name"], content)
        if "upload_id" not in query:
            server.uploads[number := str(next(server.numbers))] = name or json.loads(body)["name"], bytearray()
            return 200, b"", ("Location", f"{server.address}{self.path}&upload_id={number}")
        name, content = server.uploads[query["upload_id"]]
        content += body
        if self.headers["Content-Range"].endswith("*"):
            return 308, b"", ("Range", f"bytes=0-{len(content) - 1}")
        return server.stored(name, bytes(content))

    def log_message(self, *_):
        pass
