"""Join built datasets without decoding them: their inputs, classes and protocols, and the steps of a merge."""
