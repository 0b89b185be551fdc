"""Takes a request to an instance that answers it, and accounts for it. Nothing here serves HTTP."""
