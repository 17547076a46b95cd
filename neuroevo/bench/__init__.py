"""`neuroevo bench`: measures the product through its public interface.

Two files look below it: `indrnn.py` calls the layer op, and `blocks.py` asks the pallas kernel which shapes to time.
"""
