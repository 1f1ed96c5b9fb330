# SmolVLM 256M learns to name the marker in an image. It takes minutes on a CPU.
#
#   pip install "qlora-dist[vision]"
#   python examples/markers.py markers
#   qlora-dist sft --config recipes/smolvlm_pictures.yaml --dataset markers/train.jsonl --eval_dataset markers/test.jsonl
base_model: HuggingFaceTB/SmolVLM-256M-Instruct
# One tile of 512 x 512. By itself the processor would cut each image into 17.
max_image_pixels: 262144
num_epochs: 3
global_batch_size: 4
learning_rate: 5.0e-4
eval_metric: exact_match
merge: true
