"""`--hostfile`: the same command on each host, over ssh."""

import os
import re
import secrets
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from indexed_data.text import read_text
from trainer_core.errors import RunError, UserError
from trainer_core.launch.signals import catching_signals

_SSH_FAILED = 255
_GRACE = 15.0


def read_hosts(path: Path) -> list[tuple[str, int | None]]:
    """Return each host in the file, with its `slots` count if it has one."""
    try:
        text = read_text(path, errors="replace")
    except OSError as error:
        raise UserError(f"cannot read the hostfile {path}: {error.strerror}") from None
    hosts = []
    for number, line in enumerate(text.splitlines(), 1):
        if entry := line.partition("#")[0].strip():
            if not (match := re.fullmatch(r"(\w[\w.@:-]*)(?:\s+slots\s*=\s*([1-9]\d*))?", entry)):
                raise UserError(f"{path}:{number}: cannot read {entry[:60]!r}; write HOST, or HOST slots=N")
            hosts.append((match[1], int(match[2]) if match[2] else None))
    if not hosts:
        raise UserError(f"{path} names no host; write one host per line, as in node0 slots=8")
    return hosts


def run_on_hosts(
    path: Path,
    arguments: Sequence[str],
    rendezvous: str | None,
    program: Sequence[str] = ("trainer_core", "launch"),
    least: int | None = None,
) -> int:
    """Run `trainer launch ARGUMENTS` on each host, with this folder and this Python. Returns the exit status."""
    hosts = read_hosts(path)
    if least is not None and (rendezvous or not 1 <= least <= len(hosts)):
        raise UserError(
            f"--min-nodes must be from 1 to {len(hosts)}, the number of hosts in {path}, "
            "and cannot be combined with --rendezvous"
        )
    rendezvous = rendezvous or f"{hosts[0][0].rpartition('@')[2]}:{20000 + secrets.randbelow(10000)}"
    ssh = [*shlex.split(os.environ.get("ENVTRAINER_SSH", "ssh")), "-T", "-o", "BatchMode=yes"]
    nodes: list[subprocess.Popen[bytes]] = []
    try:
        with catching_signals(at_terminal=True) as flag:
            for node, (host, slots) in enumerate(hosts):
                command = [sys.executable, "-m", *program, *arguments, "--follow-stdin"]
                if least is None:
                    command += [f"--nnodes={len(hosts)}", f"--node-rank={node}", f"--rendezvous={rendezvous}"]
                else:
                    own = f"{host.rpartition('@')[2]}:{20000 + secrets.randbelow(10000)}"
                    command += [f"--nnodes={least}:{len(hosts)}", f"--rendezvous={own}"]
                command += [f"--nproc={slots}"] if slots else []
                remote = f"cd {shlex.quote(str(Path.cwd()))} && exec {shlex.join(command)}"
                # In a session of its own, or Ctrl-C would close the connection before the save.
                nodes.append(subprocess.Popen([*ssh, host, remote], stdin=subprocess.PIPE, start_new_session=True))
            told, deadline = False, float("inf")
            while None in (statuses := [node.poll() for node in nodes]) and time.monotonic() < deadline:
                if flag.signal and not told:
                    told = True
                    for connection in nodes:
                        with suppress(OSError):
                            assert connection.stdin is not None
                            os.write(connection.stdin.fileno(), f"{flag.signal}\n".encode())
                if least is None or sum(not status for status in statuses) < least:
                    if _SSH_FAILED in statuses:
                        break
                    if any(status in (1, 2, 126, 127) for status in statuses):
                        deadline = min(deadline, time.monotonic() + _GRACE)
                time.sleep(0.1)
    except FileNotFoundError:
        raise UserError(f"--hostfile needs {ssh[0]}; install it, or name a command in ENVTRAINER_SSH") from None
    finally:
        for connection in nodes:
            connection.kill()
            connection.communicate()
    if least is not None and 0 in statuses:
        return 0
    if _SSH_FAILED in statuses:
        host = hosts[statuses.index(_SSH_FAILED)][0]
        raise RunError(f"ssh to {host} failed or was disconnected; check that `ssh {host} true` works with no password")
    return next((status for status in statuses if status), 0)


def follow_stdin() -> None:
    """On a host: take signals from standard input, and die when the connection does."""

    def follow() -> None:
        while received := os.read(0, 16):
            os.kill(os.getpid(), int(received))
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=follow, daemon=True).start()
