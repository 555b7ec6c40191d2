import hashlib
import io
import socket
import tarfile

import pytest
from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from ops.broker import broker
from tests.support.kafka import make_topic, produce, read_topic


def test_records_outlive_a_freeze_and_a_kill(own_broker):
    topic = make_topic(own_broker.bootstrap)
    produce(own_broker.bootstrap, topic, [b"kept"])
    own_broker.freeze()
    with pytest.raises(KafkaException):
        AdminClient({"bootstrap.servers": own_broker.bootstrap}).list_topics(timeout=0.3)
    own_broker.thaw()
    own_broker.kill()
    own_broker.restart()
    assert [record.value() for record in read_topic(own_broker.bootstrap, topic)] == [b"kept"]


def test_a_busy_port_and_a_wrong_one_are_explained(monkeypatch, capsys):
    monkeypatch.setattr(broker.signal, "signal", lambda *_: None)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        for port, status in ((busy.getsockname()[1], 1), ("ninety", 2)):
            monkeypatch.setenv("KAFKA_PORT", str(port))
            assert broker.main() == status
            assert "KAFKA_PORT" in capsys.readouterr().err


def test_without_maven_the_jars_come_from_a_checked_release(tmp_path, monkeypatch):
    archive = tmp_path / broker.VERSION / f"kafka_2.13-{broker.VERSION}.tgz"
    archive.parent.mkdir()
    with tarfile.open(archive, "w:gz") as release:
        for name in ("kafka/libs/core.jar", "kafka/bin/start.sh"):
            release.addfile(tarfile.TarInfo(name), io.BytesIO())
    # Apache publishes a digest in upper-case groups, over several lines.
    groups = hashlib.sha512(archive.read_bytes()).digest().hex("\n", 4).upper()
    archive.with_suffix(".tgz.sha512").write_text(f"{archive.name}: {groups}\n")
    monkeypatch.setenv("KAFKA_MIRROR", tmp_path.as_uri())
    (into := tmp_path / "jars").mkdir()
    broker.fetch_release(into)
    assert [jar.name for jar in into.iterdir()] == ["core.jar"]
    archive.write_bytes(archive.read_bytes()[:-1])
    with pytest.raises(broker.BrokerUnavailableError, match="SHA-512"):
        broker.fetch_release(into)
