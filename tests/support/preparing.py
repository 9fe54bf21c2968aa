"""The steps from a `Request` or a media value to what an engine gets, with no engine."""

from shardgen.errors import InvalidRowError
from shardgen.inputs.rows import row_of
from shardgen.inputs.steps import StepGraph
from shardgen.media import image, video
from shardgen.media.parsing import parse_media
from shardgen.prepare.preparer import Preparer
from shardgen.programs.precedence import Precedence
from shardgen.programs.steps import StepProgram
from shardgen.settings import GeneratorSettings
from shardgen.stores.location import Stores


def generation_request(request, takes_media=True, **settings):
    """As the plain program makes it. A failure is raised."""
    valid = GeneratorSettings(**settings)
    steps = StepProgram(StepGraph(dict(valid)), Precedence(valid), takes_media)(
        row_of(0, vars(request), valid.ignore_option)
    )
    if made := next(steps):
        return made[0]
    try:
        steps.send([])
    except StopIteration as ended:
        raise InvalidRowError(*ended.value[""].verdict[1:]) from None


def prepare(loaded, request, **settings):
    preparer = Preparer(loaded, GeneratorSettings(**settings), Stores())
    return preparer.prepare(generation_request(request, preparer.takes_media, **settings))


def load_image(value, policy, **options):
    return image.load_image(parse_media("image", value)[0], policy, **options)


def load_video(value, policy, sampling):
    return video.load_video(parse_media("video", value)[0], policy, sampling)
