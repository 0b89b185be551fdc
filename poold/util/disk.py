"""Makes changes to files durable."""

import os
from pathlib import Path


def sync_folder(folder: Path) -> None:
    """A new or renamed file survives a power cut only after this. It blocks."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
