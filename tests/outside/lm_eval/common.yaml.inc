dataset_path: json
dataset_kwargs:
  data_files:
    test: tests/outside/lm_eval/capitals.jsonl
test_split: test
