"""Judges say how good a partial or whole response is. One a file, each with the settings that it reads."""
