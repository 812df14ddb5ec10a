"""What goes on beside training: the heartbeat, and minding the process that uploads."""

import os
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tunebook.errors import tell, warn
from tunebook.launch import upload_process
from tunebook.launch.interpreter import python
from tunebook.runs import heartbeat, status
from tunebook.runs.metrics import Log
from tunebook.runs.status import Upload


@contextmanager
def tending(folder: Path, url: str | None) -> Iterator[None]:
    """Keeps a locked run's heart beating and its mirror up to date. It ends with the last upload,
    and warns if that failed."""
    place, ended = heartbeat.mark(folder), threading.Event()
    heartbeat.write(folder, place)
    uploads = _Uploads(folder, url, place) if url else None

    def beat() -> None:
        while not ended.wait(heartbeat.interval()):
            heartbeat.write(folder, place)
            if uploads:
                uploads.watch()

    thread = threading.Thread(target=beat, name="tunebook-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        try:
            if uploads:
                uploads.finish()
        finally:
            ended.set()
            thread.join()


class _Uploads:
    """The trainer's end of the uploading process."""

    def __init__(self, folder: Path, url: str, place: str) -> None:
        self._folder, self._url, self._place = folder, url, place
        self._guard, self._is_ending, self._was_failing = threading.Lock(), False, False
        self._log = Log(folder)
        self._process: subprocess.Popen[bytes] | None = None
        self._start()

    def _start(self) -> None:
        """Starts the process if there is none, or it has crashed. A run trains without one."""
        if self._process and self._process.poll() in (None, 0, upload_process.GAVE_UP):
            return
        command, environment = python(f"from {upload_process.__name__} import main; main()")
        with suppress(OSError):
            self._process = subprocess.Popen(
                [*command, str(self._folder), self._url, self._place, str(os.getpid())],
                stdin=subprocess.PIPE,
                bufsize=0,
                env=environment,
                start_new_session=True,  # Ctrl-C has the trainer save, and that must be uploaded
            )

    def watch(self) -> None:
        with self._guard:
            if not self._is_ending:
                self._start()
        upload = status.read_upload(self._folder)
        if upload and bool(upload.error) != self._was_failing and not self._is_ending:
            self._was_failing = bool(upload.error)
            tell(upload.describe(self._log.last_step(), is_over=False))

    def finish(self) -> None:
        with self._guard:
            self._is_ending = True
            self._start()
        if process := self._process:
            try:
                try:
                    process.communicate(b"\n", timeout=5)
                except subprocess.TimeoutExpired:
                    tell(f"{self._url}: waiting for the last upload. An interrupt skips it.")
                    process.wait()
            except BaseException:
                process.kill()
                process.wait()
                self._record_failure("its last upload was interrupted")
                raise
        if not heartbeat.is_still(self._folder, self._place):
            warn(f"{self._url}: was left as it was when {self._folder} was deleted")
        elif not process or process.returncode:
            upload = self._record_failure("the process that uploads ended early")
            warn(upload.describe(self._log.last_step(), is_over=True))

    def _record_failure(self, cause: str) -> Upload:
        """Keeps any cause that the process gave itself."""
        last = status.read_upload(self._folder) or Upload(url=self._url)
        upload = last.model_copy(update={"error": last.error or cause})
        status.write_upload(self._folder, upload)
        return upload
