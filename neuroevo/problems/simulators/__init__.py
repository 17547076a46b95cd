"""Simulators that are no JAX functions. Each worker process has one, and plays whole episodes on it.

In the run's process: `task.py` makes the task, `networks.py` builds the nets, `simulator.py` asks for episodes, and
`pool.py` watches the workers.
In a worker: `worker.py` serves requests, `making.py` makes the simulator, `game.py` drives it, and `playing.py` runs
the network.
"""
