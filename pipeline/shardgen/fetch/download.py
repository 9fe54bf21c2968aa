"""Downloading one URL with aiohttp: its redirects, its deadline and its retries."""

import asyncio
import errno
import math
import random
import socket
import time
from typing import NamedTuple
from urllib.parse import quote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from shardgen.errors import BadJobError, InvalidRowError, JobError, describe, is_transient_status, shown, told_to_wait
from shardgen.fetch.links import MAX_INFLATED_BYTES, Body, Link, host_of, require_allowed
from shardgen.fetch.refusals import (
    PrivateAddressError,
    public_socket,
    require_no_opt_out,
    require_no_placeholder,
    require_public,
)
from shardgen.fetch.slots import Host, HostDownError, Slots
from shardgen.settings import GeneratorSettings
from shardgen.stores.base import TransientError
from shardgen.stores.location import Stores
from shardgen.types.answer import Failure

MAX_BYTES = 2**30
REDIRECTS = (301, 302, 303, 307, 308)
MAX_REDIRECTS = 10
LONG_TIMEOUTS = 10  # a clip, a sound or a document may take this many times --fetch-timeout
FIRST_PAUSE_S, LONGEST_PAUSE_S = 1, 10
MAX_RETRY_AFTER_S = 300
KEEP_ALIVE_S = 4
MAX_HEADER_BYTES = 1 << 16


class Response(NamedTuple):
    status: int
    reason: str
    location: str | None
    retry_after_s: float
    body: Body


class BusyError(TransientError):
    def __init__(self, answer: Response) -> None:
        asked = f", and asks to wait {answer.retry_after_s:.0f} s" if answer.retry_after_s > MAX_RETRY_AFTER_S else ""
        super().__init__(f"the server answers {answer.status}{asked}")
        self.retry_after_s = answer.retry_after_s


class ProxyDownError(TransientError):
    pass


