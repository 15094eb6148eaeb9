"""Gives a chat model its recorded reply, in a node that runs again.

A callback cannot answer for a model. LangChain's cache can, but there is one for the process. So ours is set only from
the start of such a call to its look-up, and passes all other calls on to the cache that was there.
"""

import threading
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from langchain_core.caches import RETURN_VAL_TYPE, BaseCache
from langchain_core.globals import get_llm_cache, set_llm_cache
from langchain_core.outputs import ChatGeneration

from protolink_bus.adapters.langgraph.messages import from_chat
from protolink_bus.llm import Reply

_lock = threading.Lock()
_offered: dict[UUID, Reply] = {}
_call: ContextVar[UUID | None] = ContextVar("the model call that has just started", default=None)


def offer(run_id: UUID, reply: Reply | None) -> None:
    _call.set(run_id if reply else None)
    if reply:
        with _lock:
            _offered[run_id] = reply
            if not isinstance(theirs := get_llm_cache(), _Recorded):
                set_llm_cache(_Recorded(theirs))


def withdraw(run_id: UUID | None) -> Reply | None:
    """Gives the reply if it was still on offer."""
    with _lock:
        reply = _offered.pop(run_id, None) if run_id else None
        if not _offered and isinstance(ours := get_llm_cache(), _Recorded):
            set_llm_cache(ours.theirs)
    return reply


class _Recorded(BaseCache):
    def __init__(self, theirs: BaseCache | None) -> None:
        self.theirs = theirs

    def lookup(self, prompt: str, llm_string: str) -> RETURN_VAL_TYPE | None:
        return _take() or (self.theirs.lookup(prompt, llm_string) if self.theirs else None)

    async def alookup(self, prompt: str, llm_string: str) -> RETURN_VAL_TYPE | None:
        return _take() or (await self.theirs.alookup(prompt, llm_string) if self.theirs else None)

    def update(self, prompt: str, llm_string: str, return_val: RETURN_VAL_TYPE) -> None:
        if self.theirs:
            self.theirs.update(prompt, llm_string, return_val)

    async def aupdate(self, prompt: str, llm_string: str, return_val: RETURN_VAL_TYPE) -> None:
        if self.theirs:
            await self.theirs.aupdate(prompt, llm_string, return_val)

    def clear(self, **kwargs: Any) -> None:
        if self.theirs:
            self.theirs.clear(**kwargs)


def _take() -> RETURN_VAL_TYPE | None:
    reply = withdraw(_call.get())
    return [ChatGeneration(message=from_chat(reply.message))] if reply else None
