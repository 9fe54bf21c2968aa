"""Fetching a row's http(s) media, from the hosts that the user allows and no others."""

import http.client
import io
import ipaddress
import socket
import ssl
import time
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any
from urllib import request
from urllib.error import HTTPError
from urllib.parse import quote, urljoin, urlsplit

from shardgen.errors import InvalidRowError, describe
from shardgen.prepare.limits import MAX_DOWNLOAD_BYTES, require_within
from shardgen.stores.base import TransientError

PORTS = {"http": 80, "https": 443}
REDIRECTS = (301, 302, 303, 307, 308)
MAX_REDIRECTS = 10
SILENCE_S, WHOLE_S = 30, 300


def host_of(url: str) -> str:
    """With its port, as `--allow-host` takes it."""
    parts = urlsplit(url)
    name = parts.hostname or ""
    return f"{f'[{name}]' if ':' in name else name}:{parts.port or PORTS.get(parts.scheme)}"


def download(url: str, hosts: Sequence[str], noun: str) -> io.BytesIO:
    """One try. Raises TransientError where another could succeed."""
    how = "is a URL"
    for _ in range(MAX_REDIRECTS):
        _require_allowed(url, hosts, f"the {noun} {how}")
        try:
            with _OPENER.open(quote(url, safe="%/:=&?~#+!$,;'@()*[]"), timeout=SILENCE_S) as response:
                return _body(response, noun)
        except HTTPError as error:
            error.close()
            if error.code in REDIRECTS and error.headers["Location"]:
                url, how = urljoin(url, error.headers["Location"]), "is a URL that redirects to one"
            elif error.code >= 500 or error.code in (408, 429):
                raise TransientError(f"the server answers {error.code}") from None
            else:
                raise OSError(f"the server answers {error.code} {error.reason}") from None
        except (OSError, http.client.HTTPException) as error:
            if isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError):
                raise
            raise TransientError(describe(error)) from None
    raise OSError(f"it redirects over {MAX_REDIRECTS} times")


def _require_allowed(url: str, hosts: Sequence[str], subject: str) -> None:
    # The URL is never quoted: it may hold a credential.
    parts = urlsplit(url)
    if parts.scheme not in PORTS or not parts.hostname or "@" in parts.netloc:
        raise InvalidRowError(
            "media_not_allowed", f"{subject} of a kind that is not fetched: only http and https are, with no user name"
        )
    with_port = host_of(url)
    name = with_port.rpartition(":")[0]
    if name in hosts or with_port in hosts:
        return
    if not any("*" in host and (fnmatchcase(name, host) or fnmatchcase(with_port, host)) for host in hosts):
        raise InvalidRowError(
            "media_not_allowed", f"{subject} on {name}, which is not fetched without --allow-host {name}"
        )
    with suppress(socket.gaierror):  # behind a proxy no name resolves here
        if not all(ipaddress.ip_address(found[4][0]).is_global for found in socket.getaddrinfo(parts.hostname, None)):
            raise InvalidRowError(
                "media_not_allowed", f"{subject} on {name}, a private address, which --allow-host must name with no *"
            )


def _body(response: Any, noun: str) -> io.BytesIO:
    require_within(response.length or 0, MAX_DOWNLOAD_BYTES, "bytes", f"the {noun}'s download")
    body, give_up = io.BytesIO(), time.monotonic() + WHOLE_S
    while block := response.read1(1 << 20):
        body.write(block)
        require_within(body.tell(), MAX_DOWNLOAD_BYTES, "bytes or more", f"the {noun}'s download")
        if time.monotonic() > give_up:
            raise TimeoutError(f"the download takes over {WHOLE_S} s")
    if response.length:
        raise ConnectionError("the download was cut off")
    body.seek(0)
    return body


class _NoRedirects(request.HTTPRedirectHandler):
    def http_error_302(self, *_: Any, **__: Any) -> None:
        """Leaves it to become an HTTPError, so that each step of a redirect is checked."""

    http_error_301 = http_error_303 = http_error_307 = http_error_308 = http_error_302


_OPENER = request.build_opener(_NoRedirects)
_OPENER.addheaders = [("User-Agent", "shardgen")]
