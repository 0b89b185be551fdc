"""One instance: its lifecycle, its record, its request slots and its engine's driver."""
