"""Where a URL points."""

import re
from urllib.parse import quote, unquote, urlsplit

from asyncloader._util import filenames
from asyncloader.errors import OptionError

_BUCKETS = ("s3", "gs", "az")
_WEB = ("http", "https")
_UNESCAPED = "/!$&'()*+,;=:@[]|^"  # obstore sends these characters of a key as they are.
_ON_HUB = re.compile(
    r"(hf://datasets/([^/@]+/[^/@]+)(?:@(refs/convert/[^/]+|refs/pr/\d+|[^/]+))?)(?:/(.*))?",
    re.DOTALL | re.IGNORECASE,
)
_LONE_PERCENT = re.compile("%(?![0-9A-Fa-f]{2})")


class Location:
    """A URL as the `root` that a client is made for, and a `key` beneath it.

    Only `path` may be shown: on the web, `url` and `root` can hold a signature.
    """

    def __init__(self, url: str) -> None:
        self.url, self.path = url, filenames.shown(url)
        scheme, _, rest = url.partition("://")
        self.scheme = scheme.lower()
        self.on_web = self.scheme in _WEB
        self.on_hub = self.scheme == "hf"
        if self.on_hub:
            self._split_for_hub()
            return
        if not self.on_web and self.scheme not in _BUCKETS:
            known = ", ".join(f"{name}://" for name in (*_BUCKETS, "hf", *_WEB))
            raise OptionError(f"{self.path!r} is neither a path nor a URL with one of {known}.")
        host, _, self.key = rest.partition("/")
        if not host:
            raise OptionError(f"{self.path!r} names no bucket or host.")
        if "@" in host:
            raise OptionError(
                f"The URL of {self.path!r} holds a user name. Give keys, or an Authorization "
                "header, in storage_options instead."
            )
        self.root = f"{self.scheme}://{host}"
        if self.on_web:
            self._split_for_web()

    def _split_for_hub(self) -> None:
        if not (parts := _ON_HUB.fullmatch(self.url)):
            raise OptionError(
                f"{self.path!r} is not of the form 'hf://datasets/owner/name/path', where "
                "'@revision' may follow the name."
            )
        self.root, self.repository, revision, self.key = parts.groups("")
        self.revision = unquote(revision) or "main"

    def _split_for_web(self) -> None:
        try:
            parts = urlsplit(self.url)
        except ValueError:
            raise OptionError(f"{self.path!r} is not a valid URL.") from None
        if "*" in parts.path:
            raise OptionError(
                f"{self.path!r} is a glob, but a web server cannot be listed. "
                "Give a list, or braces such as 'shard-{000..099}.tar'."
            )
        path = _LONE_PERCENT.sub("%25", parts.path[1:])
        key = unquote(path)
        is_plain = key.isprintable() and not {"", ".", ".."} & set(key.split("/"))
        # obstore escapes a key in its own way, but leaves alone the URL that a client is made for.
        if is_plain and quote(key, _UNESCAPED) == quote(path, _UNESCAPED + "%"):
            self.root, self.key = parts._replace(path="", fragment="").geturl(), key
        else:
            self.root, self.key = self.url, ""

    @property
    def is_pattern(self) -> bool:
        """Whether it is a glob or a prefix, which stand for what a listing finds."""
        if self.on_web:
            return False
        return self.key[-1:] in ("", "/") or filenames.WILDCARD.search(self.key) is not None
