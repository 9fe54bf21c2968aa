"""A server with OpenAI's protocol, for faults and for measuring. It answers each prompt with itself."""

import asyncio
import threading
import time

from aiohttp import web


def text_of(body):
    content = body["messages"][-1]["content"] if "messages" in body else body["prompt"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def reply(text, finish_reason="stop", message=(), **more):
    choice = {"message": {"content": text, **dict(message)}, "text": text, "finish_reason": finish_reason, **more}
    return web.json_response({"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}})


def refusal(status, message="no", **headers):
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


class ChatServer:
    """`fault` gets each prompt and request, and may return a response of its own. It may be a coroutine function."""

    def __init__(self, seconds=0, fault=lambda text, request: None, port=0):
        self.seconds, self.fault, self.port = seconds, fault, port
        self.bodies, self.times, self.keys, self.open, self.peak = [], [], set(), 0, 0
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.start()
        self.url = f"http://127.0.0.1:{self.port}/v1"

    def start(self):
        async def listen():
            (app := web.Application(client_max_size=2**30)).router.add_post(
                "/v1/{path:(chat/)?completions}", self._answer
            )
            self._runner = web.AppRunner(app, shutdown_timeout=0.01, handler_cancellation=True)
            await self._runner.setup()
            await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=4096).start()
            self.port = self._runner.addresses[0][1]

        asyncio.run_coroutine_threadsafe(listen(), self._loop).result()

    def stop(self):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _answer(self, request):
        self.bodies.append(body := await request.json())
        self.times.append(time.monotonic())
        self.keys.add(request.headers.get("Authorization"))
        self.open += 1
        try:
            response = self.fault(text_of(body), request)
            if (response := await response if asyncio.iscoroutine(response) else response) is not None:
                return response
            self.peak = max(self.peak, self.open)
            await asyncio.sleep(self.seconds)
            return reply(text_of(body))
        finally:
            self.open -= 1
