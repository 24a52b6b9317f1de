"""Which questions a run holds out, and which each round trains on."""
