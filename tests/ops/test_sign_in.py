import base64
import logging
import os
import sys
import time
from contextlib import closing
from dataclasses import replace
from urllib.parse import parse_qs, urlparse

import pytest
from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
from confluent_kafka import Consumer, KafkaError, Producer
from confluent_kafka.admin import ScramMechanism

from tests.support.rig import wait_until
from worker.config.settings import KafkaSettings
from worker.errors import StopError, UsageError
from worker.kafka.client.cluster import Cluster, explain
from worker.kafka.client.config import client_config

pytestmark = pytest.mark.kafka


def assert_all_clients_work(kafka):
    topic = kafka.input_topic[0]
    assert Cluster(kafka).partitions(topic) == [0]
    # Transactions begin before any poll, which is when librdkafka would ask for a token.
    producer = Producer(client_config("producer", kafka, required={"transactional.id": topic}))
    producer.init_transactions(30)
    producer.list_topics(topic, 30)
    producer.begin_transaction()
    producer.produce(topic, b"hello")
    producer.commit_transaction(30)
    reading = {"group.id": kafka.group, "auto.offset.reset": "earliest", "fetch.wait.max.ms": 10}
    with closing(Consumer(client_config("consumer", kafka, required=reading))) as consumer:
        consumer.subscribe([topic])
        assert consumer.poll(30).value() == b"hello"


def refusal(kafka):
    with pytest.raises(StopError) as stopped:
        Cluster(kafka).connect()
    return str(stopped.value)


def mutual_tls(secure, name):
    pem = secure.folder / f"{name}.pem"
    files = (f"ssl.certificate.location={pem}", f"ssl.key.location={pem}")
    return secure.settings("MTLS", "security.protocol=SSL", *files)


def oidc(secure, secret):
    return secure.settings(
        "SASL",
        "security.protocol=SASL_SSL",
        "sasl.mechanism=OAUTHBEARER",
        "sasl.oauthbearer.method=oidc",
        f"sasl.oauthbearer.token.endpoint.url={secure.provider.url}",
        "sasl.oauthbearer.client.id=worker",
        f"sasl.oauthbearer.client.secret={secret}",
    )


def test_tls(secure):
    assert_all_clients_work(secure.settings("TLS", "security.protocol=SSL"))


def test_mutual_tls(secure):
    assert_all_clients_work(mutual_tls(secure, "client"))


def test_plain_with_the_password_in_a_file(secure, tmp_path):
    (tmp_path / "password").write_text(secure.password + "\n")
    kafka = secure.as_user("root", "PLAIN", password="overridden")
    assert_all_clients_work(replace(kafka, kafka_secret=(f"sasl.password={tmp_path}/password",)))


@pytest.mark.parametrize("bits", [256, 512])
def test_scram(secure, bits):
    secure.add_user("root", ScramMechanism[f"SCRAM_SHA_{bits}"])
    assert_all_clients_work(secure.as_user("root", f"SCRAM-SHA-{bits}"))


def test_oidc(secure):
    assert_all_clients_work(oidc(secure, secure.provider.secret))


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-512"])
def test_a_wrong_password_stops_and_is_shown_nowhere(secure, mechanism, caplog, capfd):
    caplog.set_level(logging.DEBUG, "worker.kafka.librdkafka")
    kafka = secure.as_user("root", mechanism, password="wr0ng-password")
    kafka = replace(kafka, kafka_property=(*kafka.kafka_property, "debug=all"))
    message = refusal(kafka)
    assert message.startswith("Signing in to Kafka failed")
    assert "SASL" in caplog.text
    assert "wr0ng-password" not in message + caplog.text + repr(kafka) + str(capfd.readouterr())


def test_a_wrong_oidc_secret_stops_and_is_shown_nowhere(secure, caplog, capfd):
    message = refusal(oidc(secure, "wr0ng-secret"))
    assert message.startswith("Signing in to Kafka failed")
    assert "wr0ng-secret" not in message + caplog.text + str(capfd.readouterr())


def test_a_callers_error_callback_gets_no_secret(secure):
    errors = []
    config = client_config("producer", oidc(secure, "wr0ng-secret"), {"error_cb": errors.append})
    producer = Producer(config)
    wait_until(lambda: producer.poll(0) and errors)
    assert "no worker:[secret]" in errors[0].str()


