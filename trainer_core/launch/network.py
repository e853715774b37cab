"""Which addresses a job listens on. On one machine: loopback alone."""

import ipaddress
import os
import socket
import time
from dataclasses import dataclass, field
from datetime import timedelta

import psutil
import torch.distributed as dist

from trainer_core.errors import UserError
from trainer_core.launch.topology import Topology
from trainer_core.stores import StorePath
from trainer_core.stores.bucket import BucketPath

LOOPBACK = "127.0.0.1"
_NAME_PATIENCE = 120.0  # a scheduler may register a node's name only once the node runs


@dataclass(frozen=True)
class Meeting:
    """Where one node's workers find the others."""

    host: str
    port: int
    first_rank: int
    size: int
    environment: dict[str, str] = field(default_factory=dict)


def _listen(address: str, port: int) -> socket.socket:
    try:
        return socket.create_server((address, port), family=_family(address), backlog=4096)
    except OSError as error:
        raise UserError(
            f"cannot listen on {address}:{port}: {error.strerror}; give --rendezvous another port"
        ) from None


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def host_store(address: str, port: int = 0) -> dist.TCPStore:
    # Given only a port, torch would listen on every interface.
    port = (listener := _listen(address, port)).getsockname()[1]
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(address, address)
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def node_listener(topology: Topology, folder: StorePath | None) -> tuple[str, str, socket.socket]:
    """Returns the host that this node advertises, the address that it listens on, and its socket."""
    host, port = topology.rendezvous or ("", 0)
    is_named = topology.is_address_named and bool(host)
    if topology.node_rank:  # `host` is node 0's
        is_named, host, port = is_named and is_public(_resolved(host)), own_address(host), 0
    elif not host and isinstance(folder, BucketPath):
        host = own_address(_resolved(folder.host))
    elif not host:
        host = _resolved(socket.gethostname())
    address = interface_for(host, is_named)
    return host, address, _listen(address, port)


def interface_for(host: str, is_named: bool) -> str:
    """Returns the address to listen on for connections to `host`. A public one is refused unless the user named it."""
    address, own = _resolved(host), _own_addresses()
    if is_loopback(host) or (address in own and not is_loopback(address)):
        exposed = [] if is_named else [address]
    else:  # a name that only this machine resolves to loopback, or an address behind NAT
        exposed = [one for one in own if _family(one) == _family(address)]
        address = "::" if ":" in address else "0.0.0.0"
    if public := next(filter(is_public, exposed), None):
        private = [one for one in own if not (is_public(one) or is_loopback(one) or one.startswith("fe80"))]
        raise UserError(
            f"this node would listen on the public address {public}, and a job's connections have no authentication. "
            f"Name an address in a private network, as in --rendezvous {next(iter(private), '10.0.0.1')}:29400, or "
            f"name {public} there if a firewall protects it"
        )
    return address


def _resolved(host: str) -> str:
    deadline = time.monotonic() + _NAME_PATIENCE
    while True:
        try:
            return min((str(found[4][0]) for found in socket.getaddrinfo(host, None)), key=_family)
        except socket.gaierror as error:
            if time.monotonic() > deadline:
                raise UserError(f"cannot find {host}: {error.strerror}; give --rendezvous an IP address") from None
            time.sleep(1)


def _own_addresses() -> dict[str, str]:
    """Returns the name of the interface that has each of this machine's IP addresses."""
    entries = ((name, entry) for name, found in psutil.net_if_addrs().items() for entry in found)
    return {entry.address: name for name, entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)}


def is_public(address: str) -> bool:
    return ipaddress.ip_address(address).is_global


def reach_store(host: str, port: int, seconds: float) -> dist.TCPStore:
    return dist.TCPStore(host, port, is_master=False, timeout=timedelta(seconds=seconds))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def own_address(peer: str) -> str:
    """This machine's address on the route to `peer`. Nothing is sent."""
    with socket.socket(_family(address := _resolved(peer)), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return str(probe.getsockname()[0])


def interface_settings(peer: str) -> dict[str, str]:
    """Variables that keep the collectives on the interface that reaches `peer`, unless the user has chosen one."""
    address, own = own_address(peer), _own_addresses()
    variables = ["GLOO_SOCKET_IFNAME"]
    # Between machines NCCL finds the fast network better than a route does, but it might choose a public one.
    if is_loopback(address) or any(is_public(one) for one in own if _family(one) == _family(address)):
        variables.append("NCCL_SOCKET_IFNAME")
    return {variable: own[address] for variable in variables if address in own and variable not in os.environ}
