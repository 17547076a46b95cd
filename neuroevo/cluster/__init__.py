"""Several processes as one run: joining them, and what they tell each other."""
