"""The files in which a manager keeps the pool's past. Nothing depends on them, and a failure costs only history."""
