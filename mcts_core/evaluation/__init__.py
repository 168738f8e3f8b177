"""Measuring a model, and saying how sure the measurement is."""
