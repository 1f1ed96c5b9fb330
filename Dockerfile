# qlora-dist for clusters; see docs/slurm.md and docs/platforms.md.
# torch's wheel brings CUDA and NCCL, so a node needs only its driver.
FROM python:3.11-slim-bookworm

# --compile and DeepSpeed build small programs at run time. NCCL loads libibverbs for InfiniBand and RoCE,
# and without it falls back to TCP.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends build-essential ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*

# AWS's EFA also needs libfabric and NCCL's plugin for it. Give a release of AWS's installer to add them.
ARG EFA_INSTALLER=
RUN if [ -n "$EFA_INSTALLER" ]; then \
        apt-get update \
        && apt-get install --yes --no-install-recommends ca-certificates curl \
        && curl --fail --location --output /tmp/efa.tar.gz \
            "https://efa-installer.amazonaws.com/aws-efa-installer-$EFA_INSTALLER.tar.gz" \
        && tar --extract --file /tmp/efa.tar.gz --directory /tmp \
        && cd /tmp/aws-efa-installer \
        && ./efa_installer.sh --yes --skip-kmod --skip-limit-conf --no-verify \
        && rm -rf /tmp/efa.tar.gz /tmp/aws-efa-installer /var/lib/apt/lists/*; \
    fi

# For ROCm or XPU, add the vendor's --index-url here.
ARG TORCH=torch==2.13.0
RUN pip install --no-cache-dir $TORCH

COPY . /tmp/source
RUN pip install --no-cache-dir "/tmp/source[azure,deepspeed,gcs,liger,s3,vision]" \
    && rm -rf /tmp/source \
    && qlora-dist init /opt/qlora

CMD ["qlora-dist", "doctor"]
