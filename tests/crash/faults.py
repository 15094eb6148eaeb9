"""Faults for a worker process, made by wrapping its bus. Pass one as `prepare`."""

import asyncio
import json
import os
import signal

from protolink_bus.bus.nats import NatsBus
from tests import processes


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def label(subject, data):
    """What an append commits: its subject family, with a queue message's kind or a journal entry's event types."""
    if subject.startswith("$"):
        return "storage" if "_STORAGE" in subject else None  # the rest is heartbeats and chunks
    family, *rest = subject.split(".")[4:]
    if family == "journal":
        entry = json.loads(data)
        released = [] if entry.get("holder") else ["released"]
        return " ".join(["journal", *(each["type"] for each in entry["events"]), *released])
    return f"queue {rest[1]}" if family == "tasks" else family


class Crash:
    """`kill -9` just before or just after the process's nth commit: an append, a delete, an ack or a nak.

    Every commit is noted in the file `commits`. With no `number`, that is all. With `named`, only those so named count.
    """

    def __init__(self, number=None, side="before", named=""):
        self.number, self.side, self.named, self.count, self.doomed = number, side, named, 0, False

    def _due(self, what):
        """Whether to die once this commit is through. Until then, no other gets out."""
        self.count += self.named in what
        with open(processes._folder / "commits", "a") as file:
            file.write(f"{what}\n")
        self.doomed = self.count == self.number
        if self.doomed and self.side == "before":
            die()
        return self.doomed

    def __call__(self):
        append, delete, consume = NatsBus.append, NatsBus.delete, NatsBus.consume

        def crashing_append(bus, stream, subject, data, expected=None, then=None):
            if self.doomed:
                return asyncio.Future()
            due = (what := label(subject, data)) and self._due(what)
            stored = append(bus, stream, subject, data, expected, None if due else then)
            if due:
                stored.add_done_callback(lambda _: die())
            return stored

        async def crashing_delete(bus, stream, seq):
            if self.doomed:
                await asyncio.Future()
            due = self._due("delete")
            await delete(bus, stream, seq)
            if due:
                die()

        def crashing_consume(bus, stream, name, subject, lease, deliver):
            def wrap(delivery):
                respond = delivery.respond

                def crashing_respond(body):
                    if self.doomed:
                        return
                    due = body != b"+WPI" and self._due("nak" if body else "ack")
                    respond(body)
                    if due:  # an ack has no reply, so a round trip shows that it has arrived
                        self.barrier = asyncio.create_task(bus.bounds(stream))
                        self.barrier.add_done_callback(lambda _: die())

                delivery.respond = crashing_respond
                deliver(delivery)

            return consume(bus, stream, name, subject, lease, wrap)

        NatsBus.append, NatsBus.delete, NatsBus.consume = crashing_append, crashing_delete, crashing_consume


def note_responses():
    """Record each ack, nak and heartbeat as an effect."""
    consume = NatsBus.consume

    def noting_consume(bus, stream, name, subject, lease, deliver):
        def wrap(delivery):
            respond = delivery.respond

            def noting_respond(body):
                processes.record("response", body=body[:4].decode() or "+ACK", subject=delivery.subject)
                respond(body)

            delivery.respond = noting_respond
            deliver(delivery)

        return consume(bus, stream, name, subject, lease, wrap)

    NatsBus.consume = noting_consume


def freeze_as_an_effect_begins():
    """SIGSTOP between the storing of a step's start and the step."""
    append = NatsBus.append

    def freezing_append(bus, stream, subject, data, expected=None, then=None):
        if b'"action.started"' not in data:
            return append(bus, stream, subject, data, expected, then)
        stored = append(bus, stream, subject, data, expected)
        stored.add_done_callback(lambda _: (processes.record("frozen"), os.kill(os.getpid(), signal.SIGSTOP)))
        stored.add_done_callback(then)
        return stored

    NatsBus.append = freezing_append


def lose_acks():
    """Until the gate "acks" opens, the server hears no ack but a submit's."""
    consume = NatsBus.consume

    def muted_consume(bus, stream, name, subject, lease, deliver):
        def wrap(delivery):
            respond = delivery.respond
            if ".submit." not in delivery.subject and not processes.is_open("acks"):
                delivery.respond = lambda body: body and respond(body)
            deliver(delivery)

        return consume(bus, stream, name, subject, lease, wrap)

    NatsBus.consume = muted_consume


def lose_replies():
    """Each append is stored, and its writer hears nothing the first time."""
    from protolink_bus.bus.nats.connection import Connection

    ask, seen = Connection.ask, set()

    def deaf_ask(link, subject, data, on_reply, *args, **kwargs):
        if subject.startswith("protolink.") and ".replicas." not in subject and (subject, data) not in seen:
            seen.add((subject, data))
            processes.record("lost reply")
            return ask(link, subject, data, lambda _: on_reply(None), *args, **kwargs)
        return ask(link, subject, data, on_reply, *args, **kwargs)

    Connection.ask = deaf_ask
