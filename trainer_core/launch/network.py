"""Which addresses a job listens on. On one machine: loopback alone."""

import ipaddress
import os
import socket
from dataclasses import dataclass, field
from datetime import timedelta

import psutil
import torch.distributed as dist

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Meeting:
    """Where one node's workers find the others."""

    host: str
    port: int
    first_rank: int
    size: int
    environment: dict[str, str] = field(default_factory=dict)


def host_store(address: str, port: int = 0) -> dist.TCPStore:
    # Given only a port, torch would listen on every interface.
    both = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family, dualstack_ipv6=both, backlog=4096)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address or LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def reach_store(host: str, port: int, seconds: float) -> dist.TCPStore:
    return dist.TCPStore(host, port, is_master=False, timeout=timedelta(seconds=seconds))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def own_address(peer: str) -> str:
    """This machine's address on the route to `peer`. Nothing is sent."""
    family, _, _, _, target = socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def interface_settings(peer: str) -> dict[str, str]:
    """Variables that keep the collectives on the interface that reaches `peer`, unless the user has chosen one."""
    address = own_address(peer)
    interfaces = psutil.net_if_addrs().items()
    name = next((name for name, entries in interfaces if any(e.address == address for e in entries)), None)
    # Between machines NCCL finds the fast network better than a route does.
    variables = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if is_loopback(address) else ("GLOO_SOCKET_IFNAME",)
    return {variable: name for variable in variables if name and variable not in os.environ}
