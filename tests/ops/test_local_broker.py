import hashlib
import io
import socket
import tarfile
import threading
from contextlib import closing

import pytest
from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from ops.broker import broker
from tests.support.kafka import make_topic, read_topic
from tests.support.rig import wait_until
from worker.config.settings import KafkaSettings
from worker.kafka.client.config import client_config


def test_a_transactional_producer_and_its_records_outlive_a_freeze_and_a_kill(own_broker):
    address = own_broker.bootstrap
    topic = make_topic(address)
    kafka = KafkaSettings(brokers=address)
    producer = Producer(client_config("producer", kafka, required={"transactional.id": "one"}))
    with closing(Consumer({"group.id": "group", "log_level": 0})) as consumer:
        membership = consumer.consumer_group_metadata()

    def transact(value):
        producer.begin_transaction()
        producer.produce(topic, value)
        producer.send_offsets_to_transaction([TopicPartition(topic, 0, 1)], membership, 60)
        producer.commit_transaction(60)

    producer.init_transactions(60)
    transact(b"before")
    own_broker.freeze()
    with pytest.raises(KafkaException):
        AdminClient({"bootstrap.servers": address}).list_topics(timeout=0.3)
    own_broker.thaw()
    own_broker.kill()
    own_broker.restart()
    # In a thread, because with librdkafka's own defaults this hangs past its timeout.
    second = threading.Thread(target=transact, args=(b"after",), daemon=True)
    second.start()
    second.join(60)
    assert not second.is_alive()
    wait_until(lambda: [r.value() for r in read_topic(address, topic)] == [b"before", b"after"])


def test_a_busy_port_and_a_wrong_one_are_explained(monkeypatch, capsys):
    monkeypatch.setattr(broker.signal, "signal", lambda *_: None)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        for port, status in ((busy.getsockname()[1], 1), ("ninety", 2)):
            monkeypatch.setenv("KAFKA_PORT", str(port))
            assert broker.main() == status
            assert "KAFKA_PORT" in capsys.readouterr().err
    monkeypatch.setenv("BROKERS", "0")
    assert broker.main() == 2
    assert "BROKERS" in capsys.readouterr().err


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
