"""The tierlog binary, run as a user runs it."""

import json
import os
import shutil
import signal
import ssl
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import psutil

from . import HOST, ROOT, web
from .minio import ACCESS_KEY, REGION, SECRET_KEY, Bucket
from .ports import free_port, release_port
from .raw import RawClient, checked
from .security import Login
from .wait import wait_until

# The exit status of a stop that could not put everything into the bucket.
NOT_UPLOADED = 75


def binary() -> Path:
    path = Path(os.environ.get("TIERLOG_TEST_BINARY") or ROOT / "target/release/tierlog")
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing: use tests/run, or set TIERLOG_TEST_BINARY")
    return path.resolve()


def environment() -> dict[str, str]:
    """This process's environment, with the test credentials in place of the user's own."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("AWS_", "TIERLOG_")) and not name.upper().endswith("_PROXY")
    }
    return inherited | {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": REGION,
    }


class HttpError(Exception):
    def __init__(self, status: int, body: str) -> None:
        super().__init__(f"HTTP {status}: {body}")
        self.status = status
        self.body = body


class Tierlog:
    """One server. Its ports and directories outlast restarts; its attributes apply at each start.

    Without a `bucket` it uses the default one, a folder under `directory`. `wrapper` is a command
    that runs the server as its only child, such as strace. None in `env` unsets a variable.
    With an `admin` the listener is SASL_PLAINTEXT, and the methods log in as that user.
    """

    def __init__(
        self,
        directory: Path,
        bucket: Bucket | None = None,
        settings: Mapping[str, object] | None = None,
        *,
        data_dirs: int = 1,
        args: Sequence[str] = (),
        env: Mapping[str, str | None] | None = None,
        wrapper: Sequence[str] = (),
        admin: Login | None = None,
    ) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.program = binary()
        self.directory = directory
        self.bucket = bucket
        self.settings = dict(settings or {})
        self.data_dirs = [directory / f"data-{number}" for number in range(data_dirs)]
        self.args = list(args)
        self.env = dict(env or {})
        self.wrapper = list(wrapper)
        self.admin = admin
        # With this, the HTTP listener uses TLS.
        self.https: ssl.SSLContext | None = None
        self.port, self.http_port = free_port(), free_port()
        self.address = f"{HOST}:{self.port}"
        self.http_address = f"{HOST}:{self.http_port}"
        self.starts = 0
        self._process: subprocess.Popen[bytes] | None = None
        self._client: RawClient | None = None

    def command(self) -> list[str]:
        listener = ("SASL_PLAINTEXT://" if self.admin else "") + self.address
        http = ("https://" if self.https else "") + self.http_address
        command = [str(self.program), "serve", "--listen", listener, "--http", http]
        for path in self.data_dirs:
            command += ["--data-dir", str(path)]
        if self.bucket:
            command += ["--bucket", self.bucket.url, "--s3-endpoint", self.bucket.endpoint]
        for name, value in self.settings.items():
            text = str(value).lower() if isinstance(value, bool) else value
            command += ["--set", f"{name}={text}"]
        return command + self.args

    def spawn(self) -> subprocess.Popen[bytes]:
        """Starts the process without waiting for it."""
        if self.running:
            raise RuntimeError("the server is already running")
        self.starts += 1
        env: dict[str, str | None] = dict(environment())
        if self.admin:
            env["TIERLOG_ADMIN_USER"] = self.admin.user
            env["TIERLOG_ADMIN_PASSWORD"] = self.admin.password
        env |= self.env
        with self._output("out").open("wb") as out, self._output("err").open("wb") as err:
            self._process = subprocess.Popen(
                self.wrapper + self.command(),
                cwd=self.directory,
                env={name: value for name, value in env.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )
        return self._process

    def start(self, timeout: float = 60) -> Self:
        self.spawn()
        return self.wait_ready(timeout)

    def wait_ready(self, timeout: float = 60) -> Self:
        def ready() -> bool:
            if not self.running:
                raise RuntimeError(f"tierlog exited with {self.status}:\n{self.logs()}")
            return web.answers_ok(self.http_address, "/ready", self.https)

        try:
            wait_until(ready, "tierlog to be ready", timeout, interval=0.01)
        except BaseException:
            self.kill()
            raise
        return self

    def failed_start(self, timeout: float = 20) -> str:
        """Expects a start to be refused, and returns the sentence that says why."""
        self.spawn()
        return self.failure(timeout)

    def failure(self, timeout: float = 30) -> str:
        """Waits for the server to give up, and returns the sentence that says why."""
        if not self._process:
            raise RuntimeError("the server was never started")
        try:
            status = self._process.wait(timeout)
        finally:
            self.kill()
        last_line = self.logs().rstrip().rpartition("\n")[2]
        if status != 1 or not last_line.startswith("error: "):
            raise AssertionError(f"expected status 1 and an error, got {status}:\n{self.logs()}")
        return last_line.removeprefix("error: ")

    def stop(
        self, how: signal.Signals = signal.SIGTERM, timeout: float = 60, uploads: bool | None = True
    ) -> None:
        """Stops cleanly, and insists on the exit status that says whether everything was uploaded.

        With None, either will do.
        """
        if not self._process or not self.running:
            raise RuntimeError(f"the server is not running:\n{self.logs()}")
        os.kill(self.pid, how)
        try:
            status = self._process.wait(timeout)
        finally:
            self.kill()
        if status not in {True: [0], False: [NOT_UPLOADED], None: [0, NOT_UPLOADED]}[uploads]:
            raise AssertionError(f"tierlog stopped with status {status}:\n{self.logs()}")

    def kill(self) -> None:
        """kill -9, if it is running."""
        if self._process and self.running:
            os.kill(self.pid, signal.SIGKILL)
            self._process.wait()
        if self._client:
            self._client.close()
            self._client = None

    def restart(self, kill: bool = False, uploads: bool | None = True) -> None:
        if kill:
            self.kill()
        else:
            self.stop(uploads=uploads)
        self.start()

    def lose_disk(self) -> None:
        """kill -9, and the data directories are gone."""
        self.kill()
        for path in self.data_dirs:
            shutil.rmtree(path)

    def disk_contents(self) -> dict[Path, bytes]:
        """All files but the note that the disk is superseded."""
        files = (path for root in self.data_dirs for path in root.rglob("*") if path.is_file())
        return {path: path.read_bytes() for path in files if path.name != "fenced.state"}

    def close(self) -> None:
        self.kill()
        release_port(self.port)
        release_port(self.http_port)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def status(self) -> int | None:
        """The exit status of the latest start."""
        return self._process.poll() if self._process else None

    @property
    def pid(self) -> int:
        if not self._process:
            raise RuntimeError("the server was never started")
        children = psutil.Process(self._process.pid).children() if self.wrapper else []
        return children[0].pid if children else self._process.pid

    @property
    def raw(self) -> RawClient:
        """A Kafka connection to the present process, for one thread."""
        self._client = self._client or self.connect(self.admin)
        return self._client

    def connect(self, login: Login | None = None) -> RawClient:
        return RawClient(self.address, login=login)

    def peak_memory(self) -> int:
        """The most bytes ever resident (Linux), or those resident now (elsewhere)."""
        status = Path(f"/proc/{self.pid}/status")
        if status.exists():
            return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
        return int(psutil.Process(self.pid).memory_info().rss)

    def _output(self, stream: str, start: int | None = None) -> Path:
        return self.directory / f"start-{start or self.starts}.{stream}"

    def banner(self) -> str:
        """Standard output of the latest start."""
        return self._output("out").read_text(errors="replace")

    def logs(self) -> str:
        """Standard error of the latest start."""
        return self._output("err").read_text(errors="replace")

    def all_logs(self) -> str:
        paths = (self._output("err", start) for start in range(1, self.starts + 1))
        return "".join(path.read_text(errors="replace") for path in paths)

    def http(self, method: str, path: str, timeout: float = 60) -> bytes:
        status, body = web.request(
            self.http_address, method, path, timeout, login=self.admin, tls=self.https
        )
        if status != 200:
            raise HttpError(status, body.decode(errors="replace"))
        return body

    def get(self, path: str) -> Any:
        return json.loads(self.http("GET", path))

    def post(self, path: str, timeout: float = 120) -> Any:
        return json.loads(self.http("POST", path, timeout))

    def flush(self, topic: str | None = None) -> Any:
        return self.post(f"/v1/topics/{topic}/flush" if topic else "/v1/flush")

    def partitions(self, topic: str) -> list[dict[str, Any]]:
        return list(self.get(f"/v1/topics/{topic}")["partitions"])

    def partition(self, topic: str, index: int = 0) -> dict[str, Any]:
        return self.partitions(topic)[index]

    def partition_dir(self, topic: str, index: int = 0) -> Path:
        (path,) = (p for d in self.data_dirs if (p := d / f"{topic}-{index}").is_dir())
        return path

    def segment_files(self, topic: str, suffix: str = ".log", index: int = 0) -> list[Path]:
        return sorted(self.partition_dir(topic, index).glob(f"[0-9]*{suffix}"))

    def wal_files(self) -> list[Path]:
        return sorted(path for each in self.data_dirs for path in each.glob("tierlog.wal.?"))

    def wait_uploaded(self, topic: str) -> None:
        """Waits, without a flush, until every closed segment is in the bucket."""

        def drained() -> bool:
            # A partition's last segment is its active one.
            return all(
                p["tiered_end_offset"] >= int(self.segment_files(topic, index=i)[-1].stem)
                for i, p in enumerate(self.partitions(topic))
            )

        wait_until(drained, f"the uploads of {topic}", timeout=60)

    def wait_restorable(self, timeout: float = 30) -> None:
        """Waits, without a flush, for a restore point with all that this node has committed."""
        wait_until(
            lambda: self.get("/v1/status")["restore_point_age_ms"] == 0, "a restore point", timeout
        )

    def offload(self, topic: str) -> None:
        """Leaves all that the topic holds in the bucket alone. What follows stays on disk."""
        checked(self.raw.alter(topic, {"local.retention.bytes": 0}))
        self.flush(topic)
        if kept := [p for p in self.partitions(topic) if p["local_start_offset"] < p["end_offset"]]:
            raise AssertionError(f"a flush left records on disk: {kept}")
        checked(self.raw.alter(topic, {"local.retention.bytes": -2}))

    def metrics(self) -> dict[str, float]:
        """Samples by their full name, such as `tierlog_local_bytes{topic="t"}`."""
        lines = self.http("GET", "/metrics").decode().splitlines()
        samples = (line.rpartition(" ") for line in lines if line and not line.startswith("#"))
        return {name: float(value) for name, _, value in samples}

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples that have these labels. There must be one."""
        values = [
            value
            for sample, value in self.metrics().items()
            if sample.partition("{")[0] == name
            and all(f'{label}="{text}"' in sample for label, text in labels.items())
        ]
        if not values:
            raise KeyError(f"/metrics has no {name} with {labels}")
        return sum(values)
