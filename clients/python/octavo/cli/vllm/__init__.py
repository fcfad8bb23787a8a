"""`octavo vllm serve`, which runs a launch line that was written for vLLM."""
