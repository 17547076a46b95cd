"""What every other folder needs: errors, devices, memory, noise, typed arguments, loading by path and hoisting."""
