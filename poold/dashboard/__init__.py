"""The page at the router's root. It is a client of the admin routes, like any other."""
