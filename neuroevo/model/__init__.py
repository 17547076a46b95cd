"""A network: its settings, its parameters and genome, the callable net, and the policy that runs without a task."""
