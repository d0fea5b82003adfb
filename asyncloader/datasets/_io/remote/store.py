"""Sending and retrying the requests of one dataset."""

import os
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from threading import Thread
from typing import Any, TypeVar

from asyncloader._util import filenames, forks
from asyncloader._util.exceptions import require
from asyncloader._util.threads import ThreadPool
from asyncloader.datasets._io.remote import credentials, failures, hub, pacing
from asyncloader.datasets._io.remote.cache import Cache
from asyncloader.datasets._io.remote.urls import Location
from asyncloader.errors import DownloadError, LoaderError, OptionError, OptionTypeError, UsageError

_T = TypeVar("_T")
_R = TypeVar("_R")
_MOST_CLIENTS = 64  # Each query, such as a signature, needs a client of its own.
_CLASSES = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}
# obstore's own limit is on the whole request, which a large object on a slow line would exceed.
_TIMEOUTS = {"read_timeout": "30s", "timeout": "1day"}

# obstore's threads start once, and a forked child would wait for ever for those of its parent.
_started_in: int | None = None


class PinnedOptions(dict[str, Any]):
    """`storage_options` whose stores share the commit of each revision on the Hub."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self.repositories: dict[tuple[str, str], hub.Repository] = {}


class Store:
    """The clients, threads and cache of one dataset. Nothing in it belongs to an event loop.

    It pickles as its settings, keys included, and its commits on the Hub. It starts anew where it
    is loaded.
    """

    def __init__(self, options: Mapping[str, Any] | None, cache: Cache | None) -> None:
        options = {} if options is None else options
        for name, value in [("storage_options", options), *_nested(options)]:
            if not isinstance(value, Mapping):
                raise OptionTypeError(f"{name} must be a dict, not a {type(value).__name__}.")
        self._options = {name: value for name, value in options.items() if value is not None}
        self._settings = {**self._options.get("config", {}), **self._options}
        self.cache = cache
        self._retries = pacing.Retries(self._options.get("retry_config", {}))
        self._limiter = pacing.RequestLimiter()
        self._clients: OrderedDict[tuple[str, bool], Any] = OrderedDict()
        self._repositories = options.repositories if isinstance(options, PinnedOptions) else {}
        self._connecting = forks.lock()
        self._for_files = ThreadPool("remote-files", pacing.MOST_REQUESTS)
        self._for_requests = ThreadPool("remote", pacing.MOST_REQUESTS)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._options, self.cache), {"_repositories": self._repositories}

    def checked(self, names: Iterable[str]) -> Iterable[str]:
        """The names, unless one service's token or endpoint would be used for another."""
        if shared := [option for option in hub.OPTIONS if option in self._options]:
            names = list(names)
            if len({Location(name).on_hub for name in names if filenames.is_url(name)}) > 1:
                raise OptionError(
                    f"{shared[0]!r} in storage_options would apply both to hf:// and to the other "
                    "URLs. Make a dataset for each kind, and join them with Concat."
                )
        return names

    def pin(self, location: Location) -> None:
        """Fix the commit that an hf:// URL stands for, unless its revision already has one."""
        if (revision := (location.repository, location.revision)) not in self._repositories:
            repository = hub.Repository(location.root, self._options)
            self.each_request(lambda r: self._retry(location, r, hub.Repository.pin), [repository])
            self._repositories[revision] = repository

    def each_file(self, function: Callable[[_T], _R], items: Sequence[_T]) -> list[_R]:
        """Map concurrently, with a function that may call `each_request`."""
        return pacing.concurrently(self._for_files, function, items)

    def each_request(self, function: Callable[[_T], _R], items: Sequence[_T]) -> list[_R]:
        """Map concurrently, with a function that waits for no other thread of this store."""
        return pacing.concurrently(self._for_requests, function, items)

    def request(self, location: Location, call: Callable[[Any], _R], *, paged: bool = False) -> _R:
        """Run `call(client)`, which reads its answer to the end, until it succeeds or cannot.

        With `paged`, obstore does the retrying, since only it can repeat one page of a listing.
        """
        client = self._client(location, paged)
        return self.each_request(lambda call: self._retry(location, client, call), [call])[0]

    def _retry(self, location: Location, client: Any, call: Callable[[Any], _R]) -> _R:
        deadline = time.monotonic() + self._retries.timeout
        delays, attempts = self._retries.delays(), 0
        while True:
            attempts += 1
            failure = None
            entered = self._limiter.enter()
            try:
                if pacing.is_unwanted():
                    raise DownloadError(f"The read of {location.path!r} was given up.")
                return call(client)
            except (LoaderError, MemoryError):
                raise
            except Exception as error:
                failure = failures.Failure(error, self._options)
            finally:
                self._limiter.leave(entered, throttled=failure is not None and failure.throttled)
            delay = next(delays, None) if failure.transient else None
            if delay is None or time.monotonic() + delay > deadline or pacing.is_unwanted(delay):
                raise failure.error(location.path, attempts)

    def service(self) -> list[str]:
        """The settings that tell apart two buckets of one name."""
        endings = ("endpoint", "endpoint_url", "base_url", "account_name")
        return sorted(str(v) for k, v in self._settings.items() if k.lower().endswith(endings))

    def release(self) -> list[Thread]:
        """Close idle connections and end idle threads. Reads in flight finish."""
        self._clients.clear()
        return [*self._for_files.dismiss(), *self._for_requests.dismiss()]

    def _client(self, location: Location, paged: bool) -> Any:
        if not location.on_hub:
            return self._obstore_client(location, paged, self._options)
        options = {name: value for name, value in self._options.items() if name not in hub.OPTIONS}

        def connect(target: Location, headers: Mapping[str, str]) -> Any:
            given = options.get("client_options", {})
            ours = {**given, "default_headers": {**given.get("default_headers", {}), **headers}}
            return self._obstore_client(target, False, {**options, "client_options": ours})

        _check_process(location)
        return hub.Client(self._repositories[location.repository, location.revision], connect)

    def _obstore_client(self, location: Location, paged: bool, options: Mapping[str, Any]) -> Any:
        _check_process(location)
        with self._connecting:
            if (client := self._clients.get(key := (location.root, paged))) is None:
                client = self._clients[key] = self._connect(location, paged, options)
                with suppress(KeyError):  # `release` takes no lock.
                    while len(self._clients) > _MOST_CLIENTS:
                        self._clients.popitem(last=False)
        return client

    def _connect(self, location: Location, paged: bool, options: Mapping[str, Any]) -> Any:
        stores = require("obstore.store", purpose="Remote data", install="obstore")
        # `stores.from_url` would take some https URLs for buckets, and look for their keys.
        kind = getattr(stores, _CLASSES.get(location.scheme, "HTTPStore"))
        client_options = {
            "allow_http": location.scheme != "https",
            **_TIMEOUTS,
            **options.get("client_options", {}),
        }
        retry_config = self._retries.for_obstore() if paged else {"max_retries": 0}
        ours = {"client_options": client_options, "retry_config": retry_config}
        if location.scheme == "s3":
            ours |= credentials.for_s3(location.path, self._settings)
        try:
            return kind.from_url(location.root, **{**options, **ours})
        except Exception as error:
            cause = failures.scrub(str(error).partition("\n")[0], options)
        raise OptionError(f"obstore refuses {location.path!r} or its storage_options: {cause!r}.")


def _check_process(location: Location) -> None:
    global _started_in
    if _started_in not in (None, os.getpid()):
        raise UsageError(
            f"{location.path!r} cannot be read in a process that was forked after its parent "
            'used remote data. Pass executor="process" for a loader\'s workers, and start '
            "other processes with multiprocessing's 'spawn' method."
        )
    _started_in = os.getpid()


def _nested(options: Any) -> list[tuple[str, Any]]:
    names = ("config", "client_options") if isinstance(options, Mapping) else ()
    return [(name, options[name]) for name in names if options.get(name) is not None]
