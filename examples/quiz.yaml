# A task of lm-evaluation-harness, with four questions.
task: quiz
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/quiz.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: label
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true
