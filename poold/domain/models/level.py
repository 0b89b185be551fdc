"""How deeply an instance sleeps."""

from enum import IntEnum


class Level(IntEnum):
    ACTIVE = 0
    SLEEP_1 = 1
    SLEEP_2 = 2
    UNLOADED = 3
