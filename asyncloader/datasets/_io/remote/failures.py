"""Translating obstore's errors, whose messages quote URLs and answers that can hold keys."""

import re
from collections.abc import Iterator, Mapping
from http.client import responses
from typing import Any

from asyncloader.datasets._io.remote import credentials
from asyncloader.errors import DownloadError, LoaderError, MissingFileError

_STATUS = re.compile(r"status code: (\d{3})")
_RETRIES = re.compile(r"^ *retries: (\d+),$", re.MULTILINE)
_CODE = re.compile(r"<Code>([A-Za-z]{1,60})</Code>")
_OS_MESSAGE = re.compile(r'message: "([^"]*)"|\b(TimedOut|InvalidCertificate)\b')
_URL = re.compile(r"\w+://\S+")
_PERMANENT = re.compile("Content-Length Header missing|redirect|builder error|InvalidCertificate")
_ASKS_FOR_KEYS = re.compile(r"Error performing \w+ \S+/latest/(api/token|meta-data/iam/)")
_NO_RANGES = re.compile("Range request not supported|non-partial response")


class RangeIgnored(DownloadError):
    """The server answered a request for a part with the whole."""


class RangeOutside(DownloadError):
    """The object ends before the range starts."""


class Refused(Exception):
    """A failed request of another library, worded as obstore's are so that `Failure` reads it."""

    def __init__(self, status: int) -> None:
        super().__init__(f"status code: {status}")


class Failure:
    """What went wrong with one request. It keeps no reference to obstore's error."""

    def __init__(self, error: Exception, options: Mapping[str, Any]) -> None:
        text = str(error)
        found = _STATUS.search(text)
        self.status = int(found[1]) if found else 404 * isinstance(error, FileNotFoundError)
        self.throttled = self.status in (429, 503)
        self._ignored_range = not self.status and _NO_RANGES.search(text) is not None
        self._lacks_keys = text.startswith("Generic S3") and _ASKS_FOR_KEYS.search(text)
        self._retries = int(retried[1]) if (retried := _RETRIES.search(text)) else 0
        if self.status:
            code = _CODE.search(text)
            self.cause = f"the server answered {self.status} {responses.get(self.status, '')}"
            self.cause += f" ({code[1]})" if code else ""
            self.transient = self.status in (408, 429) or self.status >= 500
            self.transient &= self.status != 501
        else:
            detail = _OS_MESSAGE.search(text)
            line = text.partition("\n")[0] + (f" ({detail[1] or detail[2]})" if detail else "")
            self.cause = repr(scrub(line, options))
            is_refusal = isinstance(error, ValueError | TypeError)  # obstore may refuse a key.
            self.transient = not (is_refusal or self._ignored_range or _PERMANENT.search(text))
        self.transient &= not self._retries  # obstore has then used up the schedule.

    def error(self, path: str, attempts: int) -> LoaderError:
        if self._lacks_keys:
            return credentials.missing(path, f"the machine's metadata service failed: {self.cause}")
        if self.status == 404:
            return MissingFileError(f"There is no file {path!r}: {self.cause}.")
        attempts += self._retries
        tries = f" in {attempts} attempts" if attempts > 1 else ""
        message = f"Could not read {path!r}{tries}: {self.cause}."
        if self._ignored_range:
            return RangeIgnored(message)
        if self.status == 416:
            return RangeOutside(message)
        if self.status in (401, 403):
            message += " Check the keys in storage_options or the environment, or the URL's expiry."
        if self.throttled:
            message += " To wait longer between attempts, set retry_config in storage_options."
        return DownloadError(message)


def scrub(text: str, options: Mapping[str, Any]) -> str:
    """`text` without URLs, and without any value of `options` that is long enough to be a key."""
    text = _URL.sub("<url>", text)
    for value in sorted(_texts(options), key=len, reverse=True):
        if len(value) >= 6:
            text = text.replace(value, "<hidden>")
    return text[:400]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(member)
