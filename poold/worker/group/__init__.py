"""One instance over several hosts: rank 0 leads, and the other members follow its orders.

Each member is an instance to its own worker, whose planner alone decides about that host's GPUs. Rank 0 gets its own
room first, and then that of each further rank in turn. Ranks follow the order of the workers' ids, and a sleep needs no
room, so two groups never wait for each other.
"""
