"""All that an inference takes from outside its task. It is recorded, so that a resume takes the same steps."""

from msgspec import Struct

from protolink_bus.agent import RETRIEVAL, Agent, Retrieval
from protolink_bus.data.task import Task
from protolink_bus.data.values import as_text
from protolink_bus.errors import RejectedError
from protolink_bus.inference.roster import Roster
from protolink_bus.inference.sizes import CHARS_PER_TOKEN, shorten
from protolink_bus.inference.toolbox import Toolbox
from protolink_bus.llm import LLM
from protolink_bus.memory.conversations import Bookmark

_RESULT_CHARS = 100_000
_PROMPT_CHARS = 20_000


class Setup(Struct, omit_defaults=True):
    system: str
    prompt: str
    """For those who watch. The model gets the task's own, however long."""
    delegates: bool = False
    search: bool = False
    retrieval: Retrieval = "auto"
    knowledge: tuple[str, ...] = ()
    """The tools to search with before the first call."""
    max_result_chars: int = _RESULT_CHARS
    window: int | None = None
    overhead: int = 0
    """The tokens that the system prompt and the tools take, if the window is known."""
    conversation: Bookmark | None = None
    past_tokens: int = 0
    handoffs: tuple[str, ...] = ()
    known: tuple[int, ...] = ()
    """The task's earlier messages that the conversation holds already."""
    added: tuple[str, ...] = ()
    """The task's earlier inferences whose turns were just added to it, so that no resume adds them again."""
    draft: bool = False
    """For those who stream: a handler or the check of a type comes between the last reply and the task's answer."""


def set_up(
    agent: Agent, llm: LLM, toolbox: Toolbox, roster: Roster, task: Task, prompt: str, instruction: str | None
) -> Setup:
    if agent.override_system_prompt:
        sections = [agent.system_prompt]
    else:
        sections = [
            f"You are {agent.name}, an agent. {agent.card.description}".strip(),
            agent.system_prompt,
            roster.text,
        ]
    system = "\n\n".join(filter(None, [*sections, instruction, as_text(task.flow_state.get("prompt") or "")]))
    setup = Setup(system, shorten(prompt, _PROMPT_CHARS), bool(roster.text), roster.abridged)

    if (asked := task.metadata.get("retrieval", "auto")) not in RETRIEVAL:
        raise RejectedError(f"A task's retrieval is one of {', '.join(RETRIEVAL)}, not {repr(asked)[:80]}.")
    if (mode := max(asked, agent.retrieval, key=RETRIEVAL.index)) != "auto":
        setup.retrieval, setup.knowledge = mode, tuple(each.tool.name for each in agent.knowledge)

    if window := llm.context_window:
        tools = toolbox.specs(setup.delegates, setup.search)
        setup.window, setup.overhead = window, (len(system) + len(as_text(tools))) // CHARS_PER_TOKEN
    # As characters, the window is about a quarter of itself.
    setup.max_result_chars = agent.max_result_chars or min(window or _RESULT_CHARS, _RESULT_CHARS)
    return setup
