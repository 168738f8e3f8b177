"""This machine: its devices, memory, home folder and terminal."""
