"""Network interfaces, and which of them the kernel would use."""

import ipaddress
import socket
from dataclasses import dataclass
from pathlib import Path

import netifaces

from ncclauto.host.sysfs import number


@dataclass(frozen=True)
class Interface:
    name: str
    addresses: list[str]  # with prefix lengths; NCCL and gloo use the first
    mtu: int = 0
    speed: int = 0  # Mb/s; 0 when unknown

    @property
    def ip(self) -> str:
        return self.addresses[0].partition("/")[0]

    @property
    def loopback(self) -> bool:
        return self.ip.startswith("127.") or self.ip == "::1"

    def holds(self, ip: str) -> bool:
        return any(address.partition("/")[0] == ip for address in self.addresses)


def interfaces() -> list[Interface]:
    """Those with an address that is not link-local IPv6. Old NCCL takes them even when down."""
    found = []
    for name in netifaces.interfaces():
        folder = Path("/sys/class/net", name)
        try:
            families = netifaces.ifaddresses(name)
        except ValueError:  # it has just gone
            continue
        addresses = [
            _with_prefix(entry["addr"], entry.get("netmask", ""))
            for family in (netifaces.AF_INET, netifaces.AF_INET6)
            for entry in families.get(family, ())
            if "%" not in entry["addr"]
        ]
        if addresses:
            found.append(
                Interface(name, addresses, number(folder / "mtu"), number(folder / "speed"))
            )
    return found


def _with_prefix(ip: str, netmask: str) -> str:
    mask = netmask.partition("/")[0]
    return f"{ip}/{int(ipaddress.ip_address(mask)).bit_count()}" if mask else ip


def route(host: str) -> list[str]:
    """The address that `host` resolves to and ours on the way there. Sends no packet."""
    try:
        answers = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return []
    for family, kind, _, _, address in answers:
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return [str(address[0]), probe.getsockname()[0]]
        except OSError:
            continue
    return []
