"""Sending a body until it is answered, and telling a request's own fault from the server's.

A fault that could be either is followed by a trial request. It counts against the row only if that one is answered.
"""

import asyncio
import json
import os
import random
import re
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from shardgen.endpoint.bodies import Body
from shardgen.endpoint.concurrency import Concurrency
from shardgen.errors import BadJobError, JobError, describe, one_line, shown, told_to_wait
from shardgen.settings import KEY_VARIABLE, JobSpec
from shardgen.stores.location import Patience
from shardgen.types.answer import Failure
from shardgen.types.events import Emit

T = TypeVar("T")
FIRST_PAUSE_S, LONGEST_PAUSE_S, CONNECTING_S = 0.5, 10, 30
MAX_OWN_FAULTS, MAX_OVERLOADS = 5, 8
MAX_REPLY_BYTES = 256 << 20
REFUSED, OVERLOADED = (400, 413, 415, 422), (429, 503)
TOO_LONG = re.compile(r"context.(length|size|window)|maximum (model|context) len|too many tokens", re.IGNORECASE)


class _FaultError(Exception):
    """Status 0 is no reply that could be read."""

    def __init__(
        self, message: str, status: int = 0, wait_s: float = 0, is_down: bool = False, has_timed_out: bool = False
    ) -> None:
        super().__init__(message)
        self.status, self.wait_s, self.is_down, self.has_timed_out = status, wait_s, is_down, has_timed_out


