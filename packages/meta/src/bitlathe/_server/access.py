"""Who may use the server: whoever has its key, or without one, anything but a web page.

Any page can make a browser post to a local port, and by changing its own name's address it can
read the response too. The first shows in `Origin`, and the second in `Host`.
"""

from __future__ import annotations

import ipaddress
import secrets
import socket
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from bitlathe._server.errors import ApiError

_PRIVATE_DOMAINS = (".localhost", ".local", ".internal")
"""Nobody can register a name in these."""


class Access:
    """`host` is the address to listen on, as the user gave it."""

    def __init__(self, key: str | None, origins: Sequence[str], host: str) -> None:
        if key is not None and not (key and all("!" <= each <= "~" for each in key)):
            raise ValueError(
                "serve: --api-key must be one or more printable ASCII letters, no spaces"
            )
        self._key = key
        self.origins = list(map(_checked_origin, origins))
        self._hosts = {"localhost", host.lower(), socket.gethostname().lower()}
        self._hosts.update(filter(None, (urlsplit(each).hostname for each in self.origins)))
        self._is_on_a_network = not (host == "localhost" or _is_address(host, loopback=True))

    def check_source(self, headers: Headers) -> None:
        if self._key is not None or "*" in self.origins:
            return
        if (origin := headers.get("origin")) is not None and origin not in self.origins:
            raise _forbidden(f"the page {origin!r} may not use this server")
        if not self._is_ours(host := headers.get("host", "localhost")):
            raise _forbidden(f"this server does not answer to the name {host!r}")

    def check_key(self, headers: Headers) -> None:
        if self._key is None:
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        key = self._key.encode()
        if not any(secrets.compare_digest(each.strip().encode("latin-1"), key) for each in given):
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            raise ApiError(401, message, "invalid_api_key")

    def _is_ours(self, host: str) -> bool:
        try:
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
        except ValueError:
            return False
        is_neighbourly = self._is_on_a_network and "." not in name  # such as a container's name
        is_private = name in self._hosts or name.endswith(_PRIVATE_DOMAINS)
        return is_private or is_neighbourly or _is_address(name)


def _is_address(name: str, loopback: bool = False) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback or not loopback
    return False


def _checked_origin(given: str) -> str:
    """As browsers write it."""
    if given == "*":
        return given
    with suppress(ValueError):
        url = urlsplit(given.lower())
        if url.scheme and url.hostname and url.path in ("", "/") and "*" not in given:
            is_usual = (url.scheme, url.port) in (("http", 80), ("https", 443))
            return f"{url.scheme}://{url.netloc.rpartition(':')[0] if is_usual else url.netloc}"
    raise ValueError(f"serve: --allow-origin must be like https://example.com or *, got {given!r}")


def _forbidden(problem: str) -> ApiError:
    return ApiError(403, f"{problem}; start it with --allow-origin or --api-key", "forbidden")
