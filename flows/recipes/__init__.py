"""The shipped recipes, and reading a recipe, a file or a grid of settings."""
