"""What needs both stages, or draws."""
