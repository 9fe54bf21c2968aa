"""Downloading one URL with aiohttp: its redirects, its deadline and its retries."""

import asyncio
import errno
import ipaddress
import math
import random
import socket
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import NamedTuple
from urllib.parse import quote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from shardgen.errors import InvalidRowError, JobError, describe, without_secrets
from shardgen.fetch.links import Body, Link, host_of, require_allowed
from shardgen.fetch.slots import Host, HostDownError, Slots
from shardgen.records import Failure
from shardgen.settings import GeneratorSettings
from shardgen.stores.base import TransientError
from shardgen.stores.location import Stores

MAX_BYTES = 2**30
REDIRECTS = (301, 302, 303, 307, 308)
MAX_REDIRECTS = 10
VIDEO_TIMEOUTS = 10  # a whole clip may take this many times --fetch-timeout
FIRST_PAUSE_S, LONGEST_PAUSE_S = 1, 10
MAX_RETRY_AFTER_S = 300
KEEP_ALIVE_S = 4
MAX_HEADER_BYTES = 1 << 16


class Answer(NamedTuple):
    status: int
    reason: str
    location: str | None
    retry_after_s: float
    body: Body


class BusyError(TransientError):
    def __init__(self, answer: Answer) -> None:
        asked = f", and asks to wait {answer.retry_after_s:.0f} s" * (answer.retry_after_s > MAX_RETRY_AFTER_S)
        super().__init__(f"the server answers {answer.status}{asked}")
        self.retry_after_s = answer.retry_after_s


class Downloader:
    """Holds the connections. Make it, use it and close it on one event loop."""

    def __init__(self, settings: GeneratorSettings, stores: Stores, slots: Slots) -> None:
        self._settings, self._stores, self._slots = settings, stores, slots
        self._proxies = getproxies()  # not `trust_env`, which would also send any host the default login of ~/.netrc
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S),
            headers={"User-Agent": settings.user_agent, "Accept-Encoding": "identity"},
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=settings.fetch_timeout, sock_read=settings.fetch_timeout),
            max_field_size=MAX_HEADER_BYTES,
            max_line_size=MAX_HEADER_BYTES,
        )

    async def close(self) -> None:
        await self._session.close()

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
            return Failure("media_unreadable", f"cannot read {link.kind} {link.url}: {reason}")

    async def _retried(self, link: Link) -> Body:
        stores, give_up, faults = self._stores, math.inf, 0
        while True:
            try:
                return await self._with_redirects(link, is_retry=faults > 0)
            except (TransientError, TimeoutError, HostDownError) as error:
                asked = getattr(error, "retry_after_s", 0)
                pause = max(asked, min(LONGEST_PAUSE_S, FIRST_PAUSE_S * 2 ** min(faults, 9)) * random.uniform(0.5, 1))
                faults += 1
                if link.is_own:
                    url, give_up = without_secrets(link.url), min(give_up, time.monotonic() + stores.retry_seconds)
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
        hosts = [*self._settings.allow_host, *[host_of(link.url)] * link.is_own]
        url, subject = link.url, f"the {link.kind} is a URL"
        left = whole = self._settings.fetch_timeout * (VIDEO_TIMEOUTS if link.kind == "video" else 1)
        for step in range(MAX_REDIRECTS + 1):
            must_be_public = require_allowed(url, hosts, subject)
            with self._slots.host(host_of(url)) as host:
                async with self._slots.request(host, is_retry or step > 0) as refused:
                    started = time.monotonic()  # the wait for a slot does not count
                    try:
                        async with asyncio.timeout(left):
                            if must_be_public and not host.is_public:
                                host.is_public = await _require_public(url, subject)
                            answer = await self._get(url, host, link.kind)
                    except TimeoutError:
                        waited = min(whole, whole - left + time.monotonic() - started)
                        raise TimeoutError(f"it timed out after {waited:.3g} s (--fetch-timeout)") from None
                    left -= time.monotonic() - started
                    if answer.status == 429:
                        refused(answer.retry_after_s * (answer.retry_after_s <= MAX_RETRY_AFTER_S))
            if answer.status in REDIRECTS and answer.location:
                url, subject = urljoin(url, answer.location), f"the {link.kind} is a URL that redirects to one"
            elif answer.status >= 500 or answer.status in (408, 429):
                raise BusyError(answer)
            elif answer.status >= 300:
                raise OSError(f"the server answers {answer.status} {answer.reason}")
            else:
                return answer.body
        raise OSError(f"it redirects over {MAX_REDIRECTS} times")

    def _proxy_for(self, url: str) -> str | None:
        if not (proxy := self._proxies.get(urlsplit(url).scheme)) or proxy_bypass(host_of(url)):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"

    async def _get(self, url: str, host: Host, kind: str) -> Answer:
        body = Body()
        try:
            async with self._session.get(
                _as_sent(url),
                allow_redirects=False,
                proxy=self._proxy_for(url),
                # Crawled data has thousands of hosts that are asked once, and each idle connection is an open file.
                headers={"Connection": "close"} if host.users <= 2 else None,
            ) as response:
                if response.status < 300:
                    _require_fits(response.content_length or 0, kind)
                    async for piece in response.content.iter_any():
                        _require_fits(body.size + len(piece), kind)
                        body.append(piece)
                wait = _seconds_until(response.headers.get("Retry-After", ""))
                return Answer(response.status, response.reason or "", response.headers.get("Location"), wait, body)
        except (TimeoutError, aiohttp.ClientSSLError, aiohttp.InvalidURL):
            raise
        except (aiohttp.ClientError, OSError) as error:
            if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
                raise JobError("too many open files; raise `ulimit -n`, or lower --fetch-concurrency") from error
            raise TransientError(describe(error)) from None


def _as_sent(url: str) -> URL:
    """Escapes that are there stay as they are, since a signed URL's signature covers them."""
    parts = urlsplit(url)
    path, query = (quote(part, safe="%/:=&?~+!$,;'@()*[]", errors="surrogateescape") for part in parts[2:4])
    return URL(f"{URL(f'{parts.scheme}://{host_of(url)}')}{path or '/'}{'?' * bool(query)}{query}", encoded=True)


async def _require_public(url: str, subject: str) -> bool:
    """Returns whether the name was resolved. Behind a proxy none is."""
    name = _as_sent(url).raw_host
    with suppress(socket.gaierror):
        found = await asyncio.get_running_loop().getaddrinfo(name, None)
        if all(ipaddress.ip_address(entry[4][0]).is_global for entry in found):
            return True
        raise InvalidRowError(
            "media_not_allowed", f"{subject} on {name}, a private address, which --allow-host must name with no *"
        )
    return False


def _require_fits(size: int, kind: str) -> None:
    if size > MAX_BYTES:
        raise InvalidRowError("too_large", f"the {kind}'s download is too large: the limit is {MAX_BYTES:,} bytes")


def _seconds_until(retry_after: str) -> float:
    """The header holds seconds or a date."""
    with suppress(ValueError):
        return max(0, float(retry_after))
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0
