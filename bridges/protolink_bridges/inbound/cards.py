"""Which agents are open to callers, and their A2A cards."""

import asyncio
import time
from collections.abc import Collection
from typing import Any
from urllib.parse import quote

from protolink_bridges.a2a.errors import A2AError, Reason
from protolink_bridges.a2a.protojson import encode
from protolink_bridges.inbound.auth import Authenticator
from protolink_bus import AgentCard, AgentClient

WEBSOCKET_BINDING = "urn:protolink-bus:a2a:websocket:v1"
TOOLS_EXTENSION = "urn:protolink-bus:a2a:tools:v1"

_FRESH_FOR = 1.0


class Directory:
    grpc_address: str | None = None

    def __init__(
        self,
        client: AgentClient,
        url: str,
        only: Collection[str],
        private: Collection[str],
        root: str | None,
        auth: Authenticator,
        legacy: bool,
    ) -> None:
        self._client, self._only, self._root, self._auth, self._legacy = client, only, root, auth, legacy
        self._base, self._private = url, private
        self._cards: dict[str, AgentCard] = {}
        self._read_at = float("-inf")
        self._reading = asyncio.Lock()

    async def find(self, name: str | None) -> AgentCard:
        """The agent of this name or, with none, the one at the root."""
        if not (name := name or self._root):
            raise A2AError(Reason.AGENT_NOT_FOUND, "Name an agent. /agents lists them.")
        if name not in self._cards or time.monotonic() - self._read_at > _FRESH_FOR:
            await self._read()
        if card := self._cards.get(name):
            return card
        raise A2AError(Reason.AGENT_NOT_FOUND, f"No agent named {name[:200]!r} is open here. /agents lists them.")

    async def _read(self) -> None:
        asked = time.monotonic()
        async with self._reading:
            if self._read_at <= asked:  # else one read has served all who waited
                began, cards = time.monotonic(), await self._client.discover(down=True, hidden=True)
                self._cards, self._read_at = {card.name: card for card in cards if self._opens(card)}, began

    def _opens(self, card: AgentCard) -> bool:
        return card.name in self._private or (card.expose_a2a and (not self._only or card.name in self._only))

    async def taking_prompts(self) -> list[AgentCard]:
        await self._read()
        return [card for card in self._cards.values() if card.capabilities.get("supports_inference")]

    async def listing(self) -> list[dict[str, Any]]:
        await self._read()
        return [
            {"name": name, "description": card.description, "url": self._url(card), "up": bool(card.replicas)}
            for name, card in self._cards.items()
            if card.advertised
        ]

    def _url(self, card: AgentCard) -> str:
        return f"{self._base}/agents/{quote(card.name, safe='')}"

    def describe(self, card: AgentCard, extended: bool = False) -> dict[str, Any]:
        """The extended card adds the schemas of the agent's tools."""
        url, schemes = self._url(card), self._auth.schemes()
        places = [(url, "JSONRPC"), (url, "HTTP+JSON"), (f"ws{url.removeprefix('http')}/ws", WEBSOCKET_BINDING)]
        interfaces = [{"url": at, "protocolBinding": binding, "protocolVersion": "1.0"} for at, binding in places]
        if address := self.grpc_address:
            interfaces += [{"url": address, "protocolBinding": "GRPC", "protocolVersion": "1.0", "tenant": card.name}]
        tools = {each.id: each.input_schema for each in card.skills if each.input_schema is not None}
        capabilities: dict[str, Any] = {"streaming": True, "pushNotifications": True, "extendedAgentCard": True}
        if tools:
            about = 'A data part {"tool": SKILL_ID, "args": {...}} calls a tool. The extended card has the schemas.'
            params = {"params": {"inputSchemas": tools}} if extended else {}
            capabilities["extensions"] = [{"uri": TOOLS_EXTENSION, "description": about, **params}]
        described: dict[str, Any] = {
            "name": card.name,
            "description": card.description or card.name,
            "version": card.version,
            "supportedInterfaces": interfaces,
            "capabilities": capabilities,
            "defaultInputModes": list(dict.fromkeys([*card.input_formats, *["application/json"] * bool(tools)])),
            "defaultOutputModes": list(card.output_formats),
            "skills": _skills(card),
        }
        if schemes:
            described["securitySchemes"] = {
                name: new | old if self._legacy else new for name, (new, old) in schemes.items()
            }
            described["securityRequirements"] = [{"schemes": {name: {"list": []}}} for name in schemes]
        if self._legacy:
            interfaces += [{"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "0.3"}]
            described |= {"url": url, "preferredTransport": "JSONRPC", "protocolVersion": "0.3.0"}
            described |= {"supportsAuthenticatedExtendedCard": True, "security": [{name: []} for name in schemes]}
        return described


def _skills(card: AgentCard) -> list[dict[str, Any]]:
    """A card needs at least one skill, and each a description and a tag."""
    skills = [
        {
            "id": each.id,
            "name": each.id,
            "description": each.description or each.id,
            "tags": each.tags or ["skill" if each.input_schema is None else "tool"],
            "examples": [text if isinstance(text, str) else encode(text).decode() for text in each.examples],
        }
        for each in card.skills
    ]
    if not skills or (card.capabilities.get("supports_inference") and all(each.input_schema for each in card.skills)):
        itself = {"name": card.name, "description": card.description or card.name, "tags": card.tags or [card.role]}
        skills.insert(0, {"id": f"ask-{card.name}", **itself})
    return skills
