"""The daemon's settings, from TOML, the environment and the command line."""
