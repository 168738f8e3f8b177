# The GPU worker image. Build it from the project's root: docker build -f infra/deploy/Dockerfile -t mcts-dpo .
# SGLang compiles some kernels when it starts, which takes the devel image.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap libnuma1 openssh-client pdsh python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

COPY constraints.txt infra/deploy/sglang.txt /src/
RUN python3 -m venv /opt/mcts-dpo && /opt/mcts-dpo/bin/pip install --no-cache-dir -c /src/constraints.txt uv
ENV PATH=/opt/mcts-dpo/bin:$PATH UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1

# SGLang pins other versions of torch and Transformers than the trainer needs. Its PyTorch is for CUDA 13.0, which
# the compiler above must match.
RUN uv venv --python /usr/bin/python3 /opt/sglang \
    && uv pip install --python /opt/sglang/bin/python --requirement /src/sglang.txt

COPY . /src
RUN uv pip install --python /opt/mcts-dpo/bin/python -c /src/constraints.txt /src psycopg2-binary prefect-kubernetes

# Its home is in /data, so that a volume there keeps the kernels that SGLang compiles.
RUN useradd --uid 2000 --user-group --home-dir /data --create-home worker
USER worker
WORKDIR /data
ENV SGLANG_PYTHON=/opt/sglang/bin/python MCTS_DPO_HOME=/data/mcts-dpo HF_HOME=/data/huggingface DO_NOT_TRACK=true
CMD ["prefect", "worker", "start", "--pool", "gpu", "--type", "process", "--limit", "1"]
