# Lets the workers grade code. Docker's default profiles forbid the namespaces that bubblewrap makes.
#   docker compose -f compose.yaml -f compose.code.yaml up
services:
  cpu-worker: &sandboxing
    security_opt: [seccomp=unconfined, apparmor=unconfined]
  gpu-worker: *sandboxing
