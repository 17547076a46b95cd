"""`neuroevo bench`, and in scripts/ the measurements behind the manual's other figures.

The workloads are timed through the public interface, as a user's program would run them.
"""
