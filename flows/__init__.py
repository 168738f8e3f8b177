"""What happens, in which order: Prefect flows, deployments and the command line."""
