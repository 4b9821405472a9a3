"""Keeps a TensorFlow server's port, where anyone can run code, from all but its cluster.

TensorFlow listens on every interface, and has no setting for that. So before the server starts to serve, its socket is
exchanged for one that listens on the task's own address.
"""

import contextlib
import ctypes
import ipaddress
import os
import re
import socket
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from cifar10_estimator.errors import UserError

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_EVERYWHERE = "0.0.0.0"
_SECS_TO_RESOLVE = 120.0  # a new pod's name takes a while to be known
_SO_ATTACH_FILTER, _EPOLL_CTL_ADD = 26, 1
# Of a packet filter: its instructions, and where it finds the kind of a packet's interface and its IPv4 destination.
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_INTERFACE_KIND, _DESTINATION = 2**32 - 0x1000 + 28, 2**32 - 0x100000 + 16
_LOOPBACK_KIND = 772


def _host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]") or "localhost"


def _resolved(host: str) -> list[Address]:
    """IPv4 comes first. Empty while the name is not known."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return sorted((ipaddress.ip_address(each[4][0]) for each in found), key=lambda address: address.version)


def _family(address: Address) -> socket.AddressFamily:
    return socket.AF_INET if address.version == 4 else socket.AF_INET6


def _is_here(address: Address) -> bool:
    try:
        with socket.socket(_family(address)) as trial:
            trial.bind((str(address), 0))
    except OSError:
        return False
    return True


def _here(host: str) -> Address | None:
    """Its address, if that is this machine's."""
    return next(filter(_is_here, _resolved(host)), None)


def _address_towards(hosts: Sequence[str]) -> Address | None:
    """The one by which this machine would reach them. Connecting a datagram socket sends nothing."""
    for address in (address for host in hosts for address in _resolved(host) if address.version == 4):
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as trial:
            trial.connect((str(address), 9))
            return ipaddress.ip_address(trial.getsockname()[0])
    return None


def _drop_outsiders(listener: socket.socket, but_for: Address | None = None) -> None:
    """Only packets from this machine get through, and those that are sent to the address `but_for`."""
    steps = [(_LOAD, 0, 0, _INTERFACE_KIND), (_JUMP_IF_EQUAL, 3 if but_for else 1, 0, _LOOPBACK_KIND)]
    if but_for:
        steps += [(_LOAD, 0, 0, _DESTINATION), (_JUMP_IF_EQUAL, 1, 0, int(but_for))]
    steps += [(_RETURN, 0, 0, 0), (_RETURN, 0, 0, 2**32 - 1)]  # keep none of the packet, or all
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(steps), ctypes.addressof(program)))


def _own_socket(host: str, others: Sequence[str], is_whole: bool) -> tuple[socket.socket, str]:
    """A new one, and the address to bind it to."""
    deadline = time.monotonic() + _SECS_TO_RESOLVE
    while time.monotonic() < deadline:
        own, elsewhere = _here(host), [other for other in others if not _here(other)]
        if own and not (own.is_loopback and elsewhere):
            listener = socket.socket(_family(own))
            if is_whole and not elsewhere:
                _drop_outsiders(listener)
            return listener, str(own)
        # Debian gives a machine's own name a loopback address, and a container may be known by its host's.
        if _resolved(host) and (outward := _address_towards(elsewhere or [host])):
            listener = socket.socket()
            _drop_outsiders(listener, but_for=outward)
            return listener, _EVERYWHERE
        time.sleep(1)
    raise UserError(f"This task cannot tell which of the machine's addresses {host} is; write that one in TF_CONFIG.")


def _sockets_on(port: int) -> Iterator[tuple[int, socket.socket]]:
    """This process's, each with its descriptor."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                continue
            found = socket.socket(fileno=os.dup(descriptor))
        except OSError:  # it has been closed since
            continue
        with found:
            is_tcp = found.family in (socket.AF_INET, socket.AF_INET6) and found.type == socket.SOCK_STREAM
            if is_tcp and found.getsockname()[1] == port:
                yield descriptor, found


def _watchers(descriptor: int) -> list[tuple[int, bytes]]:
    """The epoll sets in which gRPC waits for it, each with the `epoll_event` that it is there under."""
    layout = "=IQ" if os.uname().machine == "x86_64" else "IQ"  # packed on that one alone
    found = []
    for path in Path("/proc/self/fdinfo").iterdir():
        with contextlib.suppress(OSError):
            if entry := re.search(rf"tfd: +{descriptor} events: +(\w+) data: +(\w+)", path.read_text()):
                found.append((int(path.name), struct.pack(layout, int(entry[1], 16), int(entry[2], 16))))
    return found


def _exchange(port: int, new: socket.socket, address: str) -> None:
    listening = [
        descriptor for descriptor, old in _sockets_on(port) if old.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    ]
    if len(listening) != 1 or not (watchers := _watchers(listening[0])):
        raise OSError("its socket was not found")
    # Both listen for a moment, so that gRPC never meets a socket that does not.
    for _, old in _sockets_on(port):
        old.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    new.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    new.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    new.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    new.setblocking(False)
    new.bind((address, port))
    new.listen(socket.SOMAXCONN)
    os.dup2(new.fileno(), listening[0], inheritable=False)
    new.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 0)

    for _, each in _sockets_on(port):  # whoever has connected meanwhile must do so again
        if not each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
    libc = ctypes.CDLL(None, use_errno=True)
    for epoll, event in watchers:
        if libc.epoll_ctl(epoll, _EPOLL_CTL_ADD, listening[0], event):
            raise OSError(os.strerror(ctypes.get_errno()))


@contextlib.contextmanager
def confined(own: str, others: Sequence[str], is_whole: bool) -> Iterator[Callable[[int], None]]:
    """Make the server within the block, without starting it, and call what this yields with its port.

    The addresses are host:port. `is_whole` says that no further task will come, from any other machine.
    """
    host = _host_of(own)
    if host in (_EVERYWHERE, "::"):  # the user asks for that
        yield lambda port: None
        return
    listener, address = _own_socket(host, list(map(_host_of, others)), is_whole)

    def confine(port: int) -> None:
        try:
            _exchange(port, listener, address)
        except OSError as error:
            raise UserError(
                f"The port of {own} cannot be kept from other machines on this system ({error}); on a private network, "
                f"write its host as {_EVERYWHERE} in this task's TF_CONFIG."
            ) from None

    with listener:
        yield confine
