"""The c10d backend: process groups, work, futures, the rendezvous and CUDA streams."""
