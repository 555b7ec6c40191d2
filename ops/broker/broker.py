"""A throwaway Apache Kafka broker on loopback, with no Docker and only the standard library.

`make kafka` runs it in the foreground on $KAFKA_PORT, or $BROKERS of them from that port up.
Tests and benchmarks use `LocalBroker` and `LocalCluster`.
The jars come through Maven where it is installed, else from Apache's release archive (or from
the mirror of it in $KAFKA_MIRROR), and are kept in the user's cache folder.
"""

import contextlib
import hashlib
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
import urllib.request
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

POM = Path(__file__).with_name("pom.xml")
VERSION = re.findall(r"<kafka.version>(.+)</kafka.version>", POM.read_text())[0]
_ARCHIVE = "https://archive.apache.org/dist/kafka"
_CLUSTER_ID = "dGlja2V0LXdvcmtlci0wMQ"
_START_TIMEOUT_S = 180
_JVM_FLAGS = (
    "-Xmx512m",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",  # the optimising compiler would cost more CPU than it saves
    "-XX:-UsePerfData",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",
)
PROPERTIES = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "auto.create.topics.enable": "false",
    # One node holds every copy.
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.num.partitions": 1,
    # Groups and transactions notice a fault in seconds.
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "group.consumer.min.session.timeout.ms": 1000,
    "group.consumer.session.timeout.ms": 6000,
    "group.consumer.min.heartbeat.interval.ms": 100,
    "group.consumer.heartbeat.interval.ms": 500,
    "group.consumer.assignment.interval.ms": 0,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 500,
    # After a kill, the node may register again only once its old session has ended.
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 3000,
    "num.network.threads": 2,
    "num.io.threads": 2,
    "background.threads": 2,
    "log.cleaner.dedupe.buffer.size": 4 << 20,
    "log.index.size.max.bytes": 1 << 20,
}
# On a busy machine, nodes would otherwise take each other for dead.
_PATIENT_PEERS = {"broker.session.timeout.ms": 6000, "controller.quorum.fetch.timeout.ms": 3000}


class BrokerUnavailableError(Exception):
    """This machine lacks something that a broker needs. The message says what."""


