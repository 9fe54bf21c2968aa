"""Short requests of unequal length, for warm-up, the profile run and the canary."""

from contextlib import suppress

from PIL import Image

from shardgen.errors import BadJobError, InvalidRowError, one_line
from shardgen.models.loading import LoadedModel
from shardgen.prepare.preparer import ModelInputs, Preparer
from shardgen.records import PreparedRequest, Request
from shardgen.settings import GeneratorSettings
from shardgen.stores.location import Stores

# Three times over, it crosses page borders and a chunk of the delta rule.
SAMPLE_TEXT = "A ferry leaves the harbour at nine, calls at three islands, and is back by dusk. Where might it stop? "


def warmup_requests(
    loaded: LoadedModel | ModelInputs, settings: GeneratorSettings, stores: Stores
) -> list[PreparedRequest]:
    """Raises BadJobError for settings with which every row would fail."""
    # Only the template knows which tokens go around a picture.
    preparer = Preparer(loaded, settings.model_copy(update={"raw": False, "ask": {}, "choice": None}), stores)
    try:
        samples = [preparer.prepare(0, Request("Hello", max_new_tokens=3))]
        if preparer.visuals.takes("image") and (preparer.has_chat_template or not settings.raw):
            picture = Image.effect_mandelbrot((448, 336), (-2, -1, 1, 1), 50)
            samples.append(preparer.prepare(0, Request("What is this?", image=picture, max_new_tokens=3)))
    except InvalidRowError as error:
        raise BadJobError(f"with these settings even a trial request fails: {one_line(str(error))}") from error
    for repeats in (1, 3):
        with suppress(InvalidRowError):  # a very short context has no room for them
            samples.append(preparer.prepare(0, Request(SAMPLE_TEXT * repeats, max_new_tokens=3)))
    return samples
