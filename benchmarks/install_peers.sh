#!/usr/bin/env bash
# Installs the speed benchmark's peers, each in its own environment under FOLDER.
#
#     benchmarks/install_peers.sh FOLDER [axolotl] [unsloth]
#     python -m benchmarks.speed --peers FOLDER
#
# All contenders must use the same torch, so that they differ only in the trainer. TORCH is pip's name for
# it; for a CPU build from PyTorch's own index, also set PIP_EXTRA_INDEX_URL.
# shellcheck disable=SC2034  # The lists are read through their names.
set -euo pipefail

folder=${1:?Usage: install_peers.sh FOLDER [axolotl] [unsloth]}
shift
peers=("$@")
((${#peers[@]})) || peers=(axolotl unsloth)
torch=${TORCH:-torch==2.13.0}

# Each peer goes in without its dependencies, which would replace a CPU torch with a CUDA one. Then come
# the libraries that its training imports, at the versions that it asks for.
axolotl_itself=(
    axolotl==0.19.0 axolotl-contribs-lgpl==0.0.7 axolotl-contribs-mit==0.0.6 liger-kernel==0.8.1 optimum==1.16.2
)
axolotl_needs=(
    transformers==5.16.1 peft==0.20.0 trl==1.9.0 accelerate==1.13.0 datasets==4.8.4 bitsandbytes==0.50.2
    huggingface_hub==1.17.0 tokenizers==0.23.1 "kernels>=0.16,<0.17" torchao==0.17.0 pydantic==2.12.5
    mistral-common==1.11.5 posthog==6.7.11 evaluate==0.4.1 nvidia-ml-py==12.560.30 python-dotenv==1.0.1
    schedulefree==1.4.1 triton numba scipy addict fire einops colorama art fastcore sentencepiece wandb
)
unsloth_itself=(unsloth==2026.10.9 unsloth_zoo==2026.10.9 cut_cross_entropy)
unsloth_needs=(
    transformers==5.17.0 "trl<=1.15.0" "datasets<5" peft accelerate bitsandbytes==0.50.2 torchao triton
    tyro protobuf sentencepiece einops msgspec pillow pydantic structlog nest-asyncio json5 hf_transfer wheel
)

for peer in "${peers[@]}"; do
    case $peer in
        axolotl | unsloth) ;;
        *) echo "Unknown peer: $peer. Give axolotl or unsloth." >&2 && exit 2 ;;
    esac
    itself="${peer}_itself[@]" needs="${peer}_needs[@]"
    "${PYTHON:-python3}" -m venv "$folder/$peer"
    install=(nice "$folder/$peer/bin/python" -m pip install --quiet --no-compile)
    "${install[@]}" "$torch" "${!needs}"
    "${install[@]}" --no-deps "${!itself}"
    echo "Installed $peer in $folder/$peer"
done
