"""The refusals and limits of hosted services, imitated in front of a real broker."""

import contextlib
import logging
import re
import socket
import socketserver
import struct
import threading
import time
from concurrent.futures import Future
from dataclasses import replace

import pytest
from confluent_kafka import KafkaError, KafkaException

from tests.support.kafka import read_topic, unique
from worker.config.settings import KafkaSettings
from worker.errors import StopError
from worker.kafka.client.cluster import Cluster, explain
from worker.kafka.client.config import MSK_BACKOFF, client_config

SASL_HANDSHAKE, SASL_AUTHENTICATE = 17, 36


class SignIn(socketserver.BaseRequestHandler):
    """Answers SASL itself, refusing while the server has refusals left. Kafka answers the rest."""

    def handle(self):
        host, port = self.server.brokers.split(":")
        with socket.create_connection((host, port)) as kafka, contextlib.suppress(OSError):
            while request := receive(self.request):
                key, version, correlation = struct.unpack_from(">hhi", request)
                if key == SASL_HANDSHAKE:
                    answer = struct.pack(">ihih5s", correlation, 0, 1, 5, b"PLAIN")
                elif key == SASL_AUTHENTICATE:
                    text = self.server.refusals.pop().encode() if self.server.refusals else b""
                    code = KafkaError.SASL_AUTHENTICATION_FAILED if text else 0
                    answer = struct.pack(">ihh", correlation, code, len(text)) + text
                    answer += bytes(12 if version else 4)
                else:
                    send(kafka, request)
                    # Or the client would go to the broker's own address, which has no SASL.
                    theirs, ours = (
                        n.to_bytes(4) for n in (int(port), self.server.server_address[1])
                    )
                    answer = receive(kafka).replace(host.encode() + theirs, host.encode() + ours)
                send(self.request, answer)


def receive(connection):
    size = int.from_bytes(connection.recv(4, socket.MSG_WAITALL))
    return size and connection.recv(size, socket.MSG_WAITALL)


def send(connection, frame):
    connection.sendall(len(frame).to_bytes(4) + frame)


@pytest.fixture
def refusing(brokers):
    """Makes a Cluster whose first sign-ins are refused with the given texts."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), SignIn) as server:
        server.brokers, server.daemon_threads = brokers.split(",")[0], True
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def make(refusals, connect_timeout_s):
            server.refusals = refusals
            properties = MSK_BACKOFF | {
                "security.protocol": "SASL_PLAINTEXT",
                "sasl.mechanism": "PLAIN",
                "sasl.username": "worker",
                "sasl.password": "some-password",
            }
            kafka = KafkaSettings(
                brokers=f"127.0.0.1:{server.server_address[1]}",
                kafka_property=tuple(f"{name}={value}" for name, value in properties.items()),
                connect_timeout_s=connect_timeout_s,
            )
            return Cluster(kafka)

        yield make
        server.shutdown()


def test_too_many_connects_is_waited_out_beyond_the_connect_timeout(refusing, caplog):
    refusals = [f"[{unique()}]: Too many connects" for _ in range(5)]
    started_s = time.monotonic()
    assert refusing(refusals, connect_timeout_s=3).metadata.brokers
    assert time.monotonic() - started_s > 3
    assert not refusals
    assert "backing off" in caplog.text


def test_access_denied_still_stops(refusing):
    with pytest.raises(StopError, match=r"Signing in to Kafka failed.*Access denied"):
        refusing(["[7d0a]: Access denied"] * 100, connect_timeout_s=30).connect()


@pytest.mark.parametrize(
    "text",
    ["Too many connects", "Session too short", "Cannot change principals during re-authentication"],
)
def test_a_running_worker_connects_again_after(text):
    assert explain(KafkaError(KafkaError._AUTHENTICATION, f"SASL error: [7d0a]: {text}")) is None


@pytest.mark.parametrize("setting", ["min.insync.replicas", "cleanup.policy", None])
def test_a_topic_s_setting_is_left_out_only_where_it_is_refused(brokers, caplog, setting):
    serverless = setting == "min.insync.replicas"
    kafka = KafkaSettings(
        brokers=brokers, output_topic=unique(), dlq_topic=unique(), topic_replication=3
    )
    cluster = Cluster(replace(kafka, topic_partitions=1))
    create = cluster.admin.create_topics

    def on_one_broker(topics, **options):
        [topic] = topics
        if setting in topic.config:
            refused = Future()
            refused.set_exception(KafkaException(KafkaError(KafkaError.INVALID_CONFIG)))
            return {topic.topic: refused}
        topic.replication_factor = 1
        return create(topics, **options)

    cluster.admin.create_topics = on_one_broker
    with caplog.at_level(logging.WARNING):
        cluster.create_topics([], 2 << 20)
    config = cluster.topic_config(kafka.output_topic)
    assert ("compact" in config["cleanup.policy"]) == (setting != "cleanup.policy")
    assert config["min.insync.replicas"] == ("1" if serverless else "2")
    assert int(config["max.message.bytes"]) > 2 << 20
    assert ("without min.insync.replicas" in caplog.text) == serverless


@pytest.mark.parametrize(
    ("address", "limit"),
    [("Acme.ServiceBus.windows.net:9093", 1_000_000), ("servicebus.example:9093", 5_000_000)],
)
def test_event_hubs_is_known_by_its_address(address, limit):
    """With no property from the user, no client is made."""
    defaults = {"message.max.bytes": 5_000_000}
    config = client_config("producer", KafkaSettings(brokers=address), defaults)
    assert config["message.max.bytes"] == limit


@pytest.mark.parametrize("known_by", ["address", "property"])
def test_the_largest_dead_letter_fits_a_request_to_event_hubs(rig, monkeypatch, known_by):
    if known_by == "address":
        monkeypatch.setattr("worker.kafka.client.config.EVENT_HUBS", re.compile(rig.brokers))
    rig.send([b"x" * (1 << 20)])
    rig.drain(kafka_property=["message.max.bytes=1000000"] * (known_by == "property"))
    [letter] = read_topic(rig.brokers, rig.kafka.dlq_topic)
    assert 990_000 < len(letter.value()) < 1_000_000
    assert "dlq.truncated" in dict(letter.headers())
