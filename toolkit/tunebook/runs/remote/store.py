"""A folder in a bucket, on an ssh host or on a drive. Nothing else imports fsspec."""

import errno
import io
import json
import os
import secrets
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import Field

from tunebook import urls
from tunebook.errors import TunebookError, require
from tunebook.redaction import redact
from tunebook.runs import atomic

_SSH, _S3 = ("ssh", "sftp"), ("s3", "s3a")
# Where a file appears only once it is whole, and folders need no making.
_BUCKETS = (*_S3, "gs", "gcs", "az", "abfs", "abfss", "oss", "oci", "r2")
_AT_ONCE = 8
_SLOWEST = 250_000  # bytes a second, below which an upload first counts as stuck
Item = TypeVar("Item")
Result = TypeVar("Result")


class UnreachableError(TunebookError):
    """A store has failed, and may work at the next try."""

    def __init__(self, url: str, cause: str) -> None:
        super().__init__(f"{url}: {cause}")
        self.cause = cause


class AbsentError(TunebookError):
    """A store has no such file."""


class Version(NamedTuple):
    """What tells one content of a file from the next."""

    size: Annotated[int, Field(ge=0)]
    modified: Annotated[int, Field(ge=0, lt=1 << 63)]  # nanoseconds, by the trainer's clock

    @classmethod
    def of(cls, facts: os.stat_result) -> "Version":
        return cls(facts.st_size, facts.st_mtime_ns)


class Store:
    """Names are relative to the folder. A file that is absent raises AbsentError, and any
    other failure UnreachableError. Threads may share one."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.is_a_drive = not urls.is_url(url)
        self._scheme = "file" if self.is_a_drive else url.partition(":")[0]
        self._connection: tuple[Any, str] | None = None
        self._surroundings: object = None  # in which that was made
        self._guard, self._slowest = threading.Lock(), float(_SLOWEST)
        if self._scheme in _SSH:
            require("ssh", f"{url}: ssh", "sshfs")
        elif self._scheme in _S3:
            require("s3", f"{url}: S3", "s3fs")

    def read(self, name: str, start: int, end: int) -> bytes:
        """Returns these bytes of a file, or as many as it has."""
        with self._using(name) as (system, path):
            if self._scheme not in _BUCKETS:  # sshfs's `cat_file` takes no range
                with system.open(path, "rb") as file:
                    file.seek(start)
                    return bytes(file.read(end - start))
            try:
                return bytes(system.cat_file(path, start=start, end=end))
            except OSError as error:
                if error.errno != errno.EINVAL or system.size(path) > start:
                    raise
                return b""

    def find(self, name: str, limit: int) -> bytes | None:
        """Returns the start of a file, or None if there is no such file."""
        with suppress(AbsentError):
            return self.read(name, 0, limit)
        return None

    def listing(self, folder: str = "") -> dict[str, Version]:
        """Returns what a folder holds, which is nothing if it does not exist."""
        with suppress(AbsentError), self._using(folder) as (system, path):
            found = {}
            for entry in system.ls(path, detail=True):
                if (name := entry["name"].rstrip("/")) != path:
                    with suppress(FileNotFoundError):
                        is_link = entry["type"] == "link"
                        found[os.path.basename(name)] = _version(
                            system.info(name) if is_link else entry
                        )
            return found
        return {}

    def size(self, name: str) -> int:
        with suppress(AbsentError), self._using(name) as (system, path):
            return int(system.size(path))
        return 0

    def download(self, name: str, target: Path) -> None:
        with atomic.replacing(target) as file, self._using(name) as (system, path):
            if self._scheme in _BUCKETS:
                system.get_file(path, file.name)
            else:
                with system.open(path, "rb") as source:
                    # Over ssh, a read past the end costs a request for every block of it.
                    size = source.seek(0, os.SEEK_END)
                    source.seek(0)
                    while chunk := source.read(min(size - file.tell(), 4 << 20)):
                        file.write(chunk)

    def create(self) -> None:
        """Makes the folder. Nothing else does, or a drive that is unmounted would be replaced by
        the disk beneath it. A bucket is never made, since a misspelt one should fail."""
        if self._scheme not in _BUCKETS:
            with self._using("", is_writing=True) as (system, path):
                system.makedirs(path, exist_ok=True)

    def write(
        self, name: str, content: bytes | Path, confirm: Callable[[], object] = lambda: None
    ) -> None:
        """Replaces a file, which is whole at every moment. `confirm` may raise to leave the old
        one. It is called as late as the store allows, which for a bucket is before the upload."""
        with self._using(name, is_writing=True) as (system, path):
            if self.is_a_drive:
                self._write_to_drive(Path(path), content, confirm)
            elif self._scheme in _BUCKETS:
                confirm()
                self._send(system, path, content)
            else:
                folder, base = os.path.split(path)
                partial = f"{folder}/.{base}.{secrets.token_hex(4)}{atomic.PARTIAL}"
                try:
                    if self._scheme not in _SSH:  # sshfs makes a folder when it finds none
                        system.makedirs(folder, exist_ok=True)
                    self._send(system, partial, content)
                    confirm()
                    system.mv(partial, path)
                except Exception:
                    with suppress(Exception):  # on a full disk, it would keep the heartbeat out
                        system.rm_file(partial)
                    raise

    def _send(self, system: Any, path: str, content: bytes | Path) -> None:
        """No library has a time limit on sending. Ours doubles when it is met, for a slow link."""
        size = len(content) if isinstance(content, bytes) else content.stat().st_size
        limit = {"timeout": 60 + size / self._slowest} if system.async_impl else {}
        try:
            if isinstance(content, bytes):
                system.pipe_file(path, content, **limit)
            else:  # sshfs would send a link, and not its file
                system.put_file(os.path.realpath(content), path, **limit)
        except TimeoutError:
            self._slowest /= 2
            raise OSError("an upload was stuck") from None

    def _write_to_drive(
        self, path: Path, content: bytes | Path, confirm: Callable[[], object]
    ) -> None:
        if not os.path.isdir(self.url):
            raise OSError("its folder is gone; is the drive mounted?")
        try:
            with (
                io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as source,
                atomic.replacing(path) as file,
            ):
                shutil.copyfileobj(source, file, 8 << 20)
                confirm()
        except TunebookError as error:
            raise error.__cause__ or error from None

    def remove(self, name: str) -> None:
        with suppress(AbsentError), self._using(name) as (system, path):
            system.rm_file(path)

    @contextmanager
    def _using(self, name: str, is_writing: bool = False) -> Iterator[tuple[Any, str]]:
        """Yields the file system, and the path of a name in it."""
        connection = None
        try:
            with self._guard:
                # A connection survives no fork, and keeps the credentials that it began with.
                surroundings = os.getpid(), dict(os.environ), repr(_options(self._scheme))
                if not self._connection or surroundings != self._surroundings:
                    self._connection, self._surroundings = self._connect(), surroundings
                connection = self._connection
            yield connection[0], f"{connection[1]}/{name}".rstrip("/")
        except TunebookError:
            raise
        except Exception as error:  # each library has its own
            if connection and not is_writing:
                if isinstance(error, FileNotFoundError | NotADirectoryError):
                    raise AbsentError(f"{self.url}/{name}: is gone") from None
                if getattr(error, "errno", 0) == errno.ENOSPC:  # of the disk that a download fills
                    raise
            if self._connection is connection:
                self._connection = None
            raise UnreachableError(self.url, self._explain(error)) from None

    def _connect(self) -> tuple[Any, str]:
        import fsspec

        if self.is_a_drive:
            return fsspec.filesystem("file"), self.url
        given = _options(self._scheme)
        if self._scheme in _SSH:
            return _connect_to_host(self.url, given)
        options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
        if self._scheme in _S3:
            # It would try for a minute before it said a word, and hold 500 MB of a large file.
            retries = {"retries": {"total_max_attempts": 2}}
            options["config_kwargs"] = retries | given.get("config_kwargs", {})
            options["max_concurrency"] = given.get("max_concurrency", 4)
        system, root = fsspec.url_to_fs(self.url, **options)
        return system, root

    def refuse_unsendable_options(self) -> None:
        """Raises if fsspec has options for this store that another process cannot be given."""
        try:
            json.dumps(_options(self._scheme), default=os.fspath)
        except TypeError:
            raise TunebookError(
                f"{self.url}: fsspec.config.conf has an object for it, which cannot be passed to "
                "the process that uploads; give it texts and numbers, or use the usual files"
            ) from None

    def _explain(self, error: Exception) -> str:
        cause = redact(getattr(error, "strerror", None) or str(error) or type(error).__name__)
        if type(error).__name__ == "HostKeyNotVerifiable":
            return f"{cause}. Connect once with `ssh`, which shows the key and keeps it"
        if self._scheme in _SSH and cause == "Failure":  # all that OpenSSH says of a full disk
            return "the host could not write a file; its disk may be full"
        return " ".join(cause.split())[:500]


def _options(scheme: str) -> dict[str, Any]:
    """Returns those of the user's own fsspec config."""
    import fsspec

    return dict(fsspec.config.conf.get(scheme, {}))


