"""`shardgen serve`: the endpoint handler behind HTTP."""

import asyncio
import json
import socket
import sys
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
        except (ValueError, RecursionError) as error:
            return web.json_response({"error": f"the request is not JSON: {error}"}, status=400)
        try:
            return web.json_response(await asyncio.wrap_future(model_thread.submit(handler, data)))
        except JobError as error:
            return web.json_response({"error": str(error)}, status=400 if isinstance(error, BadJobError) else 500)

    async def health(_: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    application = web.Application(client_max_size=MAX_REQUEST_BYTES)
    application.add_routes([web.post("/", generate), web.get("/health", health)])
    with socket.create_server((host, port)) as listener:
        print(f"Serving on http://{host}:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
        web.run_app(application, sock=listener, print=None)
