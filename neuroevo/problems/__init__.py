"""What a network is evolved for: the Task record, and the constructors for control and for data."""
