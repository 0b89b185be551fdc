"""The child processes that read, download and remove weights. Each reads its job as one line of JSON.

The Hub's library reads its settings from the environment when it is imported, cannot be interrupted, and is
large. A process of its own gives each model its own `env`, can be killed when a mount or the network hangs,
and takes its memory with it.
"""
