"""The program that asks each of a job's asks once, all together. A plain job has one ask."""

from shardgen.errors import InvalidRowError
from shardgen.inputs.content import Content
from shardgen.inputs.rows import Row
from shardgen.programs.conversation import build_conversation
from shardgen.programs.driver import Steps
from shardgen.programs.precedence import Precedence
from shardgen.types.answer import Answer, Failure
from shardgen.types.conversation import Conversation
from shardgen.types.params import RequestParams
from shardgen.types.request import GenerationRequest


class AskEach:
    def __init__(self, precedence: Precedence, takes_media: bool) -> None:
        self._precedence, self._takes_media = precedence, takes_media

    def __call__(self, row: Row) -> Steps:
        names = self._precedence.defaults
        if isinstance(row.content, Failure):
            yield []
            return dict.fromkeys(names, Answer.failed(row.content))
        answers, requests = dict[str, Answer](), dict[str, GenerationRequest]()
        for name in names:
            try:
                params = self._precedence.of(name, row.options)
                if name in row.earlier and _is_settled(row.earlier[name], params):
                    answers[name] = row.earlier[name]
                else:
                    requests[name] = self._request(row, row.content, name, params)
            except InvalidRowError as error:
                answers[name] = Answer.failed(Failure.of(error))
        answers.update(zip(requests, (yield list(requests.values())), strict=True))
        return {name: answers[name] for name in names}

    def _request(self, row: Row, content: Content, name: str, params: RequestParams) -> GenerationRequest:
        id = str(row.key if row.id is None else row.id)
        id = f"{id} {name}" if name else id  # so that two asks with one prompt are two samples
        if content.tensors is not None:
            return GenerationRequest(id, Conversation([]), params, content.tensors)
        if isinstance(prompt := row.prompts.get(name), Failure):
            raise InvalidRowError(*prompt)
        return GenerationRequest(id, build_conversation(content, params, prompt, self._takes_media), params)


def _is_settled(earlier: Answer, params: RequestParams) -> bool:
    """A retry cannot improve a sample that is ok, or one that was cut off at a higher limit."""
    return all(
        sample.status == "ok" or (sample.status == "truncated" and sample.completion_tokens > params.max_new_tokens)
        for sample in earlier.samples
    )
