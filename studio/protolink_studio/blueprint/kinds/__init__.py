"""The `config` of each kind of node."""

from .agent import AgentConfig
from .flow import FlowConfig
from .llm import LLMConfig
from .module import ModuleConfig
from .registry import RegistryConfig
from .tool import ToolConfig

__all__ = ["AgentConfig", "FlowConfig", "LLMConfig", "ModuleConfig", "RegistryConfig", "ToolConfig"]