def _connect_to_host(url: str, given: dict[str, Any]) -> tuple[Any, str]:
    import asyncssh
    from sshfs import SSHFileSystem

    address = SSHFileSystem._get_kwargs_from_urls(url)
    options = {"connect_timeout": 20, "keepalive_interval": 10, **given, **address}
    if not given.get("known_hosts"):  # sshfs would check no host's key
        paths = given.get("config", ())
        config = asyncssh.SSHClientConnectionOptions(config=paths, **address).config
        files = [
            *config.get("UserKnownHostsFile", ["~/.ssh/known_hosts"]),
            *config.get("GlobalKnownHostsFile", ["/etc/ssh/ssh_known_hosts"]),
        ]
        found = filter(os.path.isfile, map(os.path.expanduser, files))
        options["known_hosts"] = asyncssh.read_known_hosts(list(found))
    return SSHFileSystem(skip_instance_cache=True, **options), SSHFileSystem._strip_protocol(url)


def _version(entry: dict[str, Any]) -> Version:
    times = (entry.get(key) for key in ("mtime", "LastModified", "last_modified"))
    when: Any = next(filter(None, times), 0)
    seconds = when.timestamp() if hasattr(when, "timestamp") else when
    return Version(int(entry["size"] or 0), int(seconds * 1e9))


def in_parallel(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yields the results in order. A transfer of a small file is mostly waiting."""
    if len(items := list(items)) < 2:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        yield from pool.map(function, items)
