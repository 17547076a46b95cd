"""Evolve spiking neural networks in JAX."""
