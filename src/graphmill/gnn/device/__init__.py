"""Graph networks on the GPU. A run's weights and optimiser stay on the host, so every format is the CPU's."""
