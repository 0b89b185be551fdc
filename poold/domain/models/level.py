"""How deeply an instance sleeps."""

from enum import IntEnum


class Level(IntEnum):
    ACTIVE = 0
    SLEEP_1 = 1
    SLEEP_2 = 2
    UNLOADED = 3

    @property
    def in_words(self) -> str:
        return {Level.ACTIVE: "awake", Level.UNLOADED: "unloaded"}.get(self, f"asleep at level {self.value}")
