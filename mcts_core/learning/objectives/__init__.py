"""The objectives. Each has its own file, with its loss, what it trains on, and the settings that it reads.

Importing one does not import PyTorch, since a config and every stage ask what their objective needs.
"""
