"""Telling people how a run goes: in the terminal, in MLflow and in Prefect's UI."""
