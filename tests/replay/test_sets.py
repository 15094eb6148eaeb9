import copy
import pickle
import random

from protolink_bus.data.sets import OrderedSet


def test_an_ordered_set_holds_what_a_set_would_in_an_order_that_hashes_do_not_decide():
    class Item(int):
        salt = 0

        def __hash__(self):
            return hash((int(self), Item.salt))

    def orders(seed, salt):
        Item.salt, chance, seen = salt, random.Random(seed), []
        ours, plain = OrderedSet(key=int), set()
        for _ in range(30):
            some = {Item(chance.randrange(20)) for _ in range(chance.randrange(1, 8))}
            one = min(some)
            match chance.choice(["add", "discard", "update", "symmetric_difference_update", "derive", "pop", "copy"]):
                case "add" | "discard" as change:
                    getattr(ours, change)(one), getattr(plain, change)(one)
                case "derive":
                    derive = chance.choice(["__or__", "__sub__", "__xor__", "__rsub__", "union"])
                    ours, plain = getattr(ours, derive)(some), getattr(plain, derive)(some)
                case "pop" if plain:
                    plain.remove(ours.pop())
                case "copy" | "pop":
                    ours = copy.copy(ours)
                case change:
                    getattr(ours, change)(some), getattr(plain, change)(some)
            assert ours == plain and sorted(ours) == sorted(plain)
            seen.append(list(ours))
        return seen

    for seed in range(200):
        assert orders(seed, 1) == orders(seed, 2), seed


def test_an_ordered_set_keeps_its_order_through_pickle():
    assert list(pickle.loads(pickle.dumps(OrderedSet("zebra")))) == list("zebra")
