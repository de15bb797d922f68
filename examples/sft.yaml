model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - path: json
    data_files: examples/chats.jsonl
output_dir: out
use_peft: true
bf16: false
per_device_train_batch_size: 2
max_steps: 2
logging_steps: 1
