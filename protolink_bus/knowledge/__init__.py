"""Documents that an agent can search."""

from protolink_bus.knowledge.embedders import OllamaEmbedder, OpenAIEmbedder
from protolink_bus.knowledge.indexer import IndexReport
from protolink_bus.knowledge.knowledge import Knowledge
from protolink_bus.knowledge.passages import Passage
from protolink_bus.knowledge.sources import KnowledgeError, Text

__all__ = ["IndexReport", "Knowledge", "KnowledgeError", "OllamaEmbedder", "OpenAIEmbedder", "Passage", "Text"]
