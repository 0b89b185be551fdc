"""A model with its engine: the checked spec, its instances, and the hosts that report on them."""
