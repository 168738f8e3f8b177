"""Plug-ins: code that a setting names as `file.py:name` or `package.module:name`. Our own are loaded the same way."""
