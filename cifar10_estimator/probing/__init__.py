"""A probe: the features of a network that stays as it is, and a head that is fitted to them."""
