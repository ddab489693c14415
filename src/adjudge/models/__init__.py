"""The `Model` interface, and the embedded, learned and hosted models that implement it."""
