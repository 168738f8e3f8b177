"""Strategies are the ways to grow a tree. Each has its own file, with the settings that it reads."""
