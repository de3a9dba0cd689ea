"""Imported by every Python process of a dry run's kernel: no network, and no writing to the inputs.

It catches bugs in a kernel, even where file permissions do not apply (root). It is no security boundary.
"""

import os
import socket
import sys
from pathlib import Path
from typing import Any

INPUT_DIRECTORY = Path(sys.prefix, "../kaggle/input")
INPUTS = [path.resolve() for pattern in ("*/*", "*/*/*") for path in INPUT_DIRECTORY.glob(pattern) if path.is_symlink()]
DNS_EVENTS = {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"}
SOCKET_EVENTS = {"socket.connect", "socket.sendto"}
# By event, the arguments that name a path which the call modifies.
PATH_INDICES = {"os.mkdir": [0], "os.remove": [0], "os.rmdir": [0], "os.rename": [0, 1], "os.chmod": [0]}
EVENTS = {*DNS_EVENTS, *PATH_INDICES, *SOCKET_EVENTS, "open"}


def _reject_input_write(path: object) -> None:
    if isinstance(path, str | os.PathLike) and any(map(Path(path).resolve().is_relative_to, INPUTS)):
        raise PermissionError(f"{path} is read-only, as on Kaggle")


def _audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in EVENTS:  # The hook runs for every call of id(), among other frequent events.
        return
    if event in DNS_EVENTS or (event in SOCKET_EVENTS and arguments[0].family != socket.AF_UNIX):
        raise OSError("A dry run has no network")
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        _reject_input_write(arguments[0])
    for index in PATH_INDICES.get(event, []):
        _reject_input_write(arguments[index])


sys.addaudithook(_audit_event)
