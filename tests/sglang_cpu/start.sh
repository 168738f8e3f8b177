#!/bin/bash
# Starts a real SGLang server on a CPU, for tests only. Usage: start.sh VENV [SGLang flags]
venv=$1; shift
export OMP_NUM_THREADS=1
# Keep torch.distributed and address detection on loopback.
export SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
export SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=file://$(mktemp -d)/store
exec "$venv/bin/python" "$(dirname "$0")/serve_cpu.py" \
  --device cpu --attention-backend torch_native --dtype float32 \
  --context-length 2048 --max-total-tokens 65536 --max-running-requests 64 --sleep-on-idle "$@"
