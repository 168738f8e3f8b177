"""The ways to grow a tree, one a file, each with the settings that it reads."""
