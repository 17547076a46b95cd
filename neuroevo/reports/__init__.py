"""What a run shows: the console, the log files and TensorBoard. They are handed values, and know no run folder."""
