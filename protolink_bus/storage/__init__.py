"""Where state and conversations are kept: one small interface, and its backends."""

from protolink_bus.storage.base import Entry, Storage, StorageError
from protolink_bus.storage.memory import MemoryStorage

__all__ = ["Entry", "MemoryStorage", "Storage", "StorageError"]
