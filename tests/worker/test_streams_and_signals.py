"""A process whose standard error is unread or closed, that is signalled early, or is stuck."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from ops.broker.broker import free_port
from tests.support.rig import ROOT, get, tickets, wait_until


@pytest.fixture
def spawn():
    """Runs the command line with the weightless model, after a few lines of set-up."""
    with contextlib.ExitStack() as stack:

        def start(arguments, setup="", stderr=subprocess.PIPE, **options):
            run = "import runpy; runpy.run_module('tests.support.fake_model', run_name='__main__')"
            command = [sys.executable, "-c", f"{setup}\n{run}", *arguments]
            process = subprocess.Popen(command, stderr=stderr, cwd=ROOT, **options)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def full_stream(request):
    """The descriptors of both ends of a pipe, or of a socket as systemd gives, with no room."""
    if getattr(request, "param", "pipe") == "pipe":
        reader, writer = os.pipe()
    else:
        reader, writer = (end.detach() for end in socket.socketpair())
    os.set_blocking(writer, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writer, b"\n" * 512)
    os.set_blocking(writer, True)
    yield reader, writer
    os.close(reader)
    os.close(writer)


def metric(port, name):
    found = re.findall(rf"^ticket_worker_{name}\S* (\S+)$", get(port, "/metrics")[1], re.M)
    return sum(map(float, found))


@pytest.mark.parametrize("full_stream", ["pipe", "socket"], indirect=True)
def test_an_unread_stderr_costs_only_log_lines(rig, spawn, full_stream):
    port = free_port()
    rig.send(tickets(50))
    flags = rig.flags(http_port=port, kafka_property="debug=cgrp")
    process = spawn(["run", *flags], stderr=full_stream[1])
    wait_until(lambda: metric(port, "labels_total") == 50)
    assert metric(port, "log_lines_dropped_total") > 5  # librdkafka's are among them
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 0
    assert rig.lag() == 0


def test_lines_stay_whole_and_each_is_written_or_counted():
    program = """if True:
        import os, sys
        from worker.runtime.logs import never_wait_for_reader, use_lossy_stderr
        use_lossy_stderr()
        never_wait_for_reader((dropped := []).append)
        for _ in range(500):
            print("x" * 7000, file=sys.stderr)
        print(sum(dropped), flush=True)
        input()
        print("last", file=sys.stderr)
    """
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, **pipes) as process:
        dropped = int(process.stdout.readline())
        first = os.read(process.stderr.fileno(), 1 << 22)
        lines = (first + process.communicate(b"\n", 60)[1]).splitlines()
    assert 0 < dropped < 500
    assert lines == [b"x" * 7000] * (500 - dropped) + [b"last"]


def test_an_engine_that_hangs_holding_the_gil_ends_though_stderr_is_full(rig, spawn, full_stream):
    rig.send([("1", '{"text": "HANG"}')])
    hold_the_gil = """if True:
        import ctypes, time
        sleep, hold = time.sleep, ctypes.PyDLL(None).sleep
        time.sleep = lambda seconds: (sleep(1), hold(3600)) if seconds > 99 else sleep(seconds)
    """
    process = spawn(["run", *rig.flags(inference_timeout_s=3)], hold_the_gil, full_stream[1])
    assert process.wait(60) == 1


@pytest.mark.parametrize("how", ["closed", "reader gone"])
def test_without_stderr_commands_keep_their_status_and_output(rig, spawn, how):
    reader, writer = os.pipe()
    os.close(reader)
    options = {"preexec_fn": lambda: os.close(2)} if how == "closed" else {}
    rig.send(tickets(5))
    for arguments, status in (
        (["classify", "absent.csv"], 2),
        (["run", *rig.flags(until="end")], 0),
    ):
        process = spawn(arguments, stderr=writer, stdout=subprocess.PIPE, **options)
        assert (process.communicate(timeout=60)[0], process.returncode) == (b"", status)
    os.close(writer)
    rig.assert_labelled_once(tickets(5))


@pytest.mark.parametrize(
    ("command", "importing", "number", "status"),
    [
        ("status", "worker.config", signal.SIGINT, 130),
        ("status", "confluent_kafka", signal.SIGINT, 130),
        ("run", "confluent_kafka", signal.SIGINT, 0),
        ("run", "confluent_kafka", signal.SIGTERM, 0),
    ],
)
def test_a_signal_during_start_up_gives_no_traceback(command, importing, number, status):
    # As numpy and torch do, this import turns whatever interrupts it into an error of its own.
    program = f"""if True:
        import os, runpy, sys
        class Interrupted:
            def find_spec(name, *_):
                if name == {importing!r}:
                    try:
                        os.kill(os.getpid(), {int(number)})
                    except BaseException as error:
                        raise ImportError from error
        sys.meta_path.insert(0, Interrupted)
        runpy.run_module("worker", run_name="__main__")
    """
    with socket.create_server(("127.0.0.1", 0)) as silent:
        flags = [command, "--brokers", f"127.0.0.1:{silent.getsockname()[1]}"]
        ended = subprocess.run(
            [sys.executable, "-c", program, *flags],
            env=os.environ | {"TICKET_WORKER_HTTP_PORT": "0"},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            capture_output=True,
            cwd=ROOT,
            timeout=60,
        )
    assert (ended.returncode, ended.stderr) == (status, b"")


def test_a_stuck_loop_fails_healthz_and_then_ends_the_process(rig, spawn):
    stick_at_a_ticket = """if True:
        import threading, worker.kafka.client.fetching, worker.runtime.health
        worker.runtime.health.LOOP_STUCK_AFTER_S = 3
        worker.kafka.client.fetching.to_records = lambda _: threading.Event().wait()
    """
    port = free_port()
    process = spawn(["run", *rig.flags(http_port=port)], stick_at_a_ticket)
    wait_until(lambda: metric(port, "assigned_partitions"))
    rig.send(tickets(1))
    wait_until(lambda: "the loop has not turned" in get(port, "/healthz")[1])
    last = json.loads(process.communicate(timeout=60)[1].splitlines()[-1])
    assert process.returncode == 1
    assert "loop is stuck" in last["message"]
    assert any("threading.py" in place for place in last["stack"])
    assert rig.lag() == 1
