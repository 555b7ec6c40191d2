"""The deployment files, held to their own tools and to the worker's settings."""

import json
import re
import shutil

import pytest
import yaml

from tests.support.operations import (
    ROOT,
    alert_rules,
    compose_command,
    dashboard_panels,
    read_yaml,
    run_tool,
)
from worker.cli.parser import COMMANDS, DLQ_ACTIONS, parse
from worker.config.load import load_settings
from worker.config.settings import CONNECTION_SETTINGS, Settings
from worker.kafka.client.cluster import Cluster
from worker.metrics import IncidentMetrics, Metrics, WriteBackMetrics

INJECTED_BY_KUBERNETES = {
    "TICKET_WORKER_PORT": "tcp://10.0.0.1:9464",
    "TICKET_WORKER_PORT_9464_TCP_PROTO": "tcp",
    "TICKET_WORKER_SERVICE_HOST": "10.0.0.1",
    "TICKET_WORKER_SERVICE_PORT_HTTP": "9464",
    "TICKET_WORKER_HTTP_PORT": "tcp://10.0.0.2:80",  # of a Service named ticket-worker-http
    "TICKET_WORKER_HTTP_PORT_80_TCP": "tcp://10.0.0.2:80",
}


def compose(*files):
    arguments = [*[f"--file={name}" for name in files], "--profile=load", "config", "--format=json"]
    return json.loads(run_tool(*compose_command(), *arguments))["services"]


def kustomize(folder):
    rendered = yaml.safe_load_all(run_tool("kubectl", "kustomize", f"ops/kubernetes/{folder}"))
    return {resource["kind"]: resource for resource in rendered}


