"""Find clips that share footage."""
