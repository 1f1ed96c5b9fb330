# qlora-dist for clusters; see docs/slurm.md. torch's wheel brings CUDA and NCCL, so a node needs only its driver.
FROM python:3.11-slim-bookworm

# --compile and DeepSpeed build small programs at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends build-essential \
    && rm -rf /var/lib/apt/lists/*

# For ROCm or XPU, add the maker's --index-url here.
ARG TORCH=torch==2.13.0
RUN pip install --no-cache-dir $TORCH

COPY . /tmp/source
RUN pip install --no-cache-dir "/tmp/source[deepspeed]" \
    && rm -rf /tmp/source \
    && qlora-dist init /opt/qlora

CMD ["qlora-dist", "doctor"]
