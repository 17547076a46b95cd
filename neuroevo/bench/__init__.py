"""`neuroevo bench`: measures the product through its public interface."""
