"""Where a URL points."""

from urllib.parse import unquote, urlsplit

from asyncloader._util import filenames
from asyncloader.errors import OptionError

_BUCKETS = ("s3", "gs", "az")
_WEB = ("http", "https")


class Location:
    """A URL as the `root` that a client is made for, and a `key` beneath it.

    Only `path` may be shown: on the web, `url` and `root` can hold a signature.
    """

    def __init__(self, url: str) -> None:
        self.url, self.path = url, filenames.shown(url)
        scheme, _, rest = url.partition("://")
        self.scheme = scheme.lower()
        self.on_web = self.scheme in _WEB
        if not self.on_web and self.scheme not in _BUCKETS:
            known = ", ".join(f"{name}://" for name in _BUCKETS + _WEB)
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
        self.key = unquote(parts.path[1:])
        # obstore encodes a key in its own way, which must not change what the URL means.
        is_plain = "%2f" not in parts.path.lower() and "\ufffd" not in self.key
        if parts.query or not is_plain or {"", ".", ".."} & set(self.key.split("/")):
            self.root, self.key = self.url, ""

    @property
    def is_pattern(self) -> bool:
        """Whether it is a glob or a prefix, which stand for what a listing finds."""
        if self.on_web:
            return False
        return self.key[-1:] in ("", "/") or filenames.WILDCARD.search(self.key) is not None
