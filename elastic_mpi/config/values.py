"""Defines the kinds of value that a setting can have, and how each is read and written as a flag.

A reader takes text from a flag, or whatever YAML or Python gave, including its own result. It
raises a `ValueError` whose text continues the sentence "--flag 'value' ...".
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeGuard

from elastic_mpi.config.units import parse_duration, parse_size

PROTOCOLS = ("elastic-mpi", "tcp", "tls")


@dataclass(frozen=True)
class Kind:
    """A kind of value, with its reader, its writer and its placeholder in `--help`."""

    metavar: str
    read: Callable[[Any], Any]
    write: Callable[[Any], str] = str
    repeats: bool = False  # Its flag may be given several times, and `read` gets all the values.


def _switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("must be true or false")
    return word in ("true", "yes", "on", "1")


def _text(value: object) -> str:
    if not str(value).strip():
        raise ValueError("is empty. Check for a shell variable that is not set")
    return str(value)


def _path(value: object) -> Path:
    return Path(os.path.abspath(os.path.expanduser(_text(value))))


def _whole(value: object, least: int, most: float = math.inf) -> int:
    text = str(value).strip()
    if not text.isdecimal() or not least <= int(text) <= most:
        bounds = f"{least} or more" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"must be a whole number, {bounds}")
    return int(text)


def _port(value: object) -> int:
    return _whole(value, 0, 65535)


def _ports(value: object) -> str:
    match = re.fullmatch(r"(\d+)(?::(\d+))?", str(value).strip())
    if not match or max(int(port) for port in match.groups("0")) > 65535:
        raise ValueError("must be a port up to 65535, or a range like 9000:9100")
    if match[2] and int(match[2]) <= int(match[1]):
        raise ValueError("must give the lower port first, like 9000:9100")
    return match[0]


def ports_in(ports: str) -> range:
    """List the ports in a value of the kind `PORTS`."""
    first, _, last = ports.partition(":")
    return range(int(first), int(last or first) + 1)


def _gpus(value: object) -> float:
    with contextlib.suppress(ValueError, ZeroDivisionError):
        number = Fraction(str(value).strip())
        if number > 0 and (number < 1 or number.denominator == 1):
            return float(number)
    raise ValueError("must be a whole number, or a fraction like 0.5 or 1/3 to share a GPU")


def _signal(value: object) -> signal.Signals:
    word = str(value).strip().upper().removeprefix("SIG")
    with contextlib.suppress(KeyError, ValueError):
        return signal.Signals(int(word)) if word.isdecimal() else signal.Signals[f"SIG{word}"]
    raise ValueError("is not a signal. Write it like USR1 or SIGTERM")


def _period(value: object) -> float:
    seconds = parse_duration(str(value))
    if seconds <= 0:
        raise ValueError("must be longer than zero")
    return seconds


def _size_or_auto(value: object) -> int | None:
    return None if str(value).strip().lower() == "auto" else parse_size(str(value))


def _memory(value: object) -> int | float | None:
    """Read a memory limit as bytes, a fraction, 0 for no limit, or `None` for auto."""
    text = str(value).strip().lower()
    if text == "auto":
        return None
    if text == "none" or re.fullmatch(r"0+\.?0*", text):
        return 0
    if re.fullmatch(r"0?\.\d+|1(\.0*)?", text):
        return float(text)
    try:
        size = parse_size(text)
    except ValueError:
        raise ValueError(
            "is not a size. Write it like 4GB, 4GiB or 4G, a fraction like 0.25, auto, "
            "or 0 for no limit"
        ) from None
    if size < 10**6:
        raise ValueError(f"is only {size} bytes. Give a unit, as in 4GB or 4000M")
    return size


def _protocol(value: object) -> str:
    name = str(value).strip().lower().removesuffix("://")
    if name not in PROTOCOLS:
        raise ValueError(f"is not supported. Choose from {', '.join(PROTOCOLS)}")
    return name


def _shuffle(value: object) -> str:
    name = str(value).strip().lower()
    if name not in ("files", "p2p"):
        raise ValueError("must be files or p2p")
    return name


_HOST = r"(?:\[[0-9a-fA-F:.]+\]|[\w.-]+)"
_NOT_AN_HTTP_ADDRESS = "is not an address. Write it like 127.0.0.1:8787 or :8787"


def _address(value: object) -> str:
    match = re.fullmatch(rf"(?:[\w-]+://)?{_HOST}:(\d+)", str(value).strip())
    if not match or int(match[1]) > 65535:
        raise ValueError("is not an address. Write it like tcp://node12:8786")
    return match[0]


def _http_addresses(value: object) -> str:
    """Read any form of Dask's `dashboard_address` as `HOST:PORT`, or several joined by commas."""
    several = [value] if _is_host_and_port(value) or not isinstance(value, list | tuple) else value
    texts = (_http_text(each) for each in several)
    endpoints = http_endpoints(",".join(texts))
    return ",".join(_write_endpoint(host, port) for host, port in endpoints)


