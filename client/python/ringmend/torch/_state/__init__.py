"""The program's objects as named tensors, and back."""
