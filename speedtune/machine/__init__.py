"""What this process may use: CPUs, memory, the GPU, and which machine it is."""
