"""The production engine: SGLang, over HTTP."""
