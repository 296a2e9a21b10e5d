import os
import pty
import signal
import subprocess
import sys

import pytest

RELAYED = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2]

# Prints the number of each signal that it gets.
LISTENER = f"""
import signal
wanted = {[int(number) for number in RELAYED]}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", flush=True)
while True:
    print(int(signal.sigwait(wanted)), flush=True)
"""


@pytest.fixture
def listen(nanhound):
    started = []

    def start(*prefix, **options):
        command = [*prefix, nanhound.path, "run", "--", sys.executable, "-c", LISTENER]
        process = subprocess.Popen(command, cwd=nanhound.folder, stdout=subprocess.PIPE, text=True, **options)
        started.append(process)
        assert process.stdout.readline() == "ready\n"
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate()


def assert_heard_once(process, number):
    assert int(process.stdout.readline()) == number
    # A second copy would be relayed before the last of these.
    for marker in [other for other in RELAYED if other != number][-2:]:
        process.send_signal(marker)
        assert int(process.stdout.readline()) == marker


@pytest.mark.parametrize("number", RELAYED)
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_signal_reaches_the_program_once(listen, send, number):
    process = listen(start_new_session=True)
    send(process.pid, number)
    assert_heard_once(process, number)


def test_ctrl_c_reaches_the_program_once(listen):
    keyboard, terminal = pty.openpty()
    process = listen("setsid", "--ctty", stdin=terminal)
    os.write(keyboard, b"\x03")
    assert_heard_once(process, signal.SIGINT)
    os.close(terminal)
    os.close(keyboard)


def test_program_can_read_the_terminal(nanhound):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"typed\n")
    command = [
        "setsid",
        "--ctty",
        nanhound.path,
        "run",
        "--",
        sys.executable,
        "-c",
        "print(open('/dev/tty').readline())",
    ]
    output = subprocess.check_output(command, cwd=nanhound.folder, stdin=terminal, timeout=300)
    os.close(terminal)
    os.close(keyboard)
    assert output.strip() == b"typed"


def test_killing_nanhound_kills_the_program(listen):
    process = listen()
    process.kill()
    assert process.communicate(timeout=300)[0] == ""


@pytest.mark.parametrize("prefix", [[], ["nohup"]])
def test_masks_and_dispositions_are_as_without_nanhound(nanhound, prefix):
    def masks(*wrapper):
        command = [*prefix, *wrapper, "grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
        return subprocess.check_output(command, cwd=nanhound.folder)

    assert masks(nanhound.path, "run", "--") == masks()
