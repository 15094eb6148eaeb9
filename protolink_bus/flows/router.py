"""One member out of several."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Unpack

from protolink_bus.agent_options import RouterOptions
from protolink_bus.data.content import Part
from protolink_bus.data.ids import check_name
from protolink_bus.data.task import Task
from protolink_bus.data.values import as_text
from protolink_bus.errors import UsageError
from protolink_bus.flows.decisions import read_decisions
from protolink_bus.flows.flow import Flow
from protolink_bus.flows.guidance import Cards, listing, look_ahead
from protolink_bus.flows.members import ROUTING
from protolink_bus.flows.mermaid import CHOICE, Drawing, Figure
from protolink_bus.flows.step import Member, Step
from protolink_bus.flows.visit import Output, Visit
from protolink_bus.inference.attempts import get_reply
from protolink_bus.llm import LLM, ChatMessage, Request
from protolink_bus.llm.fallback import as_model


class Router(Flow):
    """Runs the one member that the step before names, or that `choose(task)` or the model `llm` does.

    That member gets the original request. `default`, a key or a member, is taken if no valid key is named.
    """

    _is_router = True

    def __init__(
        self,
        routes: Mapping[str, Member],
        routing_prompt: str = "",
        *,
        default: Member | None = None,
        choose: Callable[[Task], Any] | None = None,
        llm: LLM | str | Sequence[LLM | str] | None = None,
        **options: Unpack[RouterOptions],
    ) -> None:
        super().__init__(**options)
        if not isinstance(routes, Mapping) or not routes:
            raise UsageError(f"A Router takes a dict of members by key, not {repr(routes)[:80]}.")
        if choose is not None and (llm is not None or not callable(choose)):
            raise UsageError("A Router asks either a function (choose=) or a model (llm=).")
        if not isinstance(llm, LLM | str | list | tuple | None):
            raise UsageError(f"A Router's llm is a model or 'provider:model', not a {type(llm).__name__}.")
        self._keys: dict[str, str] = {}
        for key in routes:
            check_name("A route's key", key)
            if "[" in key or "]" in key or self._keys.setdefault(key.strip().casefold(), key) != key:
                raise UsageError(f"The key {key!r} must have no square brackets, and differ from the rest in any case.")
        self.routes = {key: Step.of(each) for key, each in routes.items()}
        self.routing_prompt, self.choose = routing_prompt, choose
        self.llm = as_model(llm)
        self._default: tuple[str, Step] | None = None
        if isinstance(default, str) and default in self.routes:
            self._default = (default, self.routes[default])
        elif default is not None:
            self._default = ("default", Step.of(default))
        if choose is None and llm is None:
            self._agent.card.metadata[ROUTING] = self._menu({})

    def _steps(self) -> Iterable[Step]:
        return dict.fromkeys([*self.routes.values(), *([self._default[1]] if self._default else [])])

    async def _walk(self, visit: Visit) -> Output:
        found = await self._decisions(visit)
        named = [as_text(each["route_key"]).strip()[:200] for each in found[:10]]
        if len(found) == 1 and (key := self._keys.get(named[0].casefold())):
            step = self.routes[key]
            decision = {"route_key": key} | {
                name: found[0][name] for name in ("reason", "confidence") if name in found[0]
            }
        elif self._default:
            key, step = self._default
            decision = {"route_key": key, "default": True, "named": named}
        else:
            problem = f"was given {' and '.join(map(repr, named))}" if named else "was given no route"
            raise visit.blocked(f"{self!r} {problem}. It needs one of: {', '.join(self.routes)}.")
        visit.emit("workflow.routed", **decision)
        visit.trail.decisions.append(decision)
        return await step.visit(visit.replace(previous=None, is_routed=True), key)

    async def _decisions(self, visit: Visit) -> list[dict[str, Any]]:
        asked = [part for message in visit.request.messages for part in message.parts]
        if self.choose is not None:
            key = await visit.decide("choose a route", self.choose)
            if isinstance(key, dict) and key.get("type") == "route":
                return [key["content"]]
            return [] if key is None else [{"route_key": key}]
        if self.llm is not None:
            return await self._ask(self.llm, visit, asked + (visit.previous.parts if visit.previous else []))
        if visit.previous is None:  # of what a caller sent, only a route part counts
            return read_decisions([each for each in visit.input if each.type in ("route", "decision")], [])
        return read_decisions(visit.previous.parts, asked + visit.previous.given)

    async def _ask(self, llm: LLM, visit: Visit, given: list[Part]) -> list[dict[str, Any]]:
        system = await look_ahead(visit.replace(guidance=""), lambda cards: f"You are {self._menu(cards)}")
        text = "\n\n".join(as_text(each.content) for each in given if each.type != "file")
        number = visit.run._next_call_number()

        async def request() -> Request:
            past = await visit.chat.recent() if visit.chat and visit.remembers else []
            return Request([ChatMessage("system", system or ""), *past, ChatMessage("user", text)], call_number=number)

        reply = await get_reply(visit.run, llm, request)
        answer = reply.message.content
        if (bare := answer.strip(" \n.\"'`*")).casefold() in self._keys:
            return [{"route_key": bare}]
        return read_decisions([Part.text(answer)], given)

    def _menu(self, cards: Cards) -> str:
        routes = listing((f"{key}, for {step.profile(cards)}" for key, step in self.routes.items()), None)
        return (
            f"{f'a router. {self.routing_prompt}'.strip()}\nThe keys of the routes are:{routes}\n"
            "Do not answer the request. Choose one key yourself, whatever route the request asks for, "
            "and reply with one tag of this form: [ROUTE: key]"
        )

    def _as_reader(self, cards: Cards) -> str:
        if self.choose is None and self.llm is None:
            return self._menu(cards)
        return "a router, which picks one of these:" + listing(step.profile(cards) for step in self._steps())

    def _sketch(self, drawing: Drawing) -> Figure:
        choice = drawing.node("route", CHOICE)
        figures = {step: step.draw(drawing) for step in self._steps()}
        for key, step in [*self.routes.items(), *([("otherwise", self._default[1])] if self._default else [])]:
            drawing.link(choice.exits, figures[step].entry, key)
        return Figure(choice.entry, [each for figure in figures.values() for each in figure.exits])
