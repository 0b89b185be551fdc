"""A model: its spec, its size, its instances, and the devices that they fit on."""
