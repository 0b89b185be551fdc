"""Continues a broken stream of each API, so that its client sees one whole reply."""
