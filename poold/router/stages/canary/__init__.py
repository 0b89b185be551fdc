"""The stages that try a changed spec on real requests."""
