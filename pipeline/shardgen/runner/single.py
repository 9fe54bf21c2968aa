"""One request at a time, on the same engine as a job: for `shardgen generate` and the endpoint handler."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shardgen.kernels.tuning import tune_process
from shardgen.records import Request, Result
from shardgen.runner.feed import Item
from shardgen.runner.generator import Generator
from shardgen.settings import GeneratorSettings, validate


class Reply(NamedTuple):
    result: Result
    drafted_tokens: int
    accepted_tokens: int


class Responder(Generator):
    def __init__(self, model: str, **settings: Any) -> None:
        tune_process()
        super().__init__(model, **{"batch_size": 1} | settings)

    @property
    def can_draft(self) -> bool:
        return bool(self._inference.facts["draft_tokens"])

    def settings_with(self, changes: Mapping[str, Any]) -> GeneratorSettings:
        return validate(GeneratorSettings, dict(self._settings) | dict(changes))

    def reply(
        self,
        request: Request,
        settings: GeneratorSettings | None = None,
        on_text: Callable[[str, str], None] | None = None,
    ) -> Reply:
        """`settings` change how to prompt and generate from now on. `on_text` gets the answer and thinking so far."""
        results: list[Result] = []
        with self._lock:
            inference, before = self._inference, self._inference.savings
            if settings:
                inference.follow(settings)
            inference.answer([Item(0, request)], lambda _, result: results.append(result), on_text)
            return Reply(results[0], *(inference.savings[name] - before[name] for name in Reply._fields[1:]))
