"""Stages as Prefect tasks: in this process, or on work pools."""
