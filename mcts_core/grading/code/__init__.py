"""Grading code by its tests."""
