"""Equations, in plain PyTorch."""
