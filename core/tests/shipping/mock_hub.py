"""A hub on loopback, with as much of its API as the real client needs to download and upload."""

import base64
import contextlib
import hashlib
import http.server
import json
import re
import socket
import sys
import threading
import urllib.parse
import uuid

import pytest
from huggingface_hub import close_session, constants

TOKEN = "hf_" + "t" * 34
USER = "alice"
REPOSITORY = r"(?P<name>[^/]+/[^/]+)"
ROUTES = {
    "whoami": "/api/whoami-v2",
    "create": "/api/repos/create",
    "validate": "/api/validate-yaml",
    "info": rf"/api/models/{REPOSITORY}(?:/revision/(?P<revision>\w+))?",
    "tree": rf"/api/models/{REPOSITORY}/tree/(?P<revision>\w+)",
    "preupload": rf"/api/models/{REPOSITORY}/preupload/main",
    "commit": rf"/api/models/{REPOSITORY}/commit/main",
    "batch": rf"/{REPOSITORY}\.git/info/lfs/objects/batch",
    "put": r"/storage/(?P<ticket>\w+)",
    "resolve": rf"/{REPOSITORY}/resolve/(?P<revision>\w+)/(?P<path>.+)",
}


def is_large(path):
    return path.endswith(".safetensors")


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def git_id(data):
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()


class Repository:
    def __init__(self, files, private):
        self.private, self.commits, self.ignored = private, {}, set()
        self.commit({".gitattributes": b"*.safetensors filter=lfs\n"} | files)

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, files):
        self.head = git_id(uuid.uuid4().bytes)
        self.commits[self.head] = files

    def at(self, revision):
        return self.head if revision in (None, "main") else revision


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urllib.parse.unquote(self.path.partition("?")[0])
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        found = [(route, m) for route, form in ROUTES.items() if (m := re.fullmatch(form, path))]
        if not found or self.command == "DELETE":  # Such as deleting, or changing the visibility.
            hub.unexpected.append(f"{self.command} {path}")
            return self.answer(400)
        route, parts = found[0][0], found[0][1].groupdict()
        with hub.lock:
            hub.before(route)
            if route in hub.refusals:
                return self.answer(hub.refusals[route], {"error": "Refused"})
            self.is_known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
            if "name" in parts:
                self.repository = hub.repositories.get(parts.pop("name"))
                if not self.repository or (self.repository.private and not self.is_known):
                    return self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
            if route in ("whoami", "create", "preupload", "batch", "commit") and not self.is_known:
                return self.answer(401)
            reply = getattr(self, route)(**parts)
            hub.after(route)
        return self.answer(*reply)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET  # noqa: N815

    def whoami(self):
        return 200, {"name": USER}

    def create(self):
        asked = json.loads(self.body)
        if (name := f"{asked['organization']}/{asked['name']}") in self.server.repositories:
            return 409, {"error": "You already created this model repo"}
        private = asked.get("private") or asked.get("visibility") == "private"
        self.server.add(name, {}, private=private)
        return 200, {"url": f"{self.server.url}/{name}"}

    def validate(self):
        return 200, {}

    def info(self, revision):
        commit = self.repository.at(revision)
        files = [{"rfilename": path} for path in self.repository.commits[commit]]
        return 200, {"id": "", "sha": commit, "siblings": files, "private": self.repository.private}

    def tree(self, revision):
        listed = []
        for path, data in self.repository.commits[self.repository.at(revision)].items():
            about = {"type": "file", "path": path, "size": len(data), "oid": git_id(data)}
            if is_large(path):
                about["oid"], about["xetHash"] = git_id(b"a pointer"), sha256(data[::-1])
                if self.server.lists_sha256:
                    about["lfs"] = {"oid": sha256(data), "size": len(data), "pointerSize": 130}
            listed.append(about)
        return 200, listed

    def resolve(self, revision, path):
        commit = self.repository.at(revision)
        data = self.repository.commits[commit][path]
        self.server.downloads += [path] * (self.command == "GET")
        etag = (sha256 if is_large(path) else git_id)(data)
        return 200, data, {"X-Repo-Commit": commit, "ETag": etag}

    def preupload(self):
        """It never says that a file is unchanged, so whatever is sent twice is counted twice."""
        files = [
            {"path": path, "uploadMode": "lfs" if is_large(path) else "regular"}
            | {"shouldIgnore": path in self.repository.ignored}
            for path in (each["path"] for each in json.loads(self.body)["files"])
        ]
        return 200, {"files": files}

    def batch(self):
        objects = json.loads(self.body)["objects"]
        for each in objects:
            if each["oid"] not in self.server.storage:
                self.server.tickets[ticket := uuid.uuid4().hex] = each["oid"]
                each["actions"] = {"upload": {"href": f"{self.server.url}/storage/{ticket}"}}
        return 200, {"objects": objects}

    def put(self, ticket):
        if (oid := sha256(self.body)) != self.server.tickets.get(ticket):
            return 400, {"error": "Broken off"}
        self.server.storage[oid] = self.body
        self.server.uploads.append(oid)
        return 200, {}

    def commit(self):
        files = dict(self.repository.files)
        for line in map(json.loads, self.body.splitlines()):
            match line["key"], line["value"]:
                case "header", {"parentCommit": parent} if parent != self.repository.head:
                    return 412, {"error": "A commit has happened since"}
                case "file", {"path": path, "content": content}:
                    files[path] = base64.b64decode(content)
                    self.server.uploads.append(path)
                case "lfsFile", {"path": path, "oid": oid}:
                    files[path] = self.server.storage[oid]
                case "deletedFile", {"path": path}:
                    del files[path]
        self.repository.commit(files)
        head = self.repository.head
        return 200, {"commitOid": head, "commitUrl": f"{self.server.url}/a/b/commit/{head}"}

    def answer(self, status, body=b"", headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for header in (*(headers or {}).items(), ("Content-Length", len(data))):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def log_message(self, *_):
        pass


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.lock = f"http://127.0.0.1:{self.server_port}", threading.Lock()
        self.repositories, self.storage, self.tickets, self.refusals = {}, {}, {}, {}
        self.uploads = []
        """The name of each small file that was sent, and the checksum of each large one."""
        self.downloads, self.unexpected, self.lists_sha256 = [], [], True
        self.before = self.after = lambda route: None

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # Clients get killed here.
            super().handle_error(request, address)

    def add(self, name, files, private=False):
        self.repositories[name] = Repository(files, private)
        return self.repositories[name]


@contextlib.contextmanager
def running_hub(monkeypatch, home):
    """This process and those that it starts know no other hub, and are logged in."""
    with Hub() as hub:

        def only_here(host, port, *rest, resolve=socket.getaddrinfo, **options):
            if (host, port) != hub.server_address:
                pytest.fail(f"The hub's client turned to {host}:{port}.")
            return resolve(host, port, *rest, **options)

        close_session()  # A connection that is open already would pass the guard.
        monkeypatch.setattr(socket, "getaddrinfo", only_here)
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(home))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("no_proxy", "*")
        for name, value in {
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv(name, str(value))
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            close_session()
            hub.shutdown()
    assert hub.unexpected == []