def pod_of(resources):
    """The pod, its container, and the settings that the worker would start with."""
    pod = (resources.get("Deployment") or resources["Job"])["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    config = resources["ConfigMap"]
    assert container["envFrom"] == [{"configMapRef": {"name": config["metadata"]["name"]}}]
    variables = config["data"] | {item["name"]: item["value"] for item in container.get("env", [])}
    return pod, container, parse(container["args"], INJECTED_BY_KUBERNETES | variables).settings


def test_compose_binds_to_loopback_and_lets_the_worker_scale():
    services = compose("docker-compose.yml")
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"] * 3
    assert not {"ports", "container_name"} & services["worker"].keys()
    assert int(services["worker"]["stop_grace_period"][:-1]) > Settings().run.drain_timeout_s
    (scrape,) = read_yaml("ops/prometheus/prometheus.yml")["scrape_configs"]
    (lookup,) = scrape["dns_sd_configs"]
    assert (lookup["names"], lookup["port"]) == (["worker"], Settings().telemetry.http_port)


def test_the_gpu_override_reserves_a_device_and_insists_on_it():
    worker = compose("docker-compose.yml", "docker-compose.gpu.yml")["worker"]
    assert worker["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert worker["build"]["args"] == {"VARIANT": "cuda"}
    settings = load_settings({}, worker["environment"])
    assert (settings.model.device, settings.run.processes) == ("cuda", 3)


@pytest.mark.parametrize("folder", [".", "base", "overlays/gpu", "overlays/secure", "backfill"])
def test_pods_have_time_to_drain_and_match_their_scaler(folder):
    resources = kustomize(folder)
    pod, container, settings = pod_of(resources)
    assert pod["terminationGracePeriodSeconds"] > settings.run.drain_timeout_s
    on_gpu = container["resources"]["limits"].get("nvidia.com/gpu") == 1
    assert on_gpu == (settings.model.device == "cuda") == container["image"].endswith(":cuda")
    assert on_gpu == ("gpu" in folder)
    if folder not in ("base", "backfill"):
        trigger = resources["ScaledObject"]["spec"]["triggers"][0]["metadata"]
        assert trigger["offsetResetPolicy"] == settings.run.start_from
        assert int(trigger["lagThreshold"]) > settings.run.max_in_flight * settings.run.processes
        most = resources["ScaledObject"]["spec"]["maxReplicaCount"] * settings.run.processes
        assert most <= settings.kafka.topic_partitions
        from_variables = {value for key, value in trigger.items() if key.endswith("FromEnv")}
        assert len(from_variables & resources["ConfigMap"]["data"].keys()) == 3


def test_a_backfill_ends_and_shares_no_group_or_object_with_the_live_workers():
    live, backfill = kustomize("."), kustomize("backfill")
    assert pod_of(backfill)[2].run.until == "end"
    assert pod_of(backfill)[2].kafka.group != pod_of(live)[2].kafka.group
    assert pod_of(backfill)[2].kafka.written_topics == ("tickets.labels.backfill-1",)
    assert backfill["ConfigMap"]["metadata"]["name"] != live["ConfigMap"]["metadata"]["name"]


def test_the_nightly_job_replaces_the_folder_that_the_workers_watch():
    resources = kustomize("overlays/learning")
    pod, worker, settings = pod_of(resources)
    job = resources["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    (learner,) = job["containers"]
    assert settings.run.watch_model
    assert parse(learner["args"]).options.out == settings.model.model
    assert job["volumes"] == pod["volumes"]
    assert all(learner[key] == worker[key] for key in ("env", "envFrom", "volumeMounts"))


@pytest.mark.kafka
def test_the_secure_overlay_signs_in_from_its_files(secure, tmp_path):
    _, container, _ = pod_of(kustomize("overlays/secure"))
    (mount,) = [m["mountPath"] for m in container["volumeMounts"] if m["name"] == "kafka"]
    (tmp_path / "username").write_text(secure.add_user())
    (tmp_path / "password").write_text(secure.password)
    shutil.copy(secure.folder / "ca.pem", tmp_path / "ca.crt")
    here = {item["name"]: item["value"].replace(mount, str(tmp_path)) for item in container["env"]}
    cluster = Cluster(load_settings({"brokers": secure.broker.address("SASL")}, here).kafka)
    assert (cluster.protocol, len(cluster.metadata.brokers)) == ("SASL_SSL", 1)


def test_every_command_that_calls_kafka_can_sign_in():
    for options in (*(command.options for command in COMMANDS.values()), *DLQ_ACTIONS.values()):
        names = set(options.settings)
        assert "brokers" not in names or names >= set(CONNECTION_SETTINGS)


def test_the_alerts_pass_their_unit_tests():
    assert "SUCCESS" in run_tool("promtool", "check", "config", "ops/prometheus/prometheus.yml")
    assert "SUCCESS" in run_tool("promtool", "test", "rules", "ops/prometheus/alerts.test.yml")


def test_each_alert_has_a_runbook_entry_and_a_unit_test_in_which_it_fires():
    alerts = {rule["alert"]: rule for rule in alert_rules() if "alert" in rule}
    cases = read_yaml("ops/prometheus/alerts.test.yml")["tests"]
    fired = {c["alertname"] for case in cases for c in case["alert_rule_test"] if c["exp_alerts"]}
    entries = re.findall(r"^## (TicketWorker\w+)$", (ROOT / "docs/runbook.md").read_text(), re.M)
    assert alerts.keys() == fired == set(entries)
    for name, rule in alerts.items():
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}"


def test_queries_use_only_declared_metrics():
    known = set()
    declared = Metrics().declared + IncidentMetrics().declared + WriteBackMetrics().declared
    for name, kind, *_ in declared:
        known |= (
            {f"{name}_{end}" for end in ("bucket", "sum", "count")}
            if kind == "histogram"
            else {name}
        )
    queries = [*alert_rules(), *[t for panel in dashboard_panels() for t in panel["targets"]]]
    used = set(re.findall(r"(?<!:)\bticket_worker_\w+", " ".join(q["expr"] for q in queries)))
    assert used and used <= known


def test_the_workflow_passes_actionlint():
    assert run_tool("actionlint") == ""