def test_an_unknown_authority_is_named_as_the_cause(secure):
    stranger = f"ssl.ca.location={secure.folder}/stranger.pem"
    assert "not trusted" in refusal(secure.settings("TLS", "security.protocol=SSL", stranger))


def test_a_name_that_the_certificate_lacks_is_refused(secure):
    kafka = secure.settings("TLS", "security.protocol=SSL", "broker.address.family=v4")
    by_name = kafka.brokers.replace("127.0.0.1", "localhost")
    assert "not trusted" in refusal(replace(kafka, brokers=by_name))


def test_a_missing_or_foreign_client_certificate_is_named_as_the_cause(secure):
    assert "client certificate" in refusal(secure.settings("MTLS", "security.protocol=SSL"))
    assert "client certificate" in refusal(mutual_tls(secure, "stranger"))


@pytest.mark.parametrize(
    ("listener", "protocol"), [("TLS", "PLAINTEXT"), ("PLAINTEXT", "SSL"), ("SASL", "SSL")]
)
def test_the_wrong_protocol_is_named_as_the_cause(secure, listener, protocol):
    trust = [f"ssl.ca.location={secure.folder}/ca.pem"] if protocol == "SSL" else []
    kafka = KafkaSettings(
        brokers=secure.broker.address(listener),
        kafka_property=(f"security.protocol={protocol}", *trust),
        connect_timeout_s=0.7,
    )
    assert f"security.protocol={protocol}" in refusal(kafka)


@pytest.mark.parametrize(
    ("code", "text"),
    [
        (KafkaError._TRANSPORT, "Connect to ipv4#127.0.0.1:9092 failed: Connection refused"),
        (
            KafkaError._SSL,
            "SSL handshake failed: Disconnected: connecting to a PLAINTEXT listener?",
        ),
        (KafkaError._AUTHENTICATION, "SaslAuthenticateRequest failed: Local: Timed out"),
        (KafkaError._AUTHENTICATION, "Failed to acquire SASL OAUTHBEARER token: HTTP code 503"),
    ],
)
def test_a_server_that_is_only_away_is_no_reason_to_stop(code, text):
    assert explain(KafkaError(code, text)) is None


@pytest.fixture
def aws(monkeypatch, tmp_path):
    """Fake static credentials, and no other source of them."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "FAKEKEYID")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "fake-secret")


def test_msk_tokens_are_signed_by_aws_for_the_region(aws):
    config = client_config("producer", KafkaSettings(msk_iam_region="eu-west-1"))
    token, expiry_s = config["oauth_cb"]("")
    query = parse_qs(urlparse(base64.urlsafe_b64decode(token + "==").decode()).query)
    assert query["Action"] == ["kafka-cluster:Connect"]
    assert query["X-Amz-Credential"][0].startswith("FAKEKEYID/")
    assert query["X-Amz-Credential"][0].endswith("/eu-west-1/kafka-cluster/aws4_request")
    assert expiry_s == pytest.approx(time.time() + 900, abs=60)


def test_the_msk_signers_token_reaches_the_broker_from_every_client(secure, aws, monkeypatch):
    # Only MSK can check AWS's signature, so here the signer makes a token that Kafka can.
    def sign(region):
        return secure.provider.token(), (time.time() + 900) * 1000

    monkeypatch.setattr(MSKAuthTokenProvider, "generate_auth_token", sign)
    assert_all_clients_work(secure.settings("SASL", msk_iam_region="eu-west-1"))


def test_msk_says_so_when_signing_fails(secure, aws, monkeypatch):
    def sign(region):
        raise ValueError("AWS Credentials can not be empty")

    monkeypatch.setattr(MSKAuthTokenProvider, "generate_auth_token", sign)
    assert "AWS credentials" in refusal(secure.settings("SASL", msk_iam_region="eu-west-1"))


def test_msk_without_its_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "aws_msk_iam_sasl_signer.MSKAuthTokenProvider", None)
    with pytest.raises(UsageError, match=r"\[msk\]"):
        client_config("admin", KafkaSettings(msk_iam_region="eu-west-1"))
