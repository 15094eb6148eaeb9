"""What a mesh keeps on the bus: queues, journals, the registry, and the records beside them."""

from typing import Self

from protolink_bus import bus
from protolink_bus.mesh.cancels import Cancels
from protolink_bus.mesh.cursors import Cursors
from protolink_bus.mesh.inbox import Inbox
from protolink_bus.mesh.journals import Journals
from protolink_bus.mesh.ledger import Ledger
from protolink_bus.mesh.objects import Objects
from protolink_bus.mesh.queues import Queues
from protolink_bus.mesh.registry import Registry
from protolink_bus.mesh.room import Room
from protolink_bus.mesh.schedules import Schedules
from protolink_bus.mesh.steering import Steering
from protolink_bus.mesh.subjects import Subjects
from protolink_bus.mesh.turns import Turns
from protolink_bus.settings import Settings


class Mesh:
    def __init__(self, link: bus.Bus, settings: Settings, patient: bool = False) -> None:
        self.bus = link
        self.settings = settings
        self.subjects = subjects = Subjects(settings.namespace)
        self.objects = Objects(link, subjects)
        self.registry = Registry(link, subjects)
        self.schedules = Schedules(link, subjects, self.registry)
        self.room = Room(link, subjects, patient)
        self.queues = Queues(link, subjects, self.objects, self.registry, self.room)
        self.journals = Journals(link, subjects, self.objects)
        self.cancels = Cancels(link, subjects, self.queues)
        self.inbox = Inbox(link, subjects, self.queues, self.journals, self.cancels)
        self.ledger = Ledger(link, subjects)
        self.cursors = Cursors(link, subjects)
        self.turns = Turns(link, subjects, self.queues, self.journals, self.cancels)
        self.steering = Steering(link, subjects, self.journals)

    @classmethod
    async def connect(cls, settings: Settings, *, patient: bool = False) -> Self:
        mesh = cls(await bus.connect(settings, patient=patient), settings, patient)
        try:
            await mesh.bus.ensure(mesh.subjects.streams)
        except BaseException:
            await mesh.bus.close()
            raise
        return mesh
