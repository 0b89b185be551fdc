"""The messages with which a host joins by invitation, and what such a host may call."""
