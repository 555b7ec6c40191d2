import subprocess

import pytest

from worker.cli import main
from worker.cli.parser import COMMANDS, parse
from worker.config.load import SETTINGS, load_settings
from worker.core.scheduler import Lane
from worker.errors import UsageError
from worker.kafka.client.config import client_config


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (path := tmp_path / "worker.toml").write_text(text, encoding)
        return str(path)

    return write


def test_a_flag_beats_a_variable_which_beats_the_file(config):
    path = config("max-wait-ms = 1\nmax_batch_size = 1\nmax_batch_tokens = 1")
    variables = {"TICKET_WORKER_MAX_WAIT_MS": "2", "TICKET_WORKER_MAX_BATCH_SIZE": "2"}
    batching = load_settings({"max_wait_ms": "3"}, variables, path).batching
    assert (batching.max_wait_ms, batching.max_batch_size, batching.max_batch_tokens) == (3, 2, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_holds_lanes_and_kafka_properties(config, encoding):
    text = """input_topic = "a"
        [kafka_property]
        linger.ms = 5
        "consumer.check.crcs" = true
        [[lane]]
        name = "vip"
        topics = ["b"]
        share = 0.3"""
    settings = load_settings({}, {"TICKET_WORKER_CONFIG": config(text, encoding)})
    assert settings.kafka.kafka_property == ("linger.ms=5", "consumer.check.crcs=true")
    assert settings.batching.lanes() == (Lane("vip", ("b",), share=0.3), Lane("default", share=0.2))
    assert settings.input_topics == ("a", "b")


@pytest.mark.parametrize("value", ["a, b", '["a", "b"]'])
def test_a_variable_holds_several_values(value):
    assert load_settings({}, {"TICKET_WORKER_INPUT_TOPIC": value}).input_topics == ("a", "b")


@pytest.mark.parametrize(
    "service", ["TICKET_WORKER", "TICKET_WORKER_HTTP", "TICKET_WORKER_BROKERS"]
)
@pytest.mark.parametrize(("ip", "host"), [("10.0.0.1", "10.0.0.1"), ("fd00::a", "[fd00::a]")])
def test_the_variables_that_kubernetes_injects_are_ignored(caplog, service, ip, host):
    injected = {
        f"{service}_SERVICE_HOST": ip,
        f"{service}_SERVICE_PORT": "80",
        f"{service}_SERVICE_PORT_HTTP": "80",
        f"{service}_PORT": f"tcp://{host}:80",
        f"{service}_PORT_80_TCP": f"tcp://{host}:80",
        f"{service}_PORT_80_TCP_PROTO": "tcp",
        f"{service}_PORT_80_TCP_PORT": "80",
        f"{service}_PORT_80_TCP_ADDR": ip,
    }
    assert load_settings({}, injected) == load_settings({})
    assert not caplog.records


@pytest.mark.parametrize("value", ["tcp://kafka:9092", "tcp://10.0.0.1:9092", "udp://[::1]:9092"])
def test_no_setting_is_dropped_in_silence_for_looking_like_a_service_link(caplog, value):
    for setting in SETTINGS.values():
        caplog.clear()
        try:
            taken = load_settings({}, {setting.variable: value}) != load_settings({})
        except UsageError:
            continue
        assert taken or setting.variable in caplog.text


@pytest.mark.parametrize("text", ["2026-03-01T10:00:00+01:00", "2026-03-01 09:00", "1772355600"])
def test_a_time_is_read_as_people_write_it(text):
    assert load_settings({"start_from": text}).run.start_from == 1772355600000


@pytest.mark.parametrize(
    ("given", "variables", "file", "message"),
    [
        ({}, {"TICKET_WORKER_BROKER": "x"}, "", "Did you mean TICKET_WORKER_BROKERS"),
        ({}, {"TICKET_WORKER_BROKER": "tcp://kafka:9092"}, "", "Did you mean"),
        ({}, {"TICKET_WORKER_BROKERS": "tcp://kafka:9092"}, "", "BROKERS: .* without tcp://"),
        ({"brokers": "a:9092, kafka://b:9092"}, {}, "", "--brokers: .* without kafka://"),
        ({}, {"TICKET_WORKER_HTTP_PORT": "tcp://worker:80"}, "", "expected a whole number"),
        ({}, {}, "max_wait = 1", "Did you mean max_wait_ms"),
        ({}, {}, "max_wait_ms = ", "not valid TOML"),
        ({}, {}, "input_topic = []", "at least one"),
        ({"max_wait_ms": "nan"}, {}, "", "--max-wait-ms: expected a number"),
        ({"max_batch_size": "0"}, {}, "", "expected 1 to 4096"),
        ({"guarantee": "once"}, {}, "", "at-least-once, exactly-once"),
        ({"skip": ["tickets:1"]}, {}, "", "TOPIC:PARTITION:OFFSET"),
        ({"lane": ['{name="a"}']}, {}, "", "either topics or match"),
        ({"lane": ['{name="a", match="p=1", share=1}']}, {}, "", "shares add up"),
    ],
)
def test_a_wrong_setting_is_named(config, given, variables, file, message):
    with pytest.raises(UsageError, match=message):
        load_settings(given, variables, config(file))


def test_a_mistyped_flag_is_status_2_with_a_suggestion(capsys):
    assert main(["run", "--max-wait=5"]) == 2
    assert "Did you mean --max-wait-ms?" in capsys.readouterr().err


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"ticket-worker {command}" in capsys.readouterr().out.partition("examples:")[2]


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("cla", "classify"), ("run --guar", "--guarantee"), ("run --guarantee e", "exactly-once")],
)
def test_bash_completes_commands_flags_and_choices(capsys, typed, offered):
    assert main(["completion", "bash"]) == 0
    press_tab = f"""
        COMP_WORDS=(ticket-worker {typed}); COMP_CWORD={len(typed.split())}
        _shtab_ticket_worker; echo ${{COMPREPLY[@]}}"""
    script = capsys.readouterr().out + press_tab
    assert subprocess.check_output(["bash"], input=script, text=True).split() == [offered]


