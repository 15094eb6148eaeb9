"""Which record is a step's.

A key is a hash of what the step is, with a number if equal steps came before it. The numbers are dealt in the order of
asking, which I/O can change. So each record also names its branch, and only that branch gets it back.
"""

from collections import defaultdict

from protolink_bus.engine.branches import Branch
from protolink_bus.engine.script import Script, split


class Keys:
    def __init__(self, script: Script | None = None) -> None:
        self._occurrences: dict[str, int] = {}
        self._places = dict(script.places) if script else {}
        self._reserved = set(self._places.values())
        self.recorded = script.first if script else {}
        if script:
            self.unclaimed: dict[str, dict[str, str | None]] = {}
            """The recorded keys that nobody has asked for, by what equal steps have in common, with their branches."""
            self._reworded: set[str] = set()
            for key in self.recorded:
                self.unclaimed.setdefault(split(key)[0], {})[key] = script.branch_of.get(key)

    def follow(self, earlier: Script) -> None:
        """A retry takes results by key. Where several branches took equal steps, each must get its old keys."""
        branches = defaultdict(set)
        for base, branch, _ in earlier.places:
            branches[base].add(branch)
        for place, key in earlier.places.items():
            if len(branches[place[0]]) > 1 and key not in self._reserved:
                self._reserved.add(self._places.setdefault(place, key))

    def assign(self, base: str, branch: Branch | None) -> tuple[str, str | None]:
        """The key, and what its first event must say of its branch."""
        name, number = (branch.name, branch.count(base)) if branch else ("", 0)
        if self._places and (base, name, number) in self._places:
            key = self._places[base, name, number]
            occurrence = split(key)[1]
        else:
            occurrence = self._occurrences.get(base, 0) + 1
            while (key := base if occurrence == 1 else f"{base}-{occurrence}") in self._reserved:
                occurrence += 1
            self._occurrences[base] = occurrence
        if key in self.recorded:
            return key, None
        return key, (name or None) if number == occurrence else f"{name}#{number}"

    def claim(self, key: str, reworded: bool = False) -> bool:
        """False if another step has taken the record that is this one's."""
        base = split(key)[0]
        if key not in self.recorded:
            return base not in self._reworded
        if not self.is_unclaimed(key):
            return False
        del self.unclaimed[base][key]
        if reworded:
            self._reworded.add(base)
        return True

    def is_unclaimed(self, key: str) -> bool:
        return key in self.unclaimed.get(split(key)[0], ())
