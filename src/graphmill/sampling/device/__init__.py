"""Sampling on the GPU: where a graph's arrays are placed, blocks and rows there, and a step as one CUDA graph."""