class LocalBroker:
    """One KRaft node in a temporary folder. `properties` override the broker's settings.

    `listeners` adds ports for secure clients, as {name: security protocol}; see `address`.
    """

    def __init__(
        self,
        port: int | None = None,
        properties: Mapping[str, object] = {},
        listeners: Mapping[str, str] = {},
        node_id: int = 1,
    ) -> None:
        self.node_id = node_id
        # Linux shares out the CPU by session. With its own, busy clients cannot starve it,
        # but a signal to the caller's process group no longer ends it.
        self.own_session = False
        self._protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", **listeners}
        self._ports = dict(zip(self._protocols, _free_ports(len(self._protocols)), strict=True))
        self.port = self._ports["PLAINTEXT"] = port or self._ports["PLAINTEXT"]
        self.bootstrap = self.address("PLAINTEXT")
        self._properties = properties
        self._folder: Path | None = None
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def address(self, listener: str) -> str:
        return f"127.0.0.1:{self._ports[listener]}"

    def start(self) -> None:
        """Return once clients are served. Data from before a `stop` or `kill` is still there."""
        self.launch()
        deadline = time.monotonic() + _START_TIMEOUT_S
        while "Kafka Server started" not in self.log():
            if not self.running or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"Kafka did not start. Its log ends:\n{self.log()[-3000:]}")
            time.sleep(0.05)

    def launch(self) -> None:
        """Begin to start, and do not wait."""
        if self.running:
            return
        _require_free(self.port)
        java = [_find_java(), *_JVM_FLAGS, "-cp", str(_jars() / "*")]
        folder = self._folder = self._folder or self._prepare_folder(java)
        with (folder / "broker.log").open("wb") as output:
            self._process = subprocess.Popen(
                [*java, "kafka.Kafka", str(folder / "server.properties")],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=self.own_session,
            )

    def stop(self) -> None:
        """Shut down cleanly, and keep the data."""
        self.thaw()
        self._signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(30)
        self.kill()

    def kill(self) -> None:
        """End it as a crash would, and keep the data."""
        self._signal(signal.SIGKILL)
        self.wait()

    def restart(self) -> None:
        self.stop()
        self.start()

    def freeze(self) -> None:
        """Keep its connections open but answer nothing, until `thaw`."""
        self._signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._signal(signal.SIGCONT)

    def wait(self, timeout_s: float | None = None) -> None:
        if self._process:
            self._process.wait(timeout_s)

    def close(self) -> None:
        """End it and delete its data."""
        self.kill()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None

    def log(self) -> str:
        return (self._folder / "broker.log").read_text(errors="replace") if self._folder else ""

    def _signal(self, number: int) -> None:
        if self._process:
            self._process.send_signal(number)

    def _prepare_folder(self, java: list[str]) -> Path:
        name = f"kafka-{VERSION}-storage-{self.node_id}"
        formatted = _cached(name, lambda into: _format(java, self.node_id, into))
        folder = Path(tempfile.mkdtemp(prefix="ticket-worker-kafka-"))
        shutil.copytree(formatted, folder / "data")
        self._write_properties(folder / "server.properties", folder / "data")
        return folder

    def _write_properties(self, path: Path, data: Path) -> None:
        properties = {
            **PROPERTIES,
            "node.id": self.node_id,
            "log.dirs": data.as_posix(),
            "listeners": ",".join(f"{name}://{self.address(name)}" for name in self._ports),
            "listener.security.protocol.map": ",".join(map(":".join, self._protocols.items())),
            "controller.quorum.voters": _voter(self),
            **self._properties,
        }
        path.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))


class LocalCluster:
    """Nodes that are each a broker and a controller, with up to three copies of every partition.

    `brokers` holds them by node ID. Of three, one may be away. Their ports count up from `port`.
    """

    def __init__(
        self, size: int = 3, port: int | None = None, properties: Mapping[str, object] = {}
    ) -> None:
        copies = min(size, 3)
        shared: dict[str, object] = {
            "default.replication.factor": copies,
            "offsets.topic.replication.factor": copies,
            "transaction.state.log.replication.factor": copies,
            "min.insync.replicas": max(1, copies - 1),
            "transaction.state.log.min.isr": max(1, copies - 1),
            **(_PATIENT_PEERS if size > 1 else {}),
            **properties,
        }
        self.brokers = {
            node_id: LocalBroker(port and port + node_id - 1, shared, node_id=node_id)
            for node_id in range(1, size + 1)
        }
        # Known only now that each has its port. They read `shared` when they start.
        shared["controller.quorum.voters"] = ",".join(map(_voter, self.brokers.values()))
        self.bootstrap = ",".join(broker.bootstrap for broker in self.brokers.values())

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        """Start those that are not running. None serves clients until most are up."""
        for broker in self.brokers.values():
            broker.launch()
        for broker in self.brokers.values():
            broker.start()

    def close(self) -> None:
        for broker in self.brokers.values():
            broker.close()


def _voter(broker: LocalBroker) -> str:
    return f"{broker.node_id}@{broker.address('CONTROLLER')}"


def _format(java: list[str], node_id: int, into: Path) -> None:
    """An empty KRaft folder. It holds no address, so every broker can start from a copy."""
    path = into.with_name("server.properties")
    LocalBroker(node_id=node_id)._write_properties(path, into)
    _run([*java, "kafka.tools.StorageTool", "format", "-t", _CLUSTER_ID, "-c", str(path)])


def free_port() -> int:
    return _free_ports(1)[0]


