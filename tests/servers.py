"""MinIO and OpenSSH on loopback, each with a small disk of its own. Use them in tools/offline."""

import os
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.helpers import ROOT, until

PROGRAMS = ROOT / "build/servers/bin"
KEY, SECRET = "tunebook-tests", "made-up-for-these-tests-7Qx2"


def is_listening(port):
    with suppress(OSError):
        socket.create_connection(("127.0.0.1", port)).close()
        return True
    return False


def kill_family(pid):
    """Ends a process and all below it at one moment, as the loss of a machine does."""
    with suppress(psutil.NoSuchProcess):
        (parent := psutil.Process(pid)).suspend()
        for process in (*parent.children(recursive=True), parent):
            with suppress(psutil.NoSuchProcess):
                process.kill()


class Server:
    """`url` is a folder there, and `environment` what a client needs. `disk` is its storage."""

    def __init__(self, folder, size="3g"):
        assert os.environ.get("TUNEBOOK_OFFLINE"), "cloud clients look for metadata addresses"
        self.folder, self.process = folder, None
        (folder / "disk").mkdir(parents=True)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        mount = f'mount -t tmpfs -o size={size} none "$0" && echo && exec cat'
        self._mount = subprocess.Popen(
            ["unshare", "--mount", "sh", "-c", mount, folder / "disk"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._mount.stdout.readline()
        self.disk = Path(f"/proc/{self._mount.pid}/root{folder}/disk")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._mount.communicate()

    def start(self):
        command, environment = self.command()
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                ["nsenter", f"--mount=/proc/{self._mount.pid}/ns/mnt", *command],
                env=os.environ | environment,
                stdout=log,
                stderr=log,
            )
        until(lambda: self.process.poll() is not None or is_listening(self.port))
        assert self.process.poll() is None, (self.folder / "log").read_text()

    def stop(self):
        kill_family(self.process.pid)
        self.process.wait()

    @contextmanager
    def frozen(self):
        """Its connections stay open, and nothing answers."""
        parent = psutil.Process(self.process.pid)
        family = [parent, *parent.children(recursive=True)]
        for number in (signal.SIGSTOP, signal.SIGCONT):
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
            if number == signal.SIGSTOP:
                yield

    @contextmanager
    def full(self):
        mount = ["nsenter", f"--mount=/proc/{self._mount.pid}/ns/mnt", "mount", "-o"]
        facts = os.statvfs(self.disk)
        used, whole = facts.f_blocks - facts.f_bfree + 1024, facts.f_blocks
        subprocess.run([*mount, f"remount,nr_blocks={used}", self.folder / "disk"], check=True)
        with suppress(OSError), (self.disk / "filler").open("wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        yield
        subprocess.run([*mount, f"remount,nr_blocks={whole}", self.folder / "disk"], check=True)


class Bucket(Server):
    def __init__(self, folder):
        super().__init__(folder)
        (self.disk / "bucket").mkdir()
        self.url = "s3://bucket"
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def command(self):
        settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        settings |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "HOME": str(self.folder)}
        address = f"--address=127.0.0.1:{self.port}"
        return [PROGRAMS / "minio", "server", "--quiet", address, self.folder / "disk"], settings

    def start(self):
        super().start()
        until(self._is_ready)

    def _is_ready(self):
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(b"GET /minio/health/cluster HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
            return b" 200 " in connection.recv(20)

    def is_receiving(self):
        """Whether a file that is too large for its own metadata is half way in."""
        with suppress(OSError):
            return any(self.disk.glob(".minio.sys/tmp/[!.]*/*/part.*"))


class Host(Server):
    """It runs as "nobody", so that it needs no privileges. `home` is the client's."""

    def __init__(self, folder):
        super().__init__(folder)
        self.home, keys = folder / "home", folder / "home/.ssh"
        keys.mkdir(parents=True)
        for path in (folder / "host_key", keys / "id_ed25519"):
            keygen = [PROGRAMS / "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path]
            subprocess.run(keygen, check=True)
        known = f"[127.0.0.1]:{self.port} {(folder / 'host_key.pub').read_text()}"
        (keys / "known_hosts").write_text(known)
        self.root = f"ssh://nobody@127.0.0.1:{self.port}"
        self.url, self.environment = f"{self.root}/~", {"HOME": str(self.home)}

    def command(self):
        settings = {
            **{"ListenAddress": f"127.0.0.1:{self.port}", "HostKey": self.folder / "host_key"},
            "AuthorizedKeysFile": self.home / ".ssh/id_ed25519.pub",
            "Subsystem": f"sftp internal-sftp -d {self.folder / 'disk'}",
            **{"StrictModes": "no", "PasswordAuthentication": "no", "PidFile": "none"},
            **{"PerSourcePenalties": "no", "KbdInteractiveAuthentication": "no"},
        }
        options = [f"-o{key}={value}" for key, value in settings.items()]
        nobody = ["unshare", "--map-user=65534", "--map-group=65534"]
        return [*nobody, PROGRAMS / "sshd", "-D", "-e", "-f", "/dev/null", *options], {}

    def is_receiving(self):
        with suppress(OSError):
            return any(self.disk.glob("*/_checkpoints/.*.partial"))
