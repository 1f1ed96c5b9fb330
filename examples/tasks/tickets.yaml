# A task for `evaluate --tasks tickets --include_path examples/tasks`, in lm-evaluation-harness's format.
task: tickets
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/tickets.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: prompt
doc_to_choice: ['{"team": "billing"}', '{"team": "shipping"}', '{"team": "accounts"}']
doc_to_target: completion
target_delimiter: ""
metric_list:
  - metric: acc