class Downloader:
    """Holds the connections. Make it, use it and close it on one event loop."""

    def __init__(self, settings: GeneratorSettings, stores: Stores, slots: Slots) -> None:
        self._settings, self._stores, self._slots = settings, stores, slots
        self._proxies = getproxies()  # not `trust_env`, which would also send any host the default login of ~/.netrc
        self._has_passed_proxy = False
        # By whether it connects only to public addresses.
        self._sessions = {
            is_guarded: aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(
                    limit=0, keepalive_timeout=KEEP_ALIVE_S, socket_factory=public_socket if is_guarded else None
                ),
                headers={"User-Agent": settings.user_agent, "Accept-Encoding": "identity"},
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(sock_connect=settings.fetch_timeout, sock_read=settings.fetch_timeout),
                auto_decompress=False,
                max_field_size=MAX_HEADER_BYTES,
                max_line_size=MAX_HEADER_BYTES,
            )
            for is_guarded in (False, True)
        }

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()

    async def download(self, link: Link) -> Body | Failure:
        """Raises JobError for a fault that is not the row's."""
        try:
            with self._slots.host(host_of(link.url)):  # so that it is remembered between tries
                return await self._retried(link)
        except InvalidRowError as error:
            return Failure(error.cause, str(error))
        except (JobError, MemoryError):
            raise
        except Exception as error:
            is_ours = type(error) in (OSError, TimeoutError, TransientError, BusyError, HostDownError)
            reason = str(error) if is_ours else describe(error)
            reason = "it is not a valid URL" if isinstance(error, aiohttp.InvalidURL) else reason  # that quotes it
            return Failure("media_unreadable", f"cannot read {link.kind} {shown(link.url)}: {reason}")

    async def _retried(self, link: Link) -> Body:
        stores, give_up, faults = self._stores, math.inf, 0
        while True:
            try:
                return await self._with_redirects(link, is_retry=faults > 0)
            except (TransientError, TimeoutError, HostDownError) as error:
                asked = getattr(error, "retry_after_s", 0)
                pause = max(asked, min(LONGEST_PAUSE_S, FIRST_PAUSE_S * 2 ** min(faults, 9)) * random.uniform(0.5, 1))
                faults += 1
                if link.is_own or isinstance(error, ProxyDownError):
                    url, give_up = shown(link.url), min(give_up, time.monotonic() + stores.retry_seconds)
                    if (left := give_up - time.monotonic()) <= 0:
                        raise JobError(f"{url} still fails after {stores.retry_seconds:g} s: {error}") from error
                    pause = min(pause, left)
                    if stores.emit:
                        stores.emit("store_retry", "warning", location=url, error=str(error), pause_s=round(pause, 1))
                # A download that timed out has had all the time that it was given.
                elif (
                    not isinstance(error, TransientError)
                    or faults > self._settings.fetch_retries
                    or asked > MAX_RETRY_AFTER_S
                ):
                    raise
            await asyncio.sleep(pause)

    async def _with_redirects(self, link: Link, is_retry: bool) -> Body:
        hosts = [*self._settings.allow_host, *([host_of(link.url)] if link.is_own else [])]
        url, subject = link.url, f"the {link.kind} is a URL"
        left = whole = self._settings.fetch_timeout * (1 if link.kind == "image" else LONG_TIMEOUTS)
        for step in range(MAX_REDIRECTS + 1):
            must_be_public = require_allowed(url, hosts, subject)
            with self._slots.host(host_of(url)) as host:
                async with self._slots.request(host, is_retry or step > 0) as refused:
                    started = time.monotonic()  # the wait for a slot does not count
                    try:
                        async with asyncio.timeout(left):
                            answer = await self._get(url, host, link.kind, must_be_public)
                    except PrivateAddressError:
                        problem = f"{subject} on {urlsplit(url).hostname}, a private address"
                        raise InvalidRowError(
                            "media_not_allowed", f"{problem}, which --allow-host must name with no *"
                        ) from None
                    except TimeoutError:
                        waited = min(whole, whole - left + time.monotonic() - started)
                        raise TimeoutError(f"it timed out after {waited:.3g} s (--fetch-timeout)") from None
                    left -= time.monotonic() - started
                    if answer.status == 429:
                        refused(answer.retry_after_s * (answer.retry_after_s <= MAX_RETRY_AFTER_S))
            if answer.status in REDIRECTS and answer.location:
                url, subject = urljoin(url, answer.location), f"the {link.kind} is a URL that redirects to one"
                require_no_placeholder(link.url, url, link.kind)
            elif is_transient_status(answer.status):
                raise BusyError(answer)
            elif answer.status >= 300:
                raise OSError(f"the server answers {answer.status} {answer.reason}")
            else:
                return answer.body
        raise OSError(f"it redirects over {MAX_REDIRECTS} times")

    def _proxy_for(self, url: str) -> str | None:
        proxy = self._proxies.get(urlsplit(url).scheme) or self._proxies.get("all")
        if not proxy or proxy_bypass(host_of(url)):
            return None
        if (scheme := proxy.rpartition("://")[0].lower()) not in ("", "http", "https"):
            raise BadJobError(f"the proxy variables name a {scheme} proxy, and only HTTP proxies are supported")
        return proxy if scheme else f"http://{proxy}"

    async def _get(self, url: str, host: Host, kind: str, must_be_public: bool) -> Response:
        if (proxy := self._proxy_for(url)) and must_be_public:  # the proxy connects, so only a lookup can tell
            await _require_public_name(_as_sent(url).raw_host)
        try:
            async with self._sessions[must_be_public and not proxy].get(
                _as_sent(url),
                allow_redirects=False,
                proxy=proxy,
                # Crawled data has thousands of hosts that are asked once, and each idle connection is an open file.
                headers={"Connection": "close"} if host.users <= 2 else None,
            ) as response:
                # A proxy also passes on an origin's 407, less this header.
                is_proxys = "Proxy-Authenticate" in response.headers or not self._has_passed_proxy
                if response.status == 407 and proxy and url.startswith("http:") and is_proxys:
                    raise _proxy_refuses()
                self._has_passed_proxy |= bool(proxy)
                body = await self._body(response, kind) if response.status < 300 else Body()
                wait = told_to_wait(response.headers)
                return Response(response.status, response.reason or "", response.headers.get("Location"), wait, body)
        except (TimeoutError, aiohttp.ClientSSLError, aiohttp.InvalidURL):
            raise
        except aiohttp.ClientProxyConnectionError as error:
            raise ProxyDownError(f"the proxy cannot be reached: {describe(error)}") from None
        except (aiohttp.ClientError, OSError) as error:
            if isinstance(error, aiohttp.ClientHttpProxyError) and error.status == 407:
                raise _proxy_refuses() from None
            if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
                raise JobError("too many open files; raise `ulimit -n`, or lower --fetch-concurrency") from error
            raise TransientError(describe(error)) from None

    async def _body(self, response: aiohttp.ClientResponse, kind: str) -> Body:
        if not self._settings.ignore_robots:
            require_no_opt_out(response.headers.getall("X-Robots-Tag", []), self._settings.user_agent, kind)
        is_compressed = response.headers.get("Content-Encoding", "").lower() in ("gzip", "x-gzip", "deflate")
        body, limit = Body(is_compressed=is_compressed), MAX_INFLATED_BYTES if is_compressed else MAX_BYTES
        _require_fits(response.content_length or 0, limit, kind)
        async for piece in response.content.iter_any():
            _require_fits(body.size + len(piece), limit, kind)
            body.append(piece)
        return body


def _proxy_refuses() -> BadJobError:
    return BadJobError("the proxy answers 407; put its user name and password in the proxy variable")


def _as_sent(url: str) -> URL:
    """Escapes that are there stay as they are, since a signed URL's signature covers them."""
    parts = urlsplit(url)
    path, query = (quote(part, safe="%/:=&?~+!$,;'@()*[]", errors="surrogateescape") for part in parts[2:4])
    return URL(f"{URL(f'{parts.scheme}://{host_of(url)}')}{path or '/'}{'?' if query else ''}{query}", encoded=True)


async def _require_public_name(name: str | None) -> None:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(name, None)
    except socket.gaierror:
        raise TransientError(
            f"{name} cannot be looked up here, to see that it is public; name it in --allow-host with no *"
        ) from None
    for entry in found:
        require_public(str(entry[4][0]))


def _require_fits(size: int, limit: int, kind: str) -> None:
    if size > limit:
        raise InvalidRowError("too_large", f"the {kind}'s download is too large: the limit is {limit:,} bytes")
