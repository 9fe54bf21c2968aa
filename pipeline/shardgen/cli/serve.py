"""`shardgen serve`: the endpoint handler behind HTTP."""

import asyncio
import json
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

from shardgen.errors import BadJobError, JobError
from shardgen.handler import EndpointHandler
from shardgen.models.loading import silence_progress_bars

MAX_REQUEST_BYTES = 32 << 20


def serve_forever(model: str, host: str, port: int) -> None:
    """It listens only once the model is warm, so an answer from /health means that it is ready."""
    silence_progress_bars()
    model_thread = ThreadPoolExecutor(1, "model")  # requests take turns, and /health answers meanwhile
    handler = model_thread.submit(EndpointHandler, model).result()

    async def generate(request: web.Request) -> web.Response:
        try:
            data = json.loads(await request.read())
        except web.HTTPRequestEntityTooLarge:
            return web.json_response({"error": f"the request has over {MAX_REQUEST_BYTES:,} bytes"}, status=413)
        except (ValueError, RecursionError, web.RequestPayloadError) as error:
            return web.json_response({"error": f"the request is not JSON: {error}"}, status=400)
        abandoned = threading.Event()
        try:
            return web.json_response(await asyncio.wrap_future(model_thread.submit(handler, data, abandoned.is_set)))
        except JobError as error:
            return web.json_response({"error": str(error)}, status=400 if isinstance(error, BadJobError) else 500)
        finally:  # also when the client has gone, which cancels this
            abandoned.set()

    async def health(_: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    application = web.Application(client_max_size=MAX_REQUEST_BYTES)
    application.add_routes([web.post("/", generate), web.get("/health", health)])
    with socket.create_server((host, port)) as listener:
        print(f"Serving on http://{host}:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
        web.run_app(application, sock=listener, print=None, handler_cancellation=True)
