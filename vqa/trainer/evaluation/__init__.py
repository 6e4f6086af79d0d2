"""Answering questions with trained models, and scoring that."""
