"""Dataset repositories on the Hugging Face Hub.

huggingface_hub finds the token, the commit, the files and where each is stored. obstore reads them.
"""

import functools
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

from asyncloader._util import forks
from asyncloader._util.exceptions import require, summary
from asyncloader.datasets._io.remote import failures
from asyncloader.datasets._io.remote.urls import Location
from asyncloader.errors import DownloadError, MissingFileError, OptionError

OPTIONS = ("endpoint", "token")  # These `storage_options` are for the Hub, and not for obstore.
_MOST_TARGETS = 1024
_TIMEOUT = 30
_EXPIRED = (400, 401, 403, 404, 410)  # Servers refuse an old signature with any of these.
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with an account that may read it."

# It gives obstore's client for a URL, which sends these further headers.
Connect = Callable[[Location, Mapping[str, str]], Any]


class _Target:
    """Where the Hub last said that a file is stored. One thread asks, and the others wait."""

    def __init__(self) -> None:
        self.location: Location | None = None
        self.lock = threading.Lock()


class Repository:
    """A revision of a repository, fixed at one commit. Its methods block and do not retry.

    It pickles with that commit, and with a token only if `options` has one.
    """

    def __init__(self, url: str, options: Mapping[str, Any], commit: str | None = None) -> None:
        self._location, self._options, self.commit = Location(url), options, commit
        headers = options.get("client_options", {}).get("default_headers", {})
        if any(name.lower() == "authorization" for name in headers):
            raise OptionError(
                f"An Authorization header for {url!r} would also go to the servers that store its "
                'files. Pass storage_options={"token": ...} instead.'
            )
        self._lock = threading.Lock()
        self._targets = functools.lru_cache(_MOST_TARGETS)(lambda key: _Target())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._location.url, self._options, self.commit)

    def pin(self) -> None:
        """Ask which commit the revision stands for now."""
        api, place = self._api, self._location
        with self._translated(place.root):
            self.commit = api.dataset_info(
                place.repository, revision=place.revision, timeout=_TIMEOUT, expand=["sha"]
            ).sha

    def files(self, folder: str | None, recursive: bool) -> list[dict[str, Any]]:
        api = self._api
        try:
            with self._translated(f"{self._location.root}/{folder or ''}", is_retried=True):
                entries = api.list_repo_tree(
                    self._location.repository,
                    folder and folder.rstrip("/"),
                    recursive=recursive,
                    revision=self.commit,
                    repo_type="dataset",
                )
                files = (entry for entry in entries if hasattr(entry, "blob_id"))
                return [{"path": f.path, "size": f.size, "e_tag": self.commit} for f in files]
        except _NoEntry:
            return []

    def target(self, key: str, refused: Location | None = None) -> Location:
        """The URL of a file's bytes. The Hub is asked once, and again if that URL is `refused`."""
        with self._lock:
            target = self._targets(key)
        with target.lock:
            if target.location is None or target.location is refused:
                target.location = self._resolve(key)
            return target.location

    def headers_for(self, target: Location) -> dict[str, str]:
        """The token goes to the Hub alone, which serves small files itself."""
        api = self._api
        if api.token and urlsplit(target.url)[:2] == urlsplit(api.endpoint)[:2]:
            return {"Authorization": f"Bearer {api.token}"}
        return {}

    def _resolve(self, key: str) -> Location:
        library, api = _library(), self._api
        with self._translated(f"{self._location.root}/{key}"):
            url = library.hf_hub_url(
                self._location.repository,
                key,
                repo_type="dataset",
                revision=self.commit,
                endpoint=api.endpoint,
            )
            # By default it may accept a description for the Xet protocol in place of a redirect.
            found = library.get_hf_file_metadata(
                url, token=api.token, timeout=_TIMEOUT, headers={"Accept": "*/*"}
            )
        return Location(found.location.replace("*", "%2A"))

    @forks.cached_property
    def _api(self) -> Any:
        library = _library()
        token = self._options.get("token", True)
        if token is True:
            token = library.get_token() or False
        if token is not False and not (isinstance(token, str) and re.fullmatch("[!-~]+", token)):
            raise OptionError("The token for the Hub must be ASCII text without spaces, or False.")
        endpoint = self._options.get("endpoint")
        return library.HfApi(endpoint=endpoint and endpoint.rstrip("/"), token=token)

    @contextmanager
    def _translated(self, path: str, *, is_retried: bool = False) -> Iterator[None]:
        """Raise our errors for the library's, which quote answers that can hold the token."""
        errors, name = _library("huggingface_hub.errors"), self._location.repository
        try:
            yield
            return
        except errors.HFValidationError:
            error: Exception = OptionError(f"{name!r} in {path!r} is not a repository's name.")
        except errors.OfflineModeIsEnabled:
            error = DownloadError(f"Could not read {path!r}, because HF_HUB_OFFLINE is set.")
        except errors.GatedRepoError:
            error = DownloadError(
                f"Could not read {path!r}, because {name!r} is gated. Ask for access on its page "
                f"on the Hub. {_LOG_IN}"
            )
        except errors.RepositoryNotFoundError:
            error = MissingFileError(
                f"The Hub has no dataset {name!r}, or it is private. Check the name in {path!r}. "
                f"If it is right: {_LOG_IN}"
            )
        except errors.RevisionNotFoundError:
            revision = self.commit or self._location.revision
            error = MissingFileError(
                f"The dataset {name!r} has no branch, tag or commit {revision!r}, which {path!r} "
                "needs. Write a slash in a branch's name as %2F."
            )
        except errors.EntryNotFoundError:
            error = _NoEntry(f"There is no file {path!r} in the commit {self.commit}.")
        except errors.HfHubHTTPError as refusal:
            status = refusal.response.status_code
            error = failures.Refused(status)
            if status in (401, 403):
                error = DownloadError(f"The Hub refuses {path!r} with status {status}. {_LOG_IN}")
        except Exception as failure:
            error = ConnectionError(failures.scrub(summary(failure), {"": self._api.token}))
        if is_retried and type(error) in (failures.Refused, ConnectionError):
            error = failures.Failure(error, self._options).error(path, 1)
        raise error from None


class _NoEntry(MissingFileError):
    """The commit has no such file or folder."""


class Client:
    """The methods of obstore's clients that we use, over a repository. The commit is the ETag."""

    def __init__(self, repository: Repository, connect: Connect) -> None:
        self._repository, self._connect = repository, connect

    def get(self, key: str, options: Mapping[str, Any] | None = None) -> Any:
        target = self._repository.target(key)
        try:
            return self._get(target, options)
        except Exception as error:
            if failures.Failure(error, {}).status not in _EXPIRED:
                raise
        return self._get(self._repository.target(key, refused=target), options)

    def _get(self, target: Location, options: Mapping[str, Any] | None) -> Any:
        client = self._connect(target, self._repository.headers_for(target))
        answer = client.get(target.key, options=options)
        meta = {**answer.meta, "e_tag": self._repository.commit}
        return SimpleNamespace(meta=meta, bytes=answer.bytes, stream=answer.stream)

    def head(self, key: str) -> None:
        self._repository.target(key)

    def list_with_delimiter(self, prefix: str | None) -> dict[str, Any]:
        return {"objects": self._repository.files(prefix, recursive=False)}

    def list(self, prefix: str | None) -> Any:
        return [self._repository.files(prefix, recursive=True)]


def _library(module: str = "huggingface_hub") -> Any:
    return require(module, purpose="An hf:// URL", install="huggingface_hub obstore")