def _free_ports(count: int) -> list[int]:
    """Below those that the system hands out, which a client could take while a server starts."""
    ports: list[int] = []
    for port in random.SystemRandom().sample(range(10_000, 32_000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            break
    return ports


def _require_free(port: int) -> None:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise RuntimeError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. "
            "Choose another with KAFKA_PORT."
        ) from None


def _find_java() -> str:
    home = os.environ.get("JAVA_HOME")
    java = (home and shutil.which(Path(home, "bin", "java"))) or shutil.which("java")
    if java:
        banner = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
        if (major := re.search(r'version "(\d+)', banner)) and int(major[1]) >= 17:
            return java
    raise BrokerUnavailableError("Kafka needs Java 17 or newer. Install it, or set JAVA_HOME.")


def _cached(name: str, fill: Callable[[Path], None]) -> Path:
    """A folder in the cache. It appears whole or not at all, even when processes race."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ticket-worker")
    if not (cache / name).is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            draft = Path(scratch, name)
            draft.mkdir()
            fill(draft)
            try:
                draft.rename(cache / name)
            except OSError:
                if not (cache / name).is_dir():
                    raise
    return cache / name


def _jars() -> Path:
    return _cached(f"kafka-{VERSION}", _fetch_with_maven if shutil.which("mvn") else fetch_release)


def _fetch_with_maven(into: Path) -> None:
    print(f"Fetching Apache Kafka {VERSION} with Maven, once.", file=sys.stderr)
    goal = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
    _run(["mvn", "--batch-mode", "--quiet", "--file", str(POM), goal, f"-DoutputDirectory={into}"])


def fetch_release(into: Path) -> None:
    """Take the jars out of Apache's release, after checking it against its published digest."""
    url = f"{os.environ.get('KAFKA_MIRROR', _ARCHIVE)}/{VERSION}/kafka_2.13-{VERSION}.tgz"
    print(f"Fetching {url}, once.", file=sys.stderr)
    with tempfile.TemporaryFile() as download:
        try:
            with urllib.request.urlopen(f"{url}.sha512", timeout=60) as response:
                published = "".join(response.read().decode().lower().split())
            with urllib.request.urlopen(url, timeout=60) as response:
                shutil.copyfileobj(response, download)
        except OSError as error:
            raise BrokerUnavailableError(
                f"Cannot fetch {url}: {error}. Install Maven, or set KAFKA_MIRROR."
            ) from None
        download.seek(0)
        if hashlib.file_digest(download, "sha512").hexdigest() not in published:
            raise BrokerUnavailableError(f"{url} does not match its SHA-512. Try again.")
        download.seek(0)
        with tarfile.open(fileobj=download) as release:
            for member in release:
                path = Path(member.name)
                if path.match("libs/*.jar") and (jar := release.extractfile(member)):
                    (into / path.name).write_bytes(jar.read())


def _run(command: list[str]) -> None:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        output = (result.stdout + result.stderr)[-2000:]
        raise BrokerUnavailableError(f"{Path(command[0]).name} failed:\n{output}")


def _number_from_environment(name: str, default: int, highest: int) -> int:
    text = os.environ.get(name) or str(default)
    if not (text.isdecimal() and 0 < int(text) <= highest):
        raise ValueError(f"{name} must be a number from 1 to {highest}, not {text!r}.")
    return int(text)


def main() -> int:
    try:
        size = _number_from_environment("BROKERS", 1, 9)
        port = _number_from_environment("KAFKA_PORT", 9092, 65536 - size)
    except ValueError as error:
        print(error, file=sys.stderr)
        return 2
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        with LocalCluster(size, port) as cluster:
            print(f"Apache Kafka {VERSION} is on {cluster.bootstrap}. Ctrl-C ends it.", flush=True)
            for broker in cluster.brokers.values():
                broker.wait()  # the others go on if one is killed, to try a failover
            print(f"Kafka ended by itself. Its log ends:\n{broker.log()[-3000:]}", file=sys.stderr)
    except KeyboardInterrupt:
        return 0
    except (BrokerUnavailableError, RuntimeError) as error:
        print(error, file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
