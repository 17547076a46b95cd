"""Runs on disk: the training loop, and everything that it reads and writes."""
