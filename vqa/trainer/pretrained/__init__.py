"""Pretrained text models."""