def _is_host_and_port(value: object) -> TypeGuard[tuple[str, object]]:
    """Tell such a pair from a tuple of ports, which Dask makes of the variable `8787,8887`."""
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str)


def _http_text(address: object) -> str:
    if isinstance(address, list | tuple) and len(address) == 2:
        return _write_endpoint(str(address[0]), address[1])
    if isinstance(address, list | tuple) and len(address) == 1:
        return str(address[0])
    if isinstance(address, bool):
        raise ValueError(_NOT_AN_HTTP_ADDRESS)
    return str(address)


def _write_endpoint(host: str, port: object) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def http_endpoints(addresses: str) -> list[tuple[str, int]]:
    """Split a value of the kind `HTTP_ADDRESS` into hosts and ports.

    As in Dask, a port alone is on all interfaces, and a host alone gets any free port.
    """
    endpoints = []
    for address in addresses.split(","):
        text = re.sub(r"^https?://", "", address.strip())
        if re.fullmatch(r"-?\d+", text):
            text = f":{text}"
        match = re.fullmatch(rf"({_HOST})?(?::(\d+))?", text)
        if not text or not match or int(match[2] or 0) > 65535:
            raise ValueError(_NOT_AN_HTTP_ADDRESS)
        endpoints.append(((match[1] or "").strip("[]"), int(match[2] or 0)))
    return endpoints


def _options(value: object) -> dict[str, Any]:
    example = """Write a JSON object in single quotes, like '{"nthreads": 2}'"""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"is not JSON ({error.msg} at character {error.pos + 1}). {example}"
            ) from None
    if not isinstance(value, Mapping):
        raise ValueError(f"is not a JSON object. {example}")
    return dict(value)


def _resources(value: object) -> dict[str, float]:
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        words = re.sub(r"\s*=\s*", "=", str(value)).replace(",", " ").split()
        pairs = [word.partition("=")[::2] for word in words]
    try:
        amounts = {str(name): float(amount) for name, amount in pairs}
        if all(name and 0 <= amount < math.inf for name, amount in amounts.items()):
            return amounts
    except (TypeError, ValueError):
        pass
    raise ValueError("must be names with amounts, like 'GPU=1 MEMORY=10e9'")


def _preloads(value: object) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(os.path.expanduser(_text(item)) for item in items)


def _span(value: object) -> tuple[int, int]:
    text = ":".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    match = re.fullmatch(r"(\d+)(?::(\d+))?", text.strip())
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise ValueError("must be a number like 4, or MIN:MAX like 2:8")
    return int(match[1]), int(match[2] or match[1])


def _scripts(value: object) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(map(_path, value if isinstance(value, list | tuple) else [value])))


def _spans(value: object) -> tuple[tuple[int, int], ...]:
    is_nested = isinstance(value, tuple) and all(isinstance(each, tuple) for each in value)
    several: Any = value if is_nested or isinstance(value, list) else [value]
    return tuple(map(_span, several))


def _write_span(span: tuple[int, int]) -> str:
    return f"{span[0]}:{span[1]}"


def _write_seconds(seconds: float) -> str:
    return f"{seconds:.15g}s"


def _write_resources(amounts: Mapping[str, float]) -> str:
    return ",".join(f"{name}={amount}" for name, amount in amounts.items())


SWITCH = Kind("", _switch)
NAME = Kind("NAME", _text)
PATH = Kind("PATH", _path)
COUNT = Kind("N", lambda value: _whole(value, 0))
POSITIVE = Kind("N", lambda value: _whole(value, 1))
GPUS = Kind("N", _gpus)
SIGNAL = Kind("SIGNAL", _signal)
PORT = Kind("PORT", _port)
PORTS = Kind("PORT[:PORT]", _ports)
DURATION = Kind("DURATION", lambda value: parse_duration(str(value)), _write_seconds)
PERIOD = Kind("DURATION", _period, _write_seconds)
SIZE_OR_AUTO = Kind("SIZE", _size_or_auto)
MEMORY = Kind("SIZE", _memory)
PROTOCOL = Kind("NAME", _protocol)
SHUFFLE = Kind("files|p2p", _shuffle)
ADDRESS = Kind("ADDRESS", _address)
HTTP_ADDRESS = Kind("[HOST]:PORT", _http_addresses)
OPTIONS = Kind("JSON", _options, json.dumps)
RESOURCES = Kind("NAME=N,...", _resources, _write_resources, repeats=True)
PRELOADS = Kind("MODULE", _preloads, repeats=True)
SCRIPTS = Kind("PATH", _scripts, repeats=True)
SPAN = Kind("N|MIN:MAX", _span, _write_span)
SPANS = Kind(SPAN.metavar, _spans, _write_span, repeats=True)


def as_text(kind: Kind, value: Any) -> str | list[str]:
    """Write a value as the text, or the list of texts, from which `kind.read` makes it again."""
    texts = [kind.write(each) for each in (value if isinstance(value, tuple) else [value])]
    return texts[0] if len(texts) == 1 else texts
