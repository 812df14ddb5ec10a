"""A folder in a bucket, on an ssh host or on a drive. Nothing else imports fsspec."""

import errno
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tunebook import urls
from tunebook.errors import TunebookError, require
from tunebook.redaction import redact
from tunebook.runs import atomic

_SSH = ("ssh", "sftp")
# Where a file appears only once it is whole, and folders need no making.
_BUCKETS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "oci", "r2")
_AT_ONCE = 8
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

    size: int
    modified: int  # in nanoseconds, by the clock of the machine that trained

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
        self._guard = threading.Lock()
        if self._scheme in _SSH:
            require("ssh", f"{url}: ssh", "sshfs")
        elif self._scheme in ("s3", "s3a"):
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
                    shutil.copyfileobj(source, file, 8 << 20)

    def create(self) -> None:
        """Makes the folder. Nothing else does, or a drive that is unmounted would be replaced by
        the disk beneath it. A bucket is never made, since a misspelt one should fail."""
        if self._scheme not in _BUCKETS:
            with self._using("", is_writing=True) as (system, path):
                system.makedirs(path, exist_ok=True)

    def write(self, name: str, content: bytes | Path) -> None:
        """Replaces a file, which is whole at every moment."""
        with self._using(name, is_writing=True) as (system, path):
            is_bytes = isinstance(content, bytes)
            send = system.pipe_file if is_bytes else lambda to, file: system.put_file(str(file), to)
            if self.is_a_drive:
                self._write_to_drive(Path(path), content)
            elif self._scheme in _BUCKETS:
                send(path, content)
            else:
                folder, base = os.path.split(path)
                partial = f"{folder}/.{base}.partial"
                try:
                    if self._scheme not in _SSH:  # sshfs makes a folder when it finds none
                        system.makedirs(folder, exist_ok=True)
                    send(partial, content)
                    system.mv(partial, path)
                except Exception:
                    with suppress(Exception):  # on a full disk, it would keep the heartbeat out
                        system.rm_file(partial)
                    raise

    def _write_to_drive(self, path: Path, content: bytes | Path) -> None:
        if not os.path.isdir(self.url):
            raise OSError("its folder is gone; is the drive mounted?")
        try:
            if isinstance(content, bytes):
                atomic.write(path, content)
            else:
                atomic.copy(content, path)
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
                connection = self._connection = self._connection or self._connect()
            yield connection[0], f"{connection[1]}/{name}".rstrip("/")
        except Exception as error:  # each library has its own
            if (
                isinstance(error, FileNotFoundError | NotADirectoryError)
                and connection
                and not is_writing
            ):
                raise AbsentError(f"{self.url}/{name}: is gone") from None
            if getattr(error, "errno", 0) == errno.ENOSPC and not is_writing:
                raise  # the disk that is being downloaded to
            if self._scheme not in _BUCKETS and self._connection is connection:
                self._connection = None  # which does not mend itself
            raise UnreachableError(self.url, self._explain(error)) from None

    def _connect(self) -> tuple[Any, str]:
        import fsspec

        if self.is_a_drive:
            return fsspec.filesystem("file"), self.url
        options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
        given = fsspec.config.conf.get(self._scheme, {})
        if self._scheme in _SSH:
            return _connect_to_host(self.url, given)
        if self._scheme in ("s3", "s3a"):  # which would try for a minute before it said a word
            retries = {"retries": {"total_max_attempts": 2}}
            options["config_kwargs"] = retries | given.get("config_kwargs", {})
        system, root = fsspec.url_to_fs(self.url, **options)
        return system, root

    def _explain(self, error: Exception) -> str:
        cause = redact(getattr(error, "strerror", None) or str(error) or type(error).__name__)
        if type(error).__name__ == "HostKeyNotVerifiable":
            return f"{cause}. Connect once with `ssh`, which shows the key and keeps it"
        if self._scheme in _SSH and cause == "Failure":  # all that OpenSSH says of a full disk
            return "the host could not write a file; its disk may be full"
        return " ".join(cause.split())[:500]


def _connect_to_host(url: str, given: dict[str, Any]) -> tuple[Any, str]:
    import asyncssh
    from sshfs import SSHFileSystem

    address = SSHFileSystem._get_kwargs_from_urls(url)
    # sshfs checks no host key unless it is told to. () means the user's own known hosts.
    options = {"connect_timeout": 20, "keepalive_interval": 10, **given, **address}
    options["known_hosts"] = given.get("known_hosts") or ()
    if asyncssh.SSHClientConnectionOptions(**{"config": (), **options}).known_hosts is None:
        raise PermissionError("its key cannot be checked, since UserKnownHostsFile is none")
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
