"""A Hugging Face Hub on loopback, with one repository. Large files lie on a second server."""

import hashlib
import json
import re
from urllib.parse import parse_qs, quote, unquote, urlsplit

from tests.datasets.io.remote import server
from tests.datasets.io.remote.support import QUICK

TOKEN = "hf_dummy_token"
REPOSITORY = "hf://datasets/owner/name"
_PAGE = 3
_ROUTE = re.compile(r"(?:/api)?/datasets/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)")


class Hub(server.Server):
    """`access` is "public", "private" or "gated". It serves the files named `small*` itself."""

    def __init__(self, storage):
        super().__init__()
        self.RequestHandlerClass = _Handler
        self.storage, self.commits, self.revisions = storage, {}, {}
        self.access, self.signature, self.asked, self.statuses = "public", 0, [], []
        self.options = {"endpoint": self.url, "token": TOKEN, **QUICK}
        storage.fault = lambda request: None if request.query == self.query() else 403

    def query(self):
        return f"Signature=secret{self.signature}&name=UTF-8%27%27a%3B"

    def push(self, files, revision="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = files
        self.revisions |= {revision: commit, commit: commit}
        return commit

    def count_of(self, kind):
        return self.asked.count(kind)


class _Handler(server._Handler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        repository, kind, revision, path = map(unquote, _ROUTE.fullmatch(url.path).groups())
        hub.asked.append(kind)
        is_known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if hub.statuses:
            return self._refuse(hub.statuses.pop(), "Other")
        if repository != "owner/name" or (hub.access == "private" and not is_known):
            return self._refuse(404 if is_known else 401, "RepoNotFound")
        if (commit := hub.revisions.get(revision)) is None:
            return self._refuse(404, "RevisionNotFound")
        if kind == "revision":
            return self._send(200, {}, json.dumps({"id": repository, "sha": commit}).encode())
        if kind == "tree":
            return self._list(hub.commits[commit], path, url)
        if hub.access == "gated" and not is_known:
            return self._refuse(401, "GatedRepo")
        if (data := hub.commits[commit].get(path)) is None:
            return self._refuse(404, "EntryNotFound")
        if path.startswith("small"):
            hub.files[unquote(url.path)[1:]] = data
            return super().do_GET()
        name = hashlib.sha256(data).hexdigest()
        hub.storage.files[name] = data
        location = f"{hub.storage.url}/{name}?{hub.query()}"
        headers = {"Location": location, "X-Linked-ETag": name, "X-Linked-Size": len(data)}
        return self._send(302, headers, b"")

    do_HEAD = do_GET

    def _list(self, files, folder, url):
        query, prefix = parse_qs(url.query), f"{folder}/".lstrip("/")
        recursive, entries = query["recursive"][0].lower(), {}
        for path in filter(lambda path: path.startswith(prefix), files):
            first, is_deeper, _ = path.removeprefix(prefix).partition("/")
            if is_deeper:
                entries[prefix + first] = {"type": "directory", "size": 0}
            if recursive == "true" or not is_deeper:
                entries[path] = {"type": "file", "size": len(files[path])}
        if not entries:
            return self._refuse(404, "EntryNotFound")
        start, headers = int(query.get("cursor", [0])[0]), {}
        if start + _PAGE < len(entries):
            rest = f"{url.path}?recursive={recursive}&cursor={start + _PAGE}"
            headers["Link"] = f'<{self.server.url}{rest}>; rel="next"'
        listed = [{"path": path, "oid": quote(path), **entries[path]} for path in entries]
        return self._send(200, headers, json.dumps(listed[start : start + _PAGE]).encode())

    def _refuse(self, status, code):
        echo = str(self.headers.get("Authorization"))
        return self._send(status, {"X-Error-Code": code, "X-Error-Message": echo}, echo.encode())
