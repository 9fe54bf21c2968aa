"""Short requests of unequal length, for warm-up, the profile run and the canary."""

from contextlib import suppress

import numpy as np
from PIL import Image

from shardgen.errors import BadJobError, InvalidRowError, one_line
from shardgen.media.audio import RATE
from shardgen.media.parsing import parse_media
from shardgen.prepare.preparer import NO_PROMPTS, Preparer
from shardgen.types.conversation import Conversation, Turn
from shardgen.types.media import MediaRef
from shardgen.types.params import RequestParams
from shardgen.types.prepared import PreparedRequest
from shardgen.types.request import GenerationRequest

# Three times over, it crosses page borders and a chunk of the delta rule.
SAMPLE_TEXT = "A ferry leaves the harbour at nine, calls at three islands, and is back by dusk. Where might it stop? "


def warmup_requests(preparer: Preparer, params: RequestParams) -> list[PreparedRequest]:
    """Raises BadJobError for settings with which every row would fail."""
    # Only the template knows which tokens go around a picture.
    short = params.model_copy(update={"raw": False, "choice": None, "max_new_tokens": 3, "required_tokens": 3})

    def prepared(*parts: str | MediaRef) -> PreparedRequest:
        conversation = Conversation.of(params.system, Turn("user", list(parts)))
        if isinstance(parts[0], str) and not preparer.takes_prompts:
            conversation = Conversation.of(parts[0], Turn("user", []))
        return preparer.prepare(GenerationRequest("", conversation, short))

    if params.prompt and not (preparer.takes_prompts or params.raw):
        raise BadJobError(NO_PROMPTS)
    try:
        samples = [prepared("Hello")]
        if preparer.visuals.takes("image") and (preparer.template or not params.raw):
            picture = Image.effect_mandelbrot((448, 336), (-2, -1, 1, 1), 50)
            samples.append(prepared(MediaRef("image", picture), "What is this?"))
        if preparer.visuals.takes("audio") and preparer.template:
            chirp = parse_media("audio", {"array": np.sin(np.arange(2 * RATE) ** 1.5 / 500), "sampling_rate": RATE})[0]
            samples.append(prepared(chirp))
    except InvalidRowError as error:
        raise BadJobError(f"with these settings even a trial request fails: {one_line(str(error))}") from error
    for repeats in (1, 3):
        with suppress(InvalidRowError):  # a very short context has no room for them
            samples.append(prepared(SAMPLE_TEXT * repeats))
    return samples
