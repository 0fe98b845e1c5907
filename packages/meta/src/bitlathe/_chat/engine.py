"""A model and its tokenizer, which answer with text."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from bitlathe._chat.answers import Answer, Piece, Request
from bitlathe._chat.detokenizing import Vocabulary
from bitlathe._engine.scheduler import Scheduler


class Engine:
    def __init__(self, model: Any, tokenizer: Any, parallel: int = 1) -> None:
        self.model = model
        configs = model.generation_config, model.config, model.config.get_text_config(decoder=True)
        self.vocabulary = Vocabulary(tokenizer, *configs)
        self.scheduler = Scheduler(model, parallel=parallel)

    def run(
        self,
        request: Request,
        write: Callable[[str], None],
        stop: Callable[[], bool] = lambda: False,
    ) -> Answer:
        """Generates one whole answer, unless `stop` comes true first."""

        def listen(piece: Piece | Exception) -> None:
            if isinstance(piece, Exception):
                raise piece
            write(piece.text)
            answer.is_cancelled = stop() and not answer.finish

        answer = Answer(request, self.vocabulary, listen)
        self.scheduler.add(answer)
        while self.scheduler.is_busy:
            self.scheduler.step()
            answer.is_cancelled = stop() and not answer.finish
        return answer
