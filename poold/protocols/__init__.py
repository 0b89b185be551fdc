"""The APIs that clients and engines speak. Only this package reads or writes their fields, events and errors."""
