"""Who is calling, and what they may see and do. The roles themselves are values, in `wire/access/roles.py`."""
