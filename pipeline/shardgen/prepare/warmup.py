"""Short requests of unequal length, for warm-up, the profile run and the canary."""

from contextlib import suppress

from PIL import Image

from shardgen.errors import BadJobError, InvalidRowError, one_line
from shardgen.prepare.preparer import Preparer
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
        return preparer.prepare(GenerationRequest("", Conversation.of(params.system, Turn("user", list(parts))), short))

    try:
        samples = [prepared("Hello")]
        if preparer.visuals.takes("image") and (preparer.template or not params.raw):
            picture = Image.effect_mandelbrot((448, 336), (-2, -1, 1, 1), 50)
            samples.append(prepared(MediaRef("image", picture), "What is this?"))
    except InvalidRowError as error:
        raise BadJobError(f"with these settings even a trial request fails: {one_line(str(error))}") from error
    for repeats in (1, 3):
        with suppress(InvalidRowError):  # a very short context has no room for them
            samples.append(prepared(SAMPLE_TEXT * repeats))
    return samples
