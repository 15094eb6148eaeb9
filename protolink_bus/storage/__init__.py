"""Where state and conversations are kept: one small interface, and its backends."""

from protolink_bus.storage.base import Entry, Storage, StorageError
from protolink_bus.storage.json_files import JSONStorage
from protolink_bus.storage.memory import MemoryStorage
from protolink_bus.storage.postgres import PostgresStorage
from protolink_bus.storage.redis import RedisStorage
from protolink_bus.storage.sqlite import SQLiteStorage

__all__ = [
    "Entry",
    "JSONStorage",
    "MemoryStorage",
    "PostgresStorage",
    "RedisStorage",
    "SQLiteStorage",
    "Storage",
    "StorageError",
]
