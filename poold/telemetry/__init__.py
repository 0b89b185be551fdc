"""Metrics, traces, the audit log and events."""