def test_a_secret_that_lost_its_equals_sign_is_not_repeated(capsys):
    assert main(["run", "-X", "sasl.password", "hunter2"]) == 2
    assert "hunter2" not in capsys.readouterr().err


def test_a_table_of_conditions_may_list_several_values(tmp_path):
    (path := tmp_path / "worker.toml").write_text('[only]\ntype = ["a", "b"]\nsource.live = true')
    only = load_settings({}, config_path=str(path)).messages.only
    assert only == (("type", "a"), ("type", "b"), ("source.live", "true"))


@pytest.mark.parametrize("name", ["kafka_property", "kafka_secret", "schema_registry_property"])
def test_properties_are_merged_key_by_key(config, name):
    path = config(f"schema_registry_url = 'http://r'\n[{name}]\na.b = 1\nc = 1\nd = 1")
    settings = load_settings({name: ["d=3", "e=3"]}, {SETTINGS[name].variable: "c = 2\nd=2"}, path)
    merged = (vars(settings.kafka) | vars(settings.messages))[name]
    assert merged == ("a.b=1", "c = 2", "d=3", "e=3")


def test_one_property_flag_leaves_the_files_security_in_force(config):
    path = config("[kafka_property]\nsecurity.protocol = 'SSL'\nqueue.buffering.max.ms = 1")
    client = client_config(
        "producer", load_settings({"kafka_property": "linger.ms=7"}, {}, path).kafka
    )
    assert (client["security.protocol"], client["linger.ms"]) == ("SSL", "7")


@pytest.mark.parametrize(
    ("call", "winner", "warning"),
    [
        ("run --group a --group=b", "group='b'", "--group b overrules --group a:"),
        ("run --group a --group b --group a", "group='a'", "--group a overrules --group b:"),
        ("run --html --no-html", "html=False", "--no-html overrules --html:"),
        ("dlq replay --to a --to b", "to='b'", "--to b overrules --to a:"),
        (
            "run --schema-registry-url http://u:SECRET@a --schema-registry-url http://u:SECRET@b",
            "SECRET@b",
            "--schema-registry-url (hidden) overrules",
        ),
        ("run --group a --group a --input-topic a --input-topic b", "('a', 'b')", ""),
    ],
)
def test_a_flag_given_twice_warns_and_the_last_wins(monkeypatch, capsys, call, winner, warning):
    def show(options, settings):
        print(options, settings, settings.messages.schema_registry_url)

    monkeypatch.setattr(f"worker.cli.{COMMANDS[call[:3]].function.replace(':', '.')}", show)
    main(call.split())
    out, err = capsys.readouterr()
    assert winner in out and warning in err and "SECRET" not in err
    assert len(err.splitlines()) == bool(warning)


def test_a_key_that_a_file_spells_in_two_ways_warns(config, caplog):
    path = config("max-wait-ms = 1\nmax_wait_ms = 2")
    assert load_settings({}, {}, path).batching.max_wait_ms == 2
    assert "max_wait_ms in two ways" in caplog.text


def test_a_workers_file_and_variables_set_no_option_of_a_command(config):
    path = config("until = 'end'\nprofile = 'cpu.json'")
    call = parse(["tail", "--config", path], {"TICKET_WORKER_START_FROM": "latest"})
    assert (call.options.start_from, call.options.until) == ("earliest", None)
    with pytest.raises(UsageError, match="Unknown setting TICKET_WORKER_LIMIT"):
        parse(["tail"], {"TICKET_WORKER_LIMIT": "1"})


@pytest.mark.parametrize(
    ("call", "hint"),
    [
        ("run --topic a", "mean --input-topic"),
        ("tail --bootstrap-server a", "mean --brokers"),
        ("classify - --brokes a", "--help lists"),
    ],
)
def test_an_unknown_flag_is_answered_with_one_that_the_command_takes(call, hint):
    with pytest.raises(UsageError, match=hint):
        parse(call.split(), {})


@pytest.mark.parametrize("name", ["cpu", "cuda:1"])
def test_a_torch_device_names_the_device(name):
    import torch

    assert load_settings({"device": torch.device(name)}).model.device == name
