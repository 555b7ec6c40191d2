"""Produce over Kafka's wire protocol, for a record that the Python client cannot write."""

import socket
import struct
import time

from confluent_kafka.admin import AdminClient

_NOT_READY = (3, 5, 6)  # a new topic's leader is not in place yet


def produce_with_header_keys(brokers, topic, value, header_keys):
    """One record in partition 0, whose header keys are the given bytes, UTF-8 or not."""
    metadata = AdminClient({"bootstrap.servers": brokers}).list_topics(topic, 60)
    leader = metadata.brokers[metadata.topics[topic].partitions[0].leader]
    name, batch = struct.pack(">h", len(topic)) + topic.encode(), _batch(value, header_keys)
    request = struct.pack(">hhih", 0, 3, 1, -1)  # Produce v3, with no client ID
    request += struct.pack(">hhii", -1, -1, 60_000, 1) + name  # no transaction, acks=all
    request += struct.pack(">iii", 1, 0, len(batch)) + batch
    with (
        socket.create_connection((leader.host, leader.port), 60) as link,
        link.makefile("rb") as rd,
    ):
        for _ in range(100):
            link.sendall(struct.pack(">i", len(request)) + request)
            response = rd.read(int.from_bytes(rd.read(4)))
            [error] = struct.unpack_from(">h", response, 16 + len(name))
            if error not in _NOT_READY:
                break
            time.sleep(0.1)
    assert error == 0, f"the broker answered with error {error}"


def _batch(value, header_keys):
    headers = b"".join(_sized(key) + _sized(b"1") for key in header_keys)
    no_key = b"\1"
    record = _sized(b"\0\0\0" + no_key + _sized(value) + _varint(len(header_keys)) + headers)
    now_ms = int(time.time() * 1000)
    checked = struct.pack(">hiqqqhii", 0, 0, now_ms, now_ms, -1, -1, -1, 1) + record
    return struct.pack(">qiibI", 0, len(checked) + 9, -1, 2, _crc32c(checked)) + checked


def _sized(data):
    return _varint(len(data)) + data


def _varint(count):
    rest, written = count << 1, bytearray()
    while rest > 0x7F:
        written.append(rest & 0x7F | 0x80)
        rest >>= 7
    return bytes([*written, rest])


def _crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF
