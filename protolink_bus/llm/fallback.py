"""Several models in the place of one: what `llm=[primary, backup]` makes."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from protolink_bus.errors import UsageError
from protolink_bus.llm.base import LLM, OnToken
from protolink_bus.llm.chat import Reply, Request
from protolink_bus.llm.factory import create_llm


class Fallback(LLM):
    """It stands for the limits that suit all of its models. The runtime calls each of those in a step of its own."""

    def __init__(self, models: Sequence[LLM | str]) -> None:
        if not models or not all(isinstance(each, LLM | str) for each in models):
            given = ", ".join(type(each).__name__ for each in models)
            raise UsageError(f"A list for llm= holds one or more models or 'provider:model' names, not [{given}].")
        made = [create_llm(each) if isinstance(each, str) else each for each in models]
        self.models: list[LLM] = [model for each in made for model in models_of(each)]
        primary = self.models[0]
        self.provider, self.model, self.max_parse_failures = primary.provider, primary.model, primary.max_parse_failures
        # The smallest, since some servers cut a conversation that is too long without a word.
        self.context_window = min((each.context_window for each in self.models if each.context_window), default=None)

    def __repr__(self) -> str:
        return repr(self.models)

    async def generate(self, request: Request, on_token: OnToken | None) -> Reply:
        raise UsageError("A list of models is asked through run.infer. To call one yourself, take it from `.models`.")

    async def aclose(self) -> None:
        for each in self.models:
            await each.aclose()

    @asynccontextmanager
    async def _in_use(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for each in self.models:
                await stack.enter_async_context(each._in_use())
            yield


def models_of(llm: LLM) -> Sequence[LLM]:
    return llm.models if isinstance(llm, Fallback) else (llm,)


def as_model(given: LLM | str | Sequence[LLM | str] | None) -> LLM | None:
    """What an `llm=` option stands for. Anything else is left for its owner to refuse."""
    if isinstance(given, str):
        return create_llm(given)
    return Fallback(given) if isinstance(given, Sequence) else given
