"""Deciding whether a response answers its problem."""
