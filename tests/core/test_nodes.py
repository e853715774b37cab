"""Several launchers as one job."""

import getpass
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.harness.runs import FAULTS, ROOT, Tiny, free_port, records, wait_until
from tests.test_docs import blocks
from trainer_core import UserError
from trainer_core.launch.hostfile import read_hosts
from trainer_core.launch.topology import find_topology

PACE = """
import time
from trainer_core import hookimpl

@hookimpl
def trainer_before_update():
    time.sleep(1)
"""


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_FAULT", '{"pause": 0.1}')
    made = Tiny(tmp_path, plugins=[FAULTS], checkpoint={"every": 2}, train={"hang_timeout": "5m"})
    started, start = [], made.start
    made.start = lambda *args, **kwargs: started.append(start(*args, **kwargs)) or started[-1]
    yield made
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def two_hosts():
    """Each host's network namespace, where those can be made, and the first one's address."""
    names = [f"envtrainer{os.getpid()}{letter}" for letter in "ab"]
    steps = [f"netns add {name}" for name in names]
    steps.append(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
    for number, name in enumerate(names, 1):
        steps += [f"-n {name} address add 10.77.0.{number}/24 dev wire"]
        steps += [f"-n {name} link set {link} up" for link in ("wire", "lo")]

    def ip(step):
        return shutil.which("ip") and subprocess.run(["ip", *step.split()], capture_output=True).returncode == 0

    made = all(map(ip, steps))
    print("in network namespaces" if made else "on loopback, since network namespaces cannot be made here")
    yield (names, "10.77.0.1") if made else ([None, None], "127.0.0.1")
    for name in names:
        ip(f"netns delete {name}")


@pytest.mark.parametrize(
    ("env", "victim"),
    [
        ("bmtrain", 0),
        pytest.param("pytorch", 1, marks=pytest.mark.exhaustive),
        pytest.param("deepspeed", 1, marks=pytest.mark.exhaustive),
    ],
)
def test_two_nodes_go_on_when_one_is_killed_and_returns(tiny, two_hosts, env, victim):
    networks, address = two_hosts
    tiny.file(env=env)
    shared = ["--nnodes=2", f"--rendezvous={address}:{free_port()}", "--max-restarts=2"]
    nodes = [tiny.start(*shared, f"--node-rank={node}", network=networks[node]) for node in (0, 1)]
    wait_until(lambda: tiny.last_step() >= 5 or any(node.poll() is not None for node in nodes), "five steps", 300)
    assert nodes[victim].poll() is None, nodes[victim].output()
    os.killpg(nodes[victim].pid, signal.SIGKILL)
    nodes[victim] = tiny.start(*shared, f"--node-rank={victim}", network=networks[victim])
    assert [node.wait(300) for node in nodes] == [0, 0], [node.output() for node in nodes]
    launches = json.loads((tiny.run / "run.json").read_text())["launches"]
    assert [(launch["ranks"], launch["step"] > 0) for launch in launches] == [(2, False), (2, True)]
    tiny.assert_equals(tiny.plain(), records(tiny.run))


def test_nodes_that_do_not_share_the_run_folder_are_refused(tiny):
    (plugin := tiny.folder / "impatient.py").write_text("from trainer_core.run import sharing\nsharing._PATIENCE = 2")
    tiny.file(run_dir="run", plugins=[str(plugin)])
    port, nodes = free_port(), []
    for node in (0, 1):
        (home := tiny.folder / f"host{node}").mkdir()
        nodes.append(tiny.start("--nnodes=2", f"--rendezvous=127.0.0.1:{port}", f"--node-rank={node}", cwd=home))
    assert [node.wait(300) for node in nodes] == [2, 2]
    assert "put it on a shared file system" in nodes[0].output()


def test_a_public_address_is_refused_unless_it_is_named(tiny, two_hosts):
    (network, _), _ = two_hosts
    if network is None:
        pytest.skip("needs network namespaces, to give a host a public address that nothing can reach")
    subprocess.run(["ip", "-n", network, "address", "add", "11.0.0.1/32", "dev", "lo"], check=True)
    (plugin := tiny.folder / "named.py").write_text("import socket\nsocket.gethostname = lambda: '11.0.0.1'")
    tiny.file(plugins=[str(plugin)], train={"steps": 1})
    by_slurm = [os.environ | slurm(0, 2, nodes, "11.0.0.1", per_node="1(x2)") for nodes in (2, 3)]
    refused = [tiny.start("--nnodes=1:2", network=network), *(tiny.start(env=env, network=network) for env in by_slurm)]
    for node in refused:
        assert node.wait(100) == 2 and "would listen on the public address 11.0.0.1" in node.output()
        assert "--rendezvous 10.77.0.1:29400" in node.output()
    assert tiny.start("--nnodes=1:1", "--rendezvous=11.0.0.1:29400", network=network).wait(100) == 0


def test_nodes_with_different_recipes_are_told_the_key(tiny):
    tiny.file()
    words = ("--nnodes=2", f"--rendezvous=127.0.0.1:{free_port()}")
    nodes = [tiny.start(*words, f"--node-rank={node}", f"seed={node}") for node in (0, 1)]
    assert [node.wait(100) for node in nodes] == [2, 2]
    assert "node 1 differs from node 0 in seed" in nodes[1].output()


@pytest.fixture
def ssh_command(tmp_path):
    """An ssh server of the test's own on loopback, and the command that logs in to it."""
    if not (server := shutil.which("sshd", path=f"/usr/sbin:{os.environ['PATH']}")):
        pytest.skip("needs an ssh server: install openssh-server")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    port, cache = free_port(), os.environ["ENVTRAINER_CACHE"]
    settings = f"ListenAddress 127.0.0.1:{port}\nHostKey {tmp_path}/host\nAuthorizedKeysFile {tmp_path}/user.pub\n"
    settings += f"StrictModes no\nPidFile none\nPasswordAuthentication no\nSetEnv ENVTRAINER_CACHE={cache}\n"
    (tmp_path / "sshd_config").write_text(settings)
    (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host.pub').read_text()}")
    with (tmp_path / "sshd.log").open("w") as log:
        process = subprocess.Popen([server, "-D", "-e", "-f", tmp_path / "sshd_config"], stderr=log)
    wait_until(lambda: "listening" in (tmp_path / "sshd.log").read_text(), "the ssh server", 20)
    yield f"ssh -F none -p {port} -i {tmp_path}/user -o UserKnownHostsFile={tmp_path}/known"
    process.terminate()
    process.wait()


def test_a_hostfile_over_ssh_saves_on_a_signal(tiny, ssh_command, monkeypatch):
    monkeypatch.setenv("ENVTRAINER_SSH", ssh_command)
    tiny.values["train"]["steps"] = 2000
    tiny.file(checkpoint={"every": 0})
    (tiny.folder / "hosts").write_text(f"# two nodes\n127.0.0.1 slots=1\n{getpass.getuser()}@127.0.0.1 slots=2\n")
    launcher = tiny.start("--hostfile", tiny.folder / "hosts", f"--rendezvous=127.0.0.1:{free_port()}")
    wait_until(lambda: tiny.last_step() >= 2 or launcher.poll() is not None, "two steps", 300)
    launcher.terminate()
    assert launcher.wait(100) == 128 + signal.SIGTERM, launcher.output()
    manifest = json.loads((tiny.run / f"checkpoints/step-{tiny.last_step():08d}/manifest.json").read_text())
    assert manifest["layout"]["ranks"] == 3
    monkeypatch.delenv("TEST_FAULT")
    alone = tiny.fit(stop_at=2, run_dir=str(tiny.folder / "alone"))
    assert [r["loss"] for r in records(tiny.run)[:2]] == pytest.approx([r["loss"] for r in alone], abs=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("way", ["--min-nodes", "torchrun"])
def test_an_elastic_job_goes_on_without_a_node(tiny, way, request, monkeypatch):
    (pace := tiny.folder / "pace.py").write_text(PACE)
    recipe, port = tiny.file(plugins=[str(pace)]), free_port()
    if way == "torchrun":
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2", "--max-restarts=3"]
        command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
        work = ["-m", "trainer_core", "launch", recipe]
        hosts = [f"--rdzv-conf=is_host={host},last_call_timeout=10,keep_alive_interval=1" for host in (1, 0)]
        job, other = (subprocess.Popen([*command, host, *work], cwd=tiny.folder) for host in hosts)
        request.addfinalizer(other.kill)
    else:
        monkeypatch.setenv("ENVTRAINER_SSH", request.getfixturevalue("ssh_command"))
        (tiny.folder / "hosts").write_text("127.0.0.1 slots=1\n" * 2)
        job = tiny.start("--hostfile", tiny.folder / "hosts", "--min-nodes=1")
    request.addfinalizer(job.terminate)

    def sizes():
        return [launch["ranks"] for launch in json.loads((tiny.run / "run.json").read_text())["launches"]]

    wait_until(lambda: tiny.last_step() >= 4 and sizes()[-1] == 2, "a team of two", 300)
    if way == "torchrun":
        doomed = [psutil.Process(other.pid), *psutil.Process(other.pid).children(recursive=True)]
    else:
        # Its connection, with which the host's launcher dies.
        doomed = [child for child in psutil.Process(job.pid).children() if child.name() == "ssh"][:1]
    for process in doomed:
        process.kill()
    assert job.wait(300) == 0
    assert sizes()[-2:] == [2, 1]
    tiny.assert_equals(tiny.plain(), records(tiny.run))


@pytest.mark.exhaustive
@pytest.mark.parametrize("way", ["--node-rank", "--hostfile", "torchrun"])
def test_the_manuals_commands(tiny, way, request, monkeypatch):
    (script,) = (block for block in blocks((ROOT / "docs/guides/clusters.md").read_text(), "sh") if way in block)
    script = re.sub("node[01]", "127.0.0.1", script).replace("29400", str(free_port()))
    script = script.replace("slots=8", "slots=1").replace("-node 8", "-node 1 --local-addr 127.0.0.1")
    if way == "--hostfile":
        monkeypatch.setenv("ENVTRAINER_SSH", request.getfixturevalue("ssh_command"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    tiny.file()
    scripts = {"--node-rank": script.splitlines(), "--hostfile": [script], "torchrun": [script] * 2}[way]
    nodes = [subprocess.Popen(["bash", "-ec", one], cwd=tiny.folder) for one in scripts]
    try:
        assert not any(node.wait(300) for node in nodes)
    finally:
        for node in nodes:
            node.kill()
    assert json.loads((tiny.run / "run.json").read_text())["launches"][0]["ranks"] == 2
    tiny.assert_equals(tiny.plain(), records(tiny.run))


def test_hostfiles(tmp_path):
    (path := tmp_path / "hosts").write_bytes("a slots=8\r\n\r\nme@b # spare\r\n".encode("utf-8-sig"))
    assert read_hosts(path) == [("a", 8), ("me@b", None)]
    path.write_text("a\n-oProxyCommand=x\n")
    with pytest.raises(UserError, match="hosts:2: cannot read"):
        read_hosts(path)


def slurm(task, tasks, nodes, hosts="127.0.0.1", per_node="2", job=7):
    names = ("PROCID", "LOCALID", "STEP_NUM_TASKS", "STEP_NUM_NODES", "STEP_NODELIST", "STEP_TASKS_PER_NODE", "JOB_ID")
    values = (task, task, tasks, nodes, hosts, per_node, job)
    return {"SLURM_NODEID": "0"} | {f"SLURM_{name}": str(value) for name, value in zip(names, values, strict=True)}


def test_srun_with_one_task_a_node(monkeypatch):
    for name, value in slurm(2, 4, 4, "gpu[07-09,12],spare", "1(x4)").items():
        monkeypatch.setenv(name, value)
    topology = find_topology(None, 1, 0, None, 3)
    assert (topology.nnodes, topology.node_rank, topology.rendezvous) == (4, 2, ("gpu07", 20007))


def test_with_sruns_variables_for_one_task_a_rank(tiny):
    tiny.file()
    port = free_port()
    ranks = [tiny.start(f"--rendezvous=127.0.0.1:{port}", env=os.environ | slurm(task, 2, 1)) for task in (0, 1)]
    assert [rank.wait(300) for rank in ranks] == [0, 0], [rank.output() for rank in ranks]
    tiny.assert_equals(tiny.plain(), records(tiny.run))
