"""The losses, one a file, each with what it trains on and the settings that it reads.

Importing one does not import PyTorch, since a config and every stage ask what their objective needs.
"""
