"""The messages about who may do what: roles, people, allowances and the audit of changes."""
