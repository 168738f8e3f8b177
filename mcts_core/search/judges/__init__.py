"""Judges say how good a partial or whole response is. Each has its own file, with the settings that it reads."""
