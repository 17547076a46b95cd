"""Strategies: the record of pure functions that a search is, the mirrored ES, and evosax's algorithms."""
