"""The paper's model, one block a module."""
