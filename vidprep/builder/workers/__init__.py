"""The processes that encode clips: a local pool, or the nodes of a Ray cluster."""