class Client:
    """Make it on the event loop that it is to use."""

    def __init__(self, settings: JobSpec, trial: Body, emit: Emit) -> None:
        self.concurrency, self._settings, self._emit = Concurrency(settings.endpoint_concurrency), settings, emit
        self._url, self._name = URL(settings.endpoint or ""), f"the server at {shown(settings.endpoint)}"
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch("[!-~]*", self._key):
            raise BadJobError(f"{KEY_VARIABLE} has spaces or other characters that no key has")
        # A proxy would see the key, unless it only carries an encrypted connection.
        is_direct = self._url.scheme != "https" or proxy_bypass(self._url.host or "")
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=settings.stall_seconds, sock_connect=CONNECTING_S),
            proxy=None if is_direct else getproxies().get("https"),
        )
        self._trial, self._quiet_until = trial, 0.0
        self._trying: asyncio.Task[bool] | None = None
        self._patience, self._limit_name = Patience(settings.store_retry_seconds), "max_tokens"

    async def close(self) -> None:
        await self._session.close()

    async def check(self, body: Body, read: Callable[[Any], T]) -> T:
        """For a trial at the start, whose refusal means that a setting is wrong."""
        answer = await self.ask(body, read, is_trial=True)
        if isinstance(answer, Failure):
            raise BadJobError(f"with these settings even a trial request fails: {answer.message}")
        return answer

    async def ask(self, body: Body, read: Callable[[Any], T], is_trial: bool = False) -> T | Failure:
        """`read` gets the reply's JSON. Raises JobError if the server stays down, or does not take the key."""
        faults, pause = Counter[bool](), FIRST_PAUSE_S  # by whether they were overloads
        while True:
            async with self.concurrency.turn() as started:
                try:
                    answer = await self._post(body, read)
                except _FaultError as error:
                    fault = error
                else:
                    self.concurrency.grow()
                    self._patience.renew()
                    return answer
                if failure := await self._judge(fault, started, pause, faults, is_trial):
                    return failure
            await asyncio.sleep(max(fault.wait_s, pause * random.uniform(0.5, 1)))
            pause = min(2 * pause, LONGEST_PAUSE_S)

    async def _judge(
        self, fault: _FaultError, started: float, pause: float, faults: Counter[bool], is_trial: bool
    ) -> Failure | None:
        """Returns None if the request is to be sent again. `faults` counts those that it has had."""
        status, is_overload = fault.status, fault.status in OVERLOADED or fault.has_timed_out
        if status in REFUSED and (is_trial or TOO_LONG.search(str(fault))):
            return Failure("refused" if is_trial else "context_length", str(fault))
        if is_trial and 300 <= status < 500 and status not in (408, 409, 429):
            hint = "; give a URL that ends like /v1, and a --model that it serves" if status in (404, 405) else ""
            raise BadJobError(f"{self._name} cannot be used: {fault}{hint}")
        if is_overload and faults[True] < 2:  # one request that never fits must not slow the others down
            self.concurrency.shrink(started)
        # A timeout beside other requests may be only their queue. A limit on tokens may never let one request in.
        faults[True] += is_overload and not fault.wait_s and not (fault.has_timed_out and self.concurrency.open > 1)
        may_be_own = faults[True] >= (1 if fault.has_timed_out else MAX_OVERLOADS) if is_overload else not fault.is_down
        if is_trial or not may_be_own or not await self._answers_a_trial():
            if may_be_own and status == 403:
                raise BadJobError(f"{self._name} no longer takes the key: {fault}")
            self._note_down(fault, pause)
            return None
        self._patience.renew()
        faults[False] += 1
        if status in (*REFUSED, 403):
            return Failure("refused", str(fault))
        return Failure("model_error", str(fault)) if status in OVERLOADED or faults[False] == MAX_OWN_FAULTS else None

    def _note_down(self, fault: _FaultError, pause: float) -> None:
        self.concurrency.pause(fault.wait_s)
        if self._patience.left(fault.wait_s) <= 0:
            raise JobError(f"{self._name} still fails after {self._settings.store_retry_seconds:g} s: {fault}")
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + LONGEST_PAUSE_S
            limit, seconds = int(self.concurrency.limit), round(max(pause, fault.wait_s), 1)
            message = f"{fault}; trying again in {seconds:g} s, with up to {limit} requests at once"
            self._emit("endpoint_retry", "warning", concurrency=limit, pause_s=seconds, message=message)

    async def _answers_a_trial(self) -> bool:
        """Faults that come together share one."""

        async def try_once() -> bool:
            with suppress(_FaultError):
                return await self._post(self._trial, lambda reply: bool(reply["choices"]))
            return False

        if self._trying is None or self._trying.done():
            self._trying = asyncio.create_task(try_once())
        return await asyncio.shield(self._trying)

    async def _post(self, body: Body, read: Callable[[Any], T]) -> T:
        limit_name = self._limit_name
        options = {limit_name if name == "max_tokens" else name: value for name, value in body.options.items()}
        data, url = b"{%s, %s" % (body.prompt, json.dumps(options).encode()[1:]), self._url.joinpath(body.path)
        try:
            # A redirect is not followed, so neither the key nor a row goes to another host.
            async with self._session.post(
                url.with_query(self._url.query), data=data, allow_redirects=False
            ) as response:
                status, wait_s, text = response.status, told_to_wait(response.headers), await _read(response)
        except (aiohttp.ClientError, TimeoutError) as error:
            is_down = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
            problem = "it took too long" if type(error) is TimeoutError else self._clean(describe(error))
            raise _FaultError(
                f"the server did not answer: {problem}", is_down=is_down, has_timed_out=type(error) is TimeoutError
            ) from None
        if status == 200:
            try:
                return read(json.loads(text))
            except JobError:
                raise
            except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
                raise _FaultError(f"the server's reply is no answer: {self._clean(text):.300}") from None
        if status == 400 and limit_name == "max_tokens" and re.search(r"(?i)use '?max_completion_tokens", text):
            self._limit_name = "max_completion_tokens"  # as OpenAI's newer models require, and not every server knows
            return await self._post(body, read)
        message = f"the server said {status}: {self._clean(_reason(text))}"
        if status in (401, 402):
            hint = "check the key and the account" if self._key else f"set {KEY_VARIABLE} to your key"
            raise BadJobError(f"{message}; {hint}")
        raise _FaultError(message, status, wait_s)

    def _clean(self, text: str) -> str:
        """Servers repeat the key that they were given, and may repeat a whole request."""
        for form in {self._key, json.dumps(self._key)[1:-1]} if self._key else ():
            text = text.replace(form, "[the key]")
        return one_line(re.sub(r"base64,[\w+/=]+", "base64,...", text))


async def _read(response: aiohttp.ClientResponse) -> str:
    data = bytearray()
    async for piece in response.content.iter_any():
        data += piece
        if len(data) > MAX_REPLY_BYTES:
            raise aiohttp.ClientPayloadError("its reply has no end")
    return data.decode(errors="replace")


def _reason(text: str) -> str:
    """OpenAI's form, or FastAPI's."""
    with suppress(ValueError, AttributeError, RecursionError):
        found = json.loads(text)
        found = found.get("error") or found.get("detail") or found
        return str(found.get("message", found) if isinstance(found, dict) else found)
    return text
