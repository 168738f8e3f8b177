#!/bin/bash
# Starts a real SGLang server on a CPU, for tests only. Usage: start.sh VENV [SGLang flags]
venv=$1; shift
export OMP_NUM_THREADS=1
exec "$venv/bin/python" "$(dirname "$0")/serve_cpu.py" \
  --device cpu --attention-backend torch_native --dtype float32 \
  --context-length 2048 --max-total-tokens 65536 --max-running-requests 64 "$@"
